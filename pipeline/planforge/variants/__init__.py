"""The export, a precision and rewrites, as one graph."""
