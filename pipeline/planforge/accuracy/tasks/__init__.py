"""What a model is for, and the score that goes with it."""
