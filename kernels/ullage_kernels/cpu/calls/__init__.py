"""The host's side of the kernels: each file turns one group of operations into jobs for compiled code."""
