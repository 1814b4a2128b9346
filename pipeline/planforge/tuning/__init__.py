"""The search loop and the validation of its finalists."""
