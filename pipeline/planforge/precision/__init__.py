"""Calibration, and writing a precision into the graph."""
