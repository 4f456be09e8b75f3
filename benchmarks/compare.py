"""Runs Ullage and its peers in turn over HTTP. See benchmarks/README.md.

python -m benchmarks.compare --help
"""

import argparse
import math
import os
import signal
import sys
import time
from dataclasses import fields
from pathlib import Path

from transformers import AutoConfig

from benchmarks import results, tables
from benchmarks.contenders import LLAMA_SETTINGS, Peers, Setup, launches
from benchmarks.contest import Contest
from benchmarks.cpu_ceilings import measure_ceilings
from benchmarks.limits import limits
from benchmarks.report import write_report
from benchmarks.servers import Fleet
from benchmarks.widths import USUAL_WIDTHS, WIDTHS
from benchmarks.workloads import SHORT_WORKLOADS, WORKLOADS, BenchmarkError


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare", description="Ullage against its peers."
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="default: %(default)s")
    add("--widths", nargs="+", choices=WIDTHS, default=USUAL_WIDTHS, help="default: all but bf16")
    add("--workloads", nargs="+", choices=WORKLOADS, default=["A", "B", "C"], help="default: A B C")
    add("--short", action="store_true", help="shorten A, B and C, for a large model")
    add("--rounds", type=int, default=3, help="0 only tries the peers' settings; default: %(default)s")
    add("--seconds-per-workload", type=float, default=math.inf, help="begin no round that would pass this")
    add("--idle", action="store_true", help="also measure the idle servers' use of the processor")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: every core")
    add("--output", type=Path, default=Path("build/benchmarks"), help="a folder; default: %(default)s")
    add("--gguf-folder", type=Path, default=Path(), help="holds NAME-q4_0.gguf and the like")
    add("--ik-server", type=Path, help="ik_llama.cpp's llama-server")
    add("--llama-server", type=Path, help="llama.cpp's")
    add("--llama-preload", default="", help="its LD_PRELOAD")
    for peer in ("ik", "llama"):
        add(f"--{peer}-settings", nargs="+", default=LLAMA_SETTINGS, help="to try; default: %(default)s")
    add("--vllm-python", type=Path, help="the interpreter of vLLM's environment")
    add("--vllm-preload", default="", help="its LD_PRELOAD")
    add("--vllm-dtype", default="float32", help="default: float32, its fastest without bfloat16 instructions")
    return parser.parse_args()


def _compare(flags: argparse.Namespace) -> results.Results:
    peers = Peers(**{field.name: getattr(flags, field.name) for field in fields(Peers)})
    setups = [Setup(flags.model, WIDTHS[name], flags.threads, peers) for name in flags.widths]
    workloads = [(SHORT_WORKLOADS if flags.short else WORKLOADS)[name] for name in flags.workloads]
    for setup in setups:  # a missing file is found now, not minutes in
        launches(workloads[0], setup)
    config = AutoConfig.from_pretrained(flags.model).to_dict()
    found, began_at = results.load(flags.output, flags.threads), time.monotonic()
    ceilings = measure_ceilings(flags.threads)
    found.models.setdefault(flags.model, results.ModelResults()).ceilings = {
        "GB/s from memory": ceilings.bytes_per_second / 1e9,
        "GFLOP/s in float32": ceilings.flops_per_second / 1e9,
        "GOP/s in int8": ceilings.int8_operations_per_second / 1e9,
    }

    def report(line: str) -> None:
        print(f"{time.monotonic() - began_at:5.0f} s  {line}", file=sys.stderr, flush=True)
        write_report(found, flags.output)

    for setup in setups:
        log_folder = flags.output / "logs" / Path(setup.model).name / setup.width.name
        log_folder.mkdir(parents=True, exist_ok=True)
        fleet = Fleet(log_folder)
        contest = Contest(setup, fleet, found.of(setup.model, setup.width.name), report)
        report(f"{setup.model}, {setup.width.title}")
        try:
            for workload in workloads:
                contest.choose_settings(workload)
            for workload in workloads if flags.rounds else ():
                at_ceilings = limits(config, setup.width, workload, ceilings)
                contest.run(workload, at_ceilings, flags.rounds, flags.seconds_per_workload)
            if flags.idle:
                contest.measure_idle()
        finally:
            fleet.keep_only([])
    return found


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    flags = _parse_flags()
    try:
        found = _compare(flags)
    except (BenchmarkError, OSError) as error:
        sys.exit(str(error))
    print(tables.markdown(found))
    measured = [rounds for name in flags.widths for rounds in found.of(flags.model, name).workloads.values()]
    if any(each.error for rounds in measured for each in rounds.series.values()):
        sys.exit("Some turns failed. results.json has the reasons.")


if __name__ == "__main__":
    main()
