"""Rewrites of transformers."""
