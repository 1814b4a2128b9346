"""Users' files, read as samples."""
