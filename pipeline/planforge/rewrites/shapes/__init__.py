"""Rewrites that follow from what is known of shapes."""
