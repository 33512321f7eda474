"""Times the rotation, at Llama-3-8B's head counts."""

from collections.abc import Iterator

import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from benchmarks.measure import Row, agree, best_times, race
from benchmarks.targets import by_width
from layers import AscendRotaryEmbedding


def rows() -> Iterator[Row]:
    for dtype in (torch.float32, torch.bfloat16):
        yield from _prefill(dtype)
    yield _one_token()


def _prefill(dtype: torch.dtype) -> Iterator[Row]:
    module, positions = AscendRotaryEmbedding(128, max_position_embeddings=4096), torch.arange(4096)[None]
    query, key = (torch.randn(1, 4096, heads, 128, dtype=dtype) for heads in (32, 8))
    cos, sin = (rows.to(dtype) for rows in module.cos_sin(positions))

    def peer() -> tuple[torch.Tensor, torch.Tensor]:
        return apply_rotary_pos_emb(query.transpose(1, 2), key.transpose(1, 2), cos, sin)

    agree(module(positions, query, key)[0], peer()[0].transpose(1, 2))
    agree(module(positions, query.clone(), key.clone(), inplace=True)[1], peer()[1].transpose(1, 2))
    work, moved = f"Rotate 4,096 tokens, 32 + 8 heads of 128, {str(dtype)[6:]}", query.nbytes + key.nbytes
    has_target = dtype == torch.float32

    ours, theirs, copy = best_times(
        lambda: module(positions, query, key), peer, lambda: (query.clone(), key.clone())
    )
    yield race(
        f"{work}, new tensors", ours, "`apply_rotary_pos_emb`", theirs, 3 if has_target else None, moved=moved
    )
    yield race(f"{work}, new tensors", ours, "`clone`", copy, 0.8 if has_target else None, moved=moved)
    ours, theirs = best_times(
        lambda: module(positions, query, key, inplace=True), lambda: (query.mul_(-1), key.mul_(-1)), rounds=30
    )
    target = 0.8 if has_target else by_width(avx512=0.9, avx2=0.8)
    yield race(f"{work}, in place", ours, "`mul_`", theirs, target, moved=moved)


def _one_token() -> Row:
    module, position = AscendRotaryEmbedding(128), torch.tensor([[1000]])
    query, key = torch.randn(1, 1, 32, 128), torch.randn(1, 1, 8, 128)
    arguments = query.transpose(1, 2), key.transpose(1, 2), *module.cos_sin(position)
    agree(module(position, query, key)[0], apply_rotary_pos_emb(*arguments)[0].transpose(1, 2))
    ours, theirs = best_times(
        lambda: module(position, query, key), lambda: apply_rotary_pos_emb(*arguments), rounds=30, repeats=500
    )
    return race("Rotate one token, through the module call", ours, "`apply_rotary_pos_emb`", theirs, 3)
