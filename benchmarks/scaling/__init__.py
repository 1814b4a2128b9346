"""What the tuner costs, and how it scales."""
