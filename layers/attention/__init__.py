"""Attention over a window, over latents, and over keys that an indexer chooses."""
