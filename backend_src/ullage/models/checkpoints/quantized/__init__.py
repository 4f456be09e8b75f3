"""The ways in which checkpoints pack quantised matrices."""
