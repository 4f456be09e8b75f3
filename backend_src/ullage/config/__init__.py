"""Frozen values that describe a deployment: its settings, its limits and its model."""
