"""These functions have the arguments of other libraries' kernels, and run on any device."""

from layers.functional.gated_delta import chunk_gated_delta_rule

__all__ = ["chunk_gated_delta_rule"]
