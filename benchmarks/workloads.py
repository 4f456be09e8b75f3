"""What each server is asked to do, and the one figure that is taken from it."""

import asyncio
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from ullage_client.load.arrivals import LoadRun
from ullage_client.load.prompts import made_up_requests
from ullage_client.load.summary import duration_seconds, first_token_seconds, per_token_seconds
from ullage_client.load.targets import Trace, open_target

MAX_CONTEXT = 4352
_REQUEST_TIMEOUT_SECONDS = 600
_COMMON_FIELDS = {"ignore_eos": True, "seed": 1, "stream_options": {"continuous_usage_stats": True}}


class BenchmarkError(Exception):
    """A server did not start, or did not do the work that it was given."""


@dataclass(frozen=True)
class Shape:
    input_tokens: int
    output_tokens: int
    request_count: int = 1
    concurrency: int = 1

    @property
    def most_input_tokens(self) -> int:
        """A tokenizer may add a BOS, and may split a few of the words, as Granite's does."""
        return self.input_tokens + 1 + self.input_tokens // 8


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    figure: Literal["decode", "output", "prefill"]
    shape: Shape
    trial: Shape  # a short likeness, for choosing among a peer's settings
    sampling: Mapping[str, float] = field(default_factory=lambda: {"temperature": 0})
    # Only where prefill is not timed: every round continues one cached prompt.
    reuses_prompt: bool = False

    def tokens_per_second(self, traces: list[Trace]) -> float:
        if self.figure == "output":
            return sum(trace.output_tokens for trace in traces) / duration_seconds(traces)
        (trace,) = traces
        if self.figure == "prefill":
            return trace.input_tokens / first_token_seconds(trace)
        # Tokens may share chunks only if the server has said how many came before the clock started.
        timed_count = len(trace.chunk_times)
        if trace.first_chunk_tokens:
            timed_count = trace.output_tokens - trace.first_chunk_tokens
        if timed_count < trace.output_tokens / 2:
            raise BenchmarkError(
                f"{trace.output_tokens} tokens came in only {len(trace.chunk_times)} chunks."
            )
        return 1 / per_token_seconds(trace)


_SHORT_TRIAL, _LONG_TRIAL = Shape(128, 32), Shape(1024, 24)
# llama-server would otherwise add its own top-k and min-p, and so sample from another distribution.
_TOP_P = {"temperature": 0.8, "top_p": 0.9, "top_k": 0, "min_p": 0}
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("A", "A: one stream", "decode", Shape(128, 128), _SHORT_TRIAL),
        Workload("B", "B: 16 streams", "output", Shape(128, 64, 32, 16), Shape(32, 16, 16, 16)),
        Workload("C", "C: 2,048-token prefill", "prefill", Shape(2048, 1), _LONG_TRIAL),
        Workload(
            "long", "Decode at 4,096 tokens", "decode", Shape(4096, 48), _LONG_TRIAL, reuses_prompt=True
        ),
        Workload("top-p", "Decode with top-p", "decode", Shape(128, 96), _SHORT_TRIAL, _TOP_P),
    )
}
SHORT_WORKLOADS = WORKLOADS | {
    "A": replace(WORKLOADS["A"], shape=Shape(64, 64), trial=Shape(64, 16)),
    "B": replace(WORKLOADS["B"], shape=Shape(64, 32, 16, 16), trial=Shape(16, 8, 16, 16)),
    "C": replace(WORKLOADS["C"], title="C: 1,024-token prefill", shape=Shape(1024, 1), trial=Shape(1024, 1)),
}


def run_shape(url: str, model: str, shape: Shape, sampling: Mapping[str, float], prompts: str) -> list[Trace]:
    """`prompts` names the random prompts: the same name gives every server the same ones."""
    seed = zlib.crc32(prompts.encode())
    requests = made_up_requests(shape.request_count, shape.input_tokens, shape.output_tokens, seed=seed)

    async def run() -> list[Trace]:
        async with open_target(url, model, {**sampling, **_COMMON_FIELDS}) as target:
            load_run = LoadRun(target, _REQUEST_TIMEOUT_SECONDS, lambda: None)
            return await load_run.closed_loop(requests, shape.concurrency)

    traces = asyncio.run(run())
    for trace in traces:
        if trace.error:
            raise BenchmarkError(trace.error)
        prompt_fits = shape.input_tokens <= trace.input_tokens <= shape.most_input_tokens
        if not prompt_fits or trace.output_tokens != shape.output_tokens:
            raise BenchmarkError(
                f"The server counted {trace.input_tokens} tokens in and {trace.output_tokens} out, "
                f"not {shape.input_tokens} and {shape.output_tokens}."
            )
    return traces
