"""Running, timing and recording trials."""
