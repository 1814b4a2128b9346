"""Files, folders and their formats."""
