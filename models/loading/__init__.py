"""Reads a checkpoint into a decoder. `loader.py` has `load`, which calls the other files in turn."""
