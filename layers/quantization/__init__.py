"""This package holds quantized weights: their formats, their tensor class, and rounding."""
