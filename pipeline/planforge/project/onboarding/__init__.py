"""What `init` finds out about a model and its samples, as config for the user to check."""
