"""Finds buffers allocated through torch, NumPy or Numba. torch's profiler sees only torch's own."""

import sys
import tracemalloc

from torch.profiler import ProfilerActivity, profile

BOOKKEEPING_BYTES = 64 * 1024
"""Below this, an allocation is bookkeeping: index arithmetic and the Python objects of a step's result."""


def allocations_during(work, threshold_bytes=BOOKKEEPING_BYTES):
    """Run `work` and describe what it allocated: any tensor at all, and host memory above the threshold.

    tracemalloc keeps a peak but no history, and small objects that pile up would hide an earlier buffer
    under it. So the peak is read and reset at every call and return.
    """
    found, level_bytes = [], 0

    def check(frame, *_):
        nonlocal level_bytes
        current_bytes, peak_bytes = tracemalloc.get_traced_memory()
        if (byte_count := peak_bytes - level_bytes) >= threshold_bytes:
            found.append(f"host: {byte_count} bytes near {frame.f_code.co_filename}:{frame.f_lineno}")
        level_bytes = current_bytes
        tracemalloc.reset_peak()

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as torch_profile:
        tracemalloc.start()
        sys.setprofile(check)
        try:
            work()
        finally:
            sys.setprofile(None)
            tracemalloc.stop()
    return found + [
        f"torch: {event.self_cpu_memory_usage} bytes in {event.name}"
        for event in torch_profile.events()
        if event.self_cpu_memory_usage > 0
    ]
