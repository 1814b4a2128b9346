"""Tuning for `samples_per_second`: the batch size and streams at which to serve each engine."""
