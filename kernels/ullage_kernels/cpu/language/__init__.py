"""What the kernels add to Numba: typed pointers, register tiles, threads and a cache of compiled code."""
