"""Decides what each step computes. Holds no tensors and reads no clock."""
