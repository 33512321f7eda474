"""Rotary embeddings, attention, and the blocks of Qwen and DeepSeek models as plain `torch.nn` modules."""

from layers.attention.sliding_window import SlidingWindowAttention
from layers.blocks.compressed import CompressedAttention
from layers.blocks.gated_delta import GatedDeltaNet
from layers.blocks.grouped_query import GroupedQueryAttention
from layers.blocks.latent import LatentAttention
from layers.blocks.mlp import GatedMLP
from layers.blocks.moe import MixtureOfExperts
from layers.blocks.norm import RMSNorm
from layers.blocks.sparse_latent import SparseLatentAttention
from layers.cache.kv_cache import KVCache
from layers.cache.paged_kv import PagedKV
from layers.rotary.ascend import AscendRotaryEmbedding
from layers.rotary.deepseek import AscendDeepseekScalingRotaryEmbedding
from layers.rotary.torchair import TorchairRotaryEmbedding

__version__ = "0.2.0"
__all__ = [
    "AscendDeepseekScalingRotaryEmbedding",
    "AscendRotaryEmbedding",
    "CompressedAttention",
    "GatedDeltaNet",
    "GatedMLP",
    "GroupedQueryAttention",
    "KVCache",
    "LatentAttention",
    "MixtureOfExperts",
    "PagedKV",
    "RMSNorm",
    "SlidingWindowAttention",
    "SparseLatentAttention",
    "TorchairRotaryEmbedding",
]
