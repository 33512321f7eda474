"""Checks and helpers that import nothing else of ropewalk."""
