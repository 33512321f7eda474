"""Replays a recorded decode step on the CPU for as long as nothing about the model changes."""
