"""Finds buffers allocated through torch, NumPy or Numba. torch's profiler sees only torch's own."""

import tracemalloc

from torch.profiler import ProfilerActivity, profile

BOOKKEEPING_BYTES = 64 * 1024
"""Below this, an allocation is bookkeeping: index arithmetic and the Python objects of a step's result."""


def allocations_during(work, threshold_bytes=BOOKKEEPING_BYTES):
    """Run `work` and describe what it allocated: any tensor at all, and transient host memory.

    tracemalloc keeps no history, so a buffer that is freed again shows as a peak above what is left at the
    end. What is left is checked one block at a time.
    """
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as torch_profile:
        tracemalloc.start()
        try:
            work()
            kept_bytes, peak_bytes = tracemalloc.get_traced_memory()
            kept = tracemalloc.take_snapshot().traces
        finally:
            tracemalloc.stop()
    found = [
        f"torch: {event.self_cpu_memory_usage} bytes in {event.name}"
        for event in torch_profile.events()
        if event.self_cpu_memory_usage > 0
    ]
    found += [
        f"kept: {trace.size} bytes at {trace.traceback}" for trace in kept if trace.size >= threshold_bytes
    ]
    if peak_bytes - kept_bytes >= threshold_bytes:
        found.append(f"transient: {peak_bytes - kept_bytes} bytes")
    return found
