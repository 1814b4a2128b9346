"""Files to samples, samples to sets, sets to batches."""
