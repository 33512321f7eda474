"""A small instance of each public block."""

from functools import partial

import torch

from layers import (
    CompressedAttention,
    GatedDeltaNet,
    GatedMLP,
    GroupedQueryAttention,
    LatentAttention,
    MixtureOfExperts,
    RMSNorm,
    SparseLatentAttention,
)

SIZE = 32
MIXERS = {
    "grouped": partial(GroupedQueryAttention, SIZE, 2, num_kv_heads=1),
    "windowed": partial(
        GroupedQueryAttention, SIZE, 2, window=5, keep_first=2, qk_norm=True, output_gate=True
    ),
    "latent": partial(LatentAttention, SIZE, 2, kv_lora_rank=8),
    "sparse": partial(SparseLatentAttention, SIZE, 2, kv_lora_rank=8, top_k=6, index_heads=2),
    "compressed": partial(CompressedAttention, SIZE, 2, window=4, compress_rate=3),
    "indexed": partial(CompressedAttention, SIZE, 2, window=4, compress_rate=2, top_k=3, index_heads=2),
    "delta": partial(GatedDeltaNet, SIZE, 2),
}
FIVE = ["windowed", "latent", "sparse", "indexed", "delta"]  # one of each class
BLOCKS = {
    **MIXERS,
    "experts": partial(MixtureOfExperts, SIZE, 8, 4, 2, shared_size=8, gate_shared=True),
    "mlp": partial(GatedMLP, SIZE, 8),
    "norm": partial(RMSNorm, SIZE),
}
EIGHT = [*FIVE, "experts", "mlp", "norm"]


def full_loss(block, hidden, **options):
    """A loss that reaches every parameter."""
    loss = (block(hidden, **options).float() - hidden.detach()).square().mean()
    if isinstance(block, MixtureOfExperts):
        return loss + block.balance_loss(hidden)
    has_indexer = any("indexer" in name for name, _ in block.named_parameters())
    return loss + block.indexer_loss(hidden, **options) if has_indexer else loss


def gradients(loss, block, *others):
    return torch.autograd.grad(loss, [*others, *block.parameters()], materialize_grads=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)
