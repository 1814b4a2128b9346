"""INT8, FP8 and INT4."""
