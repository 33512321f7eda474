"""Quantized weights: their number formats, their tensor class, and rounding to them."""
