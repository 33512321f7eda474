"""Caches. Start with `protocol.py`, which is all that a layer needs to know of them."""
