"""Which nodes a precision hurts most."""
