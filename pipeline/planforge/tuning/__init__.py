"""The search loop, and rebuilding an earlier winner."""
