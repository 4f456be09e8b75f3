"""Checkpoints, and the networks that they fill."""
