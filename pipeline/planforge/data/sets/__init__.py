"""The three disjoint sets of samples."""
