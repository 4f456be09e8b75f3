"""Kernels in plain torch: slow, allocating, and the oracle for the other two sets."""
