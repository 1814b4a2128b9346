"""Several sequences to a row, so that no work is done on padding."""
