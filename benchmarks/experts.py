"""How near a mixture of experts comes to the processor's memory bandwidth and multiply-add rate."""

import argparse
import os
import sys
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

from benchmarks.bare_engine import BareEngine
from benchmarks.cpu_ceilings import Ceilings, measure_ceilings, report_share
from benchmarks.operation_counts import active_weight_bytes, prefill_flops
from benchmarks.workloads import WORKLOADS
from ullage.config.settings import Settings

_DECODE_TARGET, _PREFILL_TARGET = 0.7, 0.6
_STREAM, _PROMPT = WORKLOADS["A"].shape, WORKLOADS["C"].shape
# Real text, since the tokens decide how evenly a chunk is spread among the experts.
_TEXT_PATH = Path(__file__).parents[1] / "LICENSE"


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
    add = parser.add_argument
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="default: %(default)s")
    add("--rounds", type=int, default=3, help="default: %(default)s")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: every core")
    return parser.parse_args()


def main() -> None:
    flags = _parse_flags()
    config = AutoConfig.from_pretrained(flags.model).to_dict()
    if "num_local_experts" not in config or "moe_intermediate_size" in config:
        sys.exit(
            f"The work of {flags.model} cannot be counted. Name a model whose config has Mixtral's keys."
        )
    prompt = AutoTokenizer.from_pretrained(flags.model).encode(2 * _TEXT_PATH.read_text())[
        : _PROMPT.input_tokens
    ]
    engine = BareEngine(
        Settings(
            model=flags.model,
            device="cpu",
            cpu_threads=flags.threads,
            max_model_len=len(prompt) + 1,
            max_num_seqs=1,
            enable_prefix_caching=False,
        )
    )

    before, decode_rates, prefill_rates = measure_ceilings(flags.threads), [], []
    for _ in range(flags.rounds):
        (stream,) = engine.run([prompt[: _STREAM.input_tokens]], _STREAM.output_tokens)
        decode_rates.append(stream.decode_tokens_per_second)
        (prefill,) = engine.run([prompt], 1)
        prefill_rates.append(len(prompt) / prefill.first_token_seconds)
    ceilings = Ceilings(*map(max, before, measure_ceilings(flags.threads)))

    token_bytes, token_flops = active_weight_bytes(config), prefill_flops(config, len(prompt)) / len(prompt)
    print(f"{flags.model}, {flags.threads} threads")
    met = [
        report_share(
            "One stream", decode_rates, token_bytes, ceilings.bytes_per_second, "GB/s", _DECODE_TARGET
        ),
        report_share(
            "A long prompt", prefill_rates, token_flops, ceilings.flops_per_second, "GFLOP/s", _PREFILL_TARGET
        ),
    ]
    if not all(met):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
