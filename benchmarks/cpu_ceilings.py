"""The processor's memory bandwidth and multiply-add rates, and a model's shares of them."""

import statistics
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops_per_second: float
    int8_operations_per_second: float


def measure_ceilings(thread_count: int) -> Ceilings:
    """In a process of its own, so that its threads and buffers are gone before anything else is timed."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure, thread_count).result()


def report_share(
    title: str, rates: list[float], per_token: float, ceiling: float, unit: str, target: float
) -> bool:
    """`rates` are tokens a second by round. Returns whether their median meets the target."""
    rate, share = statistics.median(rates), per_token / ceiling
    print(
        f"{title}: {rate:.1f} tokens/s, {rate * per_token / 1e9:.1f} of {ceiling / 1e9:.1f} {unit}, "
        f"{rate * share:.1%} ({min(rates) * share:.1%} to {max(rates) * share:.1%} in {len(rates)} rounds; "
        f"target {target:.0%})"
    )
    return rate * share >= target


def _measure(thread_count: int) -> Ceilings:
    from ullage_kernels.cpu import ceilings

    measures = (
        ceilings.read_bytes_per_second,
        ceilings.flops_per_second,
        ceilings.int8_operations_per_second,
    )
    return Ceilings(*(measure(thread_count) for measure in measures))
