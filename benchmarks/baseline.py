"""This checkout against another checkout of Ullage: the same bits, and the ratio of their speeds."""

import argparse
import http.client
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.contenders import ullage_command
from benchmarks.servers import MODEL_ID, Fleet, Launch
from benchmarks.soak_server import DEFAULT_MODEL
from benchmarks.time_slices import run_in_slices
from benchmarks.widths import WIDTHS
from benchmarks.workloads import WORKLOADS, BenchmarkError, Shape, Workload, run_shape

_WEIGHTS = ["16-bit", "int8"]
_WARM_UP = Shape(16, 4)
_PENALTIES = {"presence_penalty": 0.3, "frequency_penalty": 0.2, "repetition_penalty": 1.1}
# Prompts' lengths in tokens, and their options. The longest takes several chunks, and the others are a batch.
_BIT_CHECKS: list[tuple[list[int], dict[str, float]]] = [
    ([600], {"temperature": 0, "prompt_logprobs": 5}),
    ([1, 17, 40], {"temperature": 0}),
    ([5, 33], {"temperature": 0.9, "seed": 1, "top_p": 0.95, "top_k": 40, "min_p": 0.01, **_PENALTIES}),
    ([9], {"temperature": 1, "seed": 2, "n": 2}),
]


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.baseline", description=__doc__)
    add = parser.add_argument
    add("python", type=Path, help="the interpreter of the other checkout's environment")
    add("--model", default=DEFAULT_MODEL, help="default: %(default)s")
    add("--weights", nargs="+", choices=_WEIGHTS, default=_WEIGHTS, help="default: both")
    add("--workloads", nargs="*", choices=["A", "B", "C"], default=["A", "B", "C"], help="default: all")
    add(
        "--seconds-per-workload",
        type=float,
        default=55,
        help="after 2 rounds, begin none that would pass this",
    )
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: every core")
    add(
        "--output",
        type=Path,
        default=Path("build/benchmarks/baseline"),
        help="a folder for the servers' logs",
    )
    return parser.parse_args()


def _scored_replies(url: str) -> list[dict[str, object]]:
    """JSON carries every bit of a float32, so equal replies have equal bits."""
    generator, replies = random.Random(0), []
    for lengths, options in _BIT_CHECKS:
        prompts = [generator.choices(range(10, 250), k=length) for length in lengths]
        body = {
            "prompt": prompts,
            "max_tokens": 24,
            "ignore_eos": True,
            "logprobs": 5,
            "return_token_ids": True,
        }
        with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=600)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body | options))
            reply = json.load(connection.getresponse())
        if "error" in reply:
            raise BenchmarkError(reply["error"]["message"])
        names = ("token_ids", "logprobs", *options.keys() & {"prompt_logprobs"})
        for choice in reply["choices"]:
            del choice["logprobs"]["text_offset"]  # the gateway's work, and not the kernels'
            replies.append({name: choice[name] for name in names})
    return replies


def _round(fleet: Fleet, order: list[Launch], workload: Workload, number: int) -> dict[Launch, float]:
    prompts = f"{workload.name} {number}"
    for launch in order:
        run_shape(fleet.url(launch), MODEL_ID, _WARM_UP, workload.sampling, "warm-up")
    traces = run_in_slices(
        [fleet.processes(launch) for launch in order],
        [
            partial(run_shape, fleet.url(each), MODEL_ID, workload.shape, workload.sampling, prompts)
            for each in order
        ],
    )
    return dict(zip(order, map(workload.tokens_per_second, traces), strict=True))


def _speed(fleet: Fleet, ours: Launch, baseline: Launch, workload: Workload, budget_seconds: float) -> str:
    rounds: list[dict[Launch, float]] = []
    began_at, order = time.perf_counter(), [ours, baseline]
    while len(rounds) < 2 or (time.perf_counter() - began_at) * (1 + 1 / len(rounds)) < budget_seconds:
        rounds.append(_round(fleet, order, workload, len(rounds)))
        order.reverse()
    ratios = [rates[ours] / rates[baseline] for rates in rounds]
    our_rate, baseline_rate = (
        statistics.median(rates[each] for rates in rounds) for each in (ours, baseline)
    )
    return (
        f"{statistics.median(ratios):.3f}× the baseline ({min(ratios):.3f} to {max(ratios):.3f} in "
        f"{len(rounds)} rounds; medians {our_rate:.1f} and {baseline_rate:.1f} tokens/s)"
    )


def _compare(flags: argparse.Namespace, weights: str, fleet: Fleet) -> bool:
    """Whether the bits are the same, where they must be. Quantised weights are held to a KL divergence."""
    width = WIDTHS[weights]
    ours, baseline = (
        Launch(name, weights, ullage_command(python, flags.model, flags.threads) + width.ullage_flags)
        for name, python in (("ours", sys.executable), ("baseline", str(flags.python)))
    )
    for outcome in fleet.start([ours, baseline]).values():
        if isinstance(outcome, BenchmarkError):
            raise outcome
    pairs = zip(_scored_replies(fleet.url(ours)), _scored_replies(fleet.url(baseline)), strict=True)
    same = [our_reply == baseline_reply for our_reply, baseline_reply in pairs]
    print(f"{weights}: {sum(same)} of {len(same)} replies have the same tokens and logprobs", flush=True)
    for workload in map(WORKLOADS.__getitem__, flags.workloads):
        speed = _speed(fleet, ours, baseline, workload, flags.seconds_per_workload)
        print(f"{weights}, {workload.title}: {speed}", flush=True)
    return all(same) or width.quantization is not None


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    flags = _parse_flags()
    fleet, same_bits = Fleet(flags.output), True
    try:
        flags.output.mkdir(parents=True, exist_ok=True)
        for name, python in (("Ours", sys.executable), ("Baseline", flags.python)):
            program = "import ullage; print(*ullage.__path__)"
            print(
                f"{name}: {subprocess.check_output([python, '-c', program], text=True).strip()}", flush=True
            )
        for weights in flags.weights:
            same_bits &= _compare(flags, weights, fleet)
            fleet.keep_only([])
    except (BenchmarkError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
    finally:
        fleet.keep_only([])
    if not same_bits:
        sys.exit("The two checkouts give different bits with 16-bit weights.")


if __name__ == "__main__":
    main()
