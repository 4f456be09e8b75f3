"""What the comparisons found. It is saved after every turn, and a later run adds to it."""

import platform
import re
import statistics
from pathlib import Path

import msgspec
from msgspec import Struct

from benchmarks.contenders import OURS
from benchmarks.workloads import BenchmarkError


class Series(Struct):
    settings: str
    tokens_per_second: list[float] = []  # by round
    error: str | None = None
    outpaced: bool = False  # by another peer in the first round, so far that it ran no more


class Limits(Struct, frozen=True):
    """The tokens a second at which Ullage would reach each of the machine's ceilings."""

    bandwidth: float
    arithmetic: float


class Rounds(Struct):
    """A run replaces these whole, so a ratio never spans two runs."""

    title: str
    limits: Limits | None
    series: dict[str, Series]  # by contender


class Accuracy(Struct, frozen=True):
    """KL divergence from float32, in nats."""

    mean: float
    means_by_text: dict[str, float]
    percentile_99: float
    same_top_token: float


class WidthResults(Struct):
    # By workload, contender and settings: the tokens a second of a short trial.
    trials: dict[str, dict[str, dict[str, float]]] = {}
    workloads: dict[str, Rounds] = {}
    # These three are by contender.
    first_answer_seconds: dict[str, float] = {}
    idle_core_shares: dict[str, float] = {}
    accuracy: dict[str, Accuracy] = {}


class ModelResults(Struct):
    ceilings: dict[str, float] = {}
    widths: dict[str, WidthResults] = {}


class Results(Struct):
    processor: str
    thread_count: int
    models: dict[str, ModelResults] = {}

    def of(self, model: str, width: str) -> WidthResults:
        return self.models.setdefault(model, ModelResults()).widths.setdefault(width, WidthResults())


class Ratio(Struct, frozen=True):
    median: float
    lowest: float
    highest: float
    round_count: int


def ratio(series: dict[str, Series]) -> Ratio | None:
    """Ullage against the fastest peer of each round, since the machine's speed drifts between rounds.

    A round counts only if every server in the running finished it: one that failed might have been fastest.
    """
    peers = [each.tokens_per_second for name, each in series.items() if name != OURS and not each.outpaced]
    rounds = zip(series[OURS].tokens_per_second, *peers, strict=False)
    ratios = [ours / max(theirs) for ours, *theirs in rounds if theirs]
    return Ratio(statistics.median(ratios), min(ratios), max(ratios), len(ratios)) if ratios else None


def load(folder: Path, thread_count: int) -> Results:
    name = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    processor, path = name[1] if name else platform.machine(), folder / "results.json"
    if not path.exists():
        return Results(processor, thread_count)
    earlier = msgspec.json.decode(path.read_bytes(), type=Results)
    if (earlier.processor, earlier.thread_count) != (processor, thread_count):
        raise BenchmarkError(
            f"{path} is from {earlier.thread_count} threads of {earlier.processor}, and this run has "
            f"{thread_count} of {processor}. Name another folder in --output."
        )
    return earlier


def save(results: Results, folder: Path) -> None:
    unfinished = folder / "results.part"
    unfinished.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")
    unfinished.replace(folder / "results.json")
