"""Knobs, routes and spaces of routes."""
