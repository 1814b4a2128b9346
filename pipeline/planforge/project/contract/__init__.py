"""What a backend must be able to do, tried on tiny graphs."""
