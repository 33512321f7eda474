"""Rotary embeddings and sliding-window attention as plain `torch.nn` modules."""

from layers.attention.window import SlidingWindowAttention
from layers.cache.face import KVCache
from layers.cache.paged import PagedKV
from layers.rotary.deepseek import AscendDeepseekScalingRotaryEmbedding
from layers.rotary.eager import AscendRotaryEmbedding
from layers.rotary.graph import TorchairRotaryEmbedding

__all__ = [
    "AscendDeepseekScalingRotaryEmbedding",
    "AscendRotaryEmbedding",
    "KVCache",
    "PagedKV",
    "SlidingWindowAttention",
    "TorchairRotaryEmbedding",
]
