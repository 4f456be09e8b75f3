"""What Triton, the gateway and the front end cost: workloads A and B over HTTP, against the bare engine."""

import random
from functools import partial
from pathlib import Path

from benchmarks.bare_engine import BareEngine
from benchmarks.ratios import report_ratio
from benchmarks.soak_server import DEFAULT_MODEL, private_server
from benchmarks.workloads import WORKLOADS, Workload, run_shape
from ullage.config.settings import Settings

_ROUND_COUNTS = {"A": 11, "B": 5}


def _served(url: str, workload: Workload) -> float:
    return workload.tokens_per_second(
        run_shape(url, "llm", workload.shape, workload.sampling, str(random.random()))
    )


def _bare(engine: BareEngine, workload: Workload) -> float:
    shape = workload.shape
    prompts = [random.choices(range(1000, 9000), k=shape.input_tokens) for _ in range(shape.request_count)]
    timelines = engine.run(prompts, shape.output_tokens, shape.concurrency)
    if workload.figure == "decode":
        return timelines[0].decode_tokens_per_second
    seconds = max(timeline.times[-1] for timeline in timelines) - timelines[0].sent_at
    return sum(len(timeline.tokens) for timeline in timelines) / seconds


def main() -> None:
    engine = BareEngine(Settings(model=DEFAULT_MODEL, max_model_len=512))
    with private_server(DEFAULT_MODEL, ["--max-model-len=512"], Path("build/benchmarks/stack.log")) as server:
        for name, round_count in _ROUND_COUNTS.items():
            served = partial(_served, f"http://{server.urls['openai']}", WORKLOADS[name])
            report_ratio(
                f"{name}, served / bare, tokens/s",
                served,
                partial(_bare, engine, WORKLOADS[name]),
                round_count,
            )


if __name__ == "__main__":
    main()
