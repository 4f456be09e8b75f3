"""CUDA graphs for steps that only decode, at a few batch sizes that real batches are padded up to."""

from bisect import bisect_left
from collections.abc import Callable

import torch

Replay = Callable[[], None]
Capture = Callable[[Callable[[], None]], Replay]
"""Records the device work that a function issues, and returns a way to issue it again."""


def bucket_sizes(max_num_seqs: int) -> list[int]:
    """Padding wastes under 8 rows up to 128, and under 32 beyond; past 512, launches no longer matter."""
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 512, 32)]
    largest = min(max_num_seqs, 512)
    return [size for size in sizes if size < largest] + [largest]


class DecodeGraphs:
    def __init__(self, replays: dict[int, Replay]) -> None:
        self._sizes = sorted(replays)
        self._replays = replays

    def fitting(self, sequence_count: int) -> tuple[int, Replay] | None:
        index = bisect_left(self._sizes, sequence_count)
        return (self._sizes[index], self._replays[self._sizes[index]]) if index < len(self._sizes) else None


def capture_cuda_graph(issue: Callable[[], None]) -> Replay:
    """Capture on the engine's own stream, so that every graph shares the cuBLAS workspace of eager steps.

    torch frees that workspace when any graph of the stream is destroyed, though the others still point at
    it. So the graphs of one pool are dropped together, and before those of the next are captured.
    """
    issue()  # kernels, NCCL's communicator and the workspace come into being outside the capture
    torch.cuda.synchronize()  # also frees the caller's staging buffer for the next size
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread polls events, which the default, process-wide error mode would forbid.
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
        issue()
    graph.replay()  # the first replay uploads the graph, which takes device memory
    return graph.replay
