"""Model signatures and shape profiles."""
