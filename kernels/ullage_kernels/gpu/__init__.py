"""Kernels for NVIDIA GPUs, in the Triton language, with matrix products by cuBLAS."""
