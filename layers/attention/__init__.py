"""Attention over a window, and over keys that an indexer chooses."""
