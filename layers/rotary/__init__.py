"""Rotary position embeddings: scaling rules, the cos/sin table and the modules over it."""
