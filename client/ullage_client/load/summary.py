"""A run's figures. Failed requests add to its duration and to nothing else."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from msgspec import Struct

from ullage_client.load.targets import Trace


class Percentiles(Struct, frozen=True):
    p50: float
    p99: float


class LatencyTarget(Struct, frozen=True):
    first_token_seconds: float
    per_token_seconds: float  # a request's mean, after its first token


class Summary(Struct, frozen=True, kw_only=True):
    completed: int
    errors: dict[str, int]  # by message
    duration_seconds: float
    input_tokens: int
    output_tokens: int
    requests_per_second: float
    output_tokens_per_second: float
    total_tokens_per_second: float
    first_token_seconds: Percentiles | None
    between_tokens_seconds: Percentiles | None  # between chunks, as a reader sees them
    request_seconds: Percentiles | None
    latency_target: LatencyTarget
    good_requests: int
    goodput_per_second: float


def first_token_seconds(trace: Trace) -> float:
    return trace.chunk_times[0] - trace.sent_at


def per_token_seconds(trace: Trace) -> float:
    """The clock starts at the first chunk, so none of that chunk's tokens count."""
    later_count = trace.output_tokens - (trace.first_chunk_tokens or 1)
    return (trace.chunk_times[-1] - trace.chunk_times[0]) / max(later_count, 1)


def duration_seconds(traces: Sequence[Trace]) -> float:
    return max(trace.ended_at for trace in traces) - min(trace.sent_at for trace in traces)


def summarize(traces: Sequence[Trace], target: LatencyTarget) -> Summary:
    duration = duration_seconds(traces)
    answered = [trace for trace in traces if trace.error is None]
    input_tokens = sum(trace.input_tokens for trace in answered)
    output_tokens = sum(trace.output_tokens for trace in answered)
    gaps = [later - earlier for trace in answered for earlier, later in pairwise(trace.chunk_times)]
    good_requests = sum(
        first_token_seconds(trace) <= target.first_token_seconds
        and per_token_seconds(trace) <= target.per_token_seconds
        for trace in answered
    )
    return Summary(
        completed=len(answered),
        errors=dict(Counter(trace.error for trace in traces if trace.error is not None).most_common()),
        duration_seconds=duration,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        requests_per_second=len(answered) / duration,
        output_tokens_per_second=output_tokens / duration,
        total_tokens_per_second=(input_tokens + output_tokens) / duration,
        first_token_seconds=_percentiles([first_token_seconds(trace) for trace in answered]),
        between_tokens_seconds=_percentiles(gaps),
        request_seconds=_percentiles([trace.ended_at - trace.sent_at for trace in answered]),
        latency_target=target,
        good_requests=good_requests,
        goodput_per_second=good_requests / duration,
    )


def _percentiles(values: list[float]) -> Percentiles | None:
    return Percentiles(*np.percentile(values, (50, 99)).tolist()) if values else None
