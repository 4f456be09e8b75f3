"""One kernel interface and three implementations: plain torch, Numba and Triton."""
