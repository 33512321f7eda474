"""Holds the rows of `scripts/benchmark.py`. It is not installed with the package."""
