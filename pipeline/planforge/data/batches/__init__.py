"""Samples stacked, padded and resized to fit a profile."""
