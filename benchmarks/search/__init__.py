"""Benchmarks of the route search that need no GPU."""
