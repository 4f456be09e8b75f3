"""The load generator behind `ullage bench` and the comparisons in benchmarks/."""
