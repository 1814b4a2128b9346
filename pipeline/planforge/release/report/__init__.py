"""`report.html`: one file that works offline, with no script."""
