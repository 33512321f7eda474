"""These functions have the signatures of other libraries' GPU kernels, and run on any device."""

from layers.functional.flash_attention import flash_attn_func, flash_attn_varlen_func
from layers.functional.flash_kvcache import flash_attn_with_kvcache
from layers.functional.gated_delta import chunk_gated_delta_rule

__all__ = ["chunk_gated_delta_rule", "flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]
