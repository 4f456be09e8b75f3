"""What a comparison found. It is saved after every turn, and a later run adds to it."""

import statistics
from pathlib import Path

import msgspec
from msgspec import Struct


class Series(Struct):
    settings: str
    tokens_per_second: list[float] = []  # by round
    error: str | None = None


class Start(Struct):
    first_answer_seconds: float
    alone: bool  # if not, other servers were starting on the same cores


class ModelResults(Struct):
    ceilings: dict[str, float] = {}
    starts: dict[str, Start] = {}
    idle_core_shares: dict[str, float] = {}
    # By workload, then contender. A run replaces a workload whole, so a ratio never spans two runs.
    workloads: dict[str, dict[str, Series]] = {}


class Trial(Struct):
    model: str
    tokens_per_second: dict[str, float]  # by settings


class Results(Struct):
    processor: str
    thread_count: int
    trials: dict[str, dict[str, Trial]] = {}  # by workload, then contender
    models: dict[str, ModelResults] = {}


class Ratio(Struct, frozen=True):
    median: float
    lowest: float
    highest: float
    round_count: int


def ratio(series: dict[str, Series], ours: str, peer: str) -> Ratio | None:
    """Taken within each round, since the machine's speed drifts between rounds."""
    if ours not in series or peer not in series:
        return None
    rounds = zip(series[ours].tokens_per_second, series[peer].tokens_per_second, strict=False)
    ratios = [our_rate / peer_rate for our_rate, peer_rate in rounds]
    return Ratio(statistics.median(ratios), min(ratios), max(ratios), len(ratios)) if ratios else None


def load(path: Path, processor: str, thread_count: int) -> Results:
    """Earlier results are kept only if they are from such a machine."""
    if path.exists():
        earlier = msgspec.json.decode(path.read_bytes(), type=Results)
        if (earlier.processor, earlier.thread_count) == (processor, thread_count):
            return earlier
    return Results(processor, thread_count)


def save(results: Results, path: Path) -> None:
    unfinished = path.with_suffix(".part")
    unfinished.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")
    unfinished.replace(path)
