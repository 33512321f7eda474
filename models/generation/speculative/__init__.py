"""Speculative decoding: proposes draft tokens and chooses how many to verify."""
