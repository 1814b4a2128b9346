"""Serving a release from Triton Inference Server."""
