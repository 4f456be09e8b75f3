"""Quantised matrices: one layout and one pair of products, which each format specialises."""
