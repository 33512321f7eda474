"""Generates text. `streaming.py` sets up a scheduler, which drives the model through a runner."""
