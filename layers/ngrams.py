"""Embeddings of the last few tokens together, from hashed tables."""

import math
from itertools import count, islice

import torch
from torch import Tensor, nn

from layers import checks
from layers.backends.cpu.recording import run_and_record
from layers.cache.batch import LayerCache, history_of
from layers.fusion import transparent
from layers.tracing import needs_gradient


def _look_up(
    rows: Tensor, numbers: list[int], shards: list[Tensor], shard_rows: int, width: int, dtype: torch.dtype
) -> Tensor:
    output, homes = rows.new_zeros((*rows.shape, width), dtype=dtype), rows // shard_rows
    needed = set(homes.unique().tolist())
    for number, shard in zip(numbers, shards, strict=True):
        if number in needed:
            own = homes == number
            output[own] = shard[rows[own] % shard_rows].to(dtype)
    return output


_look_up_op = torch.library.custom_op("ropewalk::look_up", _look_up, mutates_args=())


@_look_up_op.register_fake
def _(
    rows: Tensor, numbers: object, shards: object, shard_rows: int, width: int, dtype: torch.dtype
) -> Tensor:
    return rows.new_empty((*rows.shape, width), dtype=dtype)


@transparent
class Shard(nn.Module):
    def __init__(self, number: int, rows: int, width: int) -> None:
        super().__init__()
        self.number, self.weight = number, nn.Parameter(torch.zeros(rows, width))


@transparent
class ShardedEmbedding(nn.Module):
    """A table in the pieces that checkpoints store, which stay memory-mapped: it may take 95 GiB.

    The rows of a shard that another rank holds come as zeros.
    """

    def __init__(self, rows: int, width: int, shards: int) -> None:
        super().__init__()
        self.shard_rows, self.width = -(-rows // shards), width
        for number, first in enumerate(range(0, rows, self.shard_rows)):
            self.add_module(f"shard_{number}", Shard(number, min(self.shard_rows, rows - first), width))

    def forward(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        shards: list[Shard] = list(self.children())  # type: ignore[arg-type]
        weights: list[Tensor] = [shard.weight for shard in shards]
        call = rows, [shard.number for shard in shards], weights, self.shard_rows, self.width, dtype
        if torch.compiler.is_compiling() and not needs_gradient(*weights):
            return _look_up_op(*call)
        output = rows.new_empty((*rows.shape, self.width), dtype=dtype)
        run_and_record(lambda: output.copy_(_look_up(*call)))
        return output


@transparent
class NGramEmbedding(nn.Module):
    """Each of the last 2 to `longest` tokens is hashed, and every head looks the hash up in its own rows.

    No n-gram reaches back past an `end_token`. Each head has a prime number of rows, which no other head of
    the model has: those of table `number` go on from where the earlier tables' ended.
    """

    layer_multipliers: Tensor
    ngram_heads_vocab_sizes: Tensor
    ngram_heads_offsets: Tensor

    def __init__(
        self, size: int, *, longest: int, heads: int, least_rows: int, number: int, multiple: int,
        shards: int, end_token: int,
    ) -> None:  # fmt: skip
        super().__init__()
        self.end_token = checks.integer("eos_token_id", end_token, 0)
        heads = checks.integer("heads_per_ngram", heads, most=256) * (
            checks.integer("ngram_size", longest, 2, 16) - 1
        )
        candidates = count(max(2, checks.integer("ngram_vocab_size_base", least_rows, most=2**31)))
        primes = (n for n in candidates if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
        rows = sum(islice(primes, number * heads, (number + 1) * heads))
        rows += -rows % checks.integer("make_ngram_vocab_size_divisible_by", multiple)
        self.register_buffer("layer_multipliers", torch.ones(longest, dtype=torch.long))
        self.register_buffer("ngram_heads_vocab_sizes", torch.ones(heads, dtype=torch.long))
        self.register_buffer("ngram_heads_offsets", torch.zeros(heads, dtype=torch.long))
        self.ngram_embedding = ShardedEmbedding(
            rows, size // heads, checks.integer("split_ngram_parts", shards, most=2**16)
        )

    def forward(self, token_ids: Tensor, dtype: torch.dtype, cache: LayerCache | None = None) -> Tensor:
        """`[B, S]` to `[B, S, size]`. `cache` is a ring of `longest` tokens."""
        # Float32 holds every id exactly. Counted from the end token, the zeros before a row's start are one.
        history = history_of((token_ids - self.end_token).float()[..., None], cache)
        first, *others = self.layer_multipliers
        hashes, ended = [token_ids[..., None] * first], torch.zeros_like(history.recent, dtype=torch.bool)
        for behind, multiplier in enumerate(others, 1):
            earlier = history.delayed(behind).long()
            ended = ended | (earlier == 0)
            hashes.append(hashes[-1] ^ ((earlier.masked_fill(ended, 0) + self.end_token) * multiplier))
        rows = torch.stack(hashes[1:], dim=2) % self.ngram_heads_vocab_sizes.view(len(others), -1)
        return self.ngram_embedding(rows.flatten(2) + self.ngram_heads_offsets, dtype).flatten(2)
