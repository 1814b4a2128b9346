"""Releases beside the best alternatives, timed side by side."""
