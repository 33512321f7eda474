"""Rotary embeddings and sliding-window attention as plain `torch.nn` modules."""

from layers.attention.sliding_window import SlidingWindowAttention
from layers.cache.kv_cache import KVCache
from layers.cache.paged_kv import PagedKV
from layers.rotary.ascend import AscendRotaryEmbedding
from layers.rotary.deepseek import AscendDeepseekScalingRotaryEmbedding
from layers.rotary.torchair import TorchairRotaryEmbedding

__all__ = [
    "AscendDeepseekScalingRotaryEmbedding",
    "AscendRotaryEmbedding",
    "KVCache",
    "PagedKV",
    "SlidingWindowAttention",
    "TorchairRotaryEmbedding",
]
