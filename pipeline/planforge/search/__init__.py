"""Search strategies. They propose routes and do no I/O."""
