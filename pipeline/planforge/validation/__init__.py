"""Judging the finalists on data that tuning never saw."""
