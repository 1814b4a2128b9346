"""Samples a second within a p99 limit."""
