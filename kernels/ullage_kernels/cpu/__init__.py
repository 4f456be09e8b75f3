"""Kernels that Numba compiles for the host's processor. See docs/cpu-kernels.md."""
