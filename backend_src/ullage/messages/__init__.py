"""Frozen values that cross a boundary: requests, errors, and what the processes tell each other."""
