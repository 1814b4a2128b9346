"""What the calibration set shows about a graph."""
