"""Hydra composition, and errors that name the key."""
