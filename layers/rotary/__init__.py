"""This package holds the rotary embeddings: scaling rules, the cos/sin table and the modules."""
