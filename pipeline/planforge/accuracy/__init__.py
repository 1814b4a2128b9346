"""Metrics and gates."""
