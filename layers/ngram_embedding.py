"""Embeddings of the last few tokens together, from hashed tables."""

import functools
import math
from collections.abc import Iterator, Mapping
from itertools import compress, count, islice
from typing import Any

import torch
from torch import Tensor, nn

from layers._support import checks
from layers._support.fast_path import replay_safe
from layers._support.torch_state import needs_gradient
from layers._support.transfer import uploaded
from layers.backends.cpu.replay.recording import run_and_record
from layers.cache.protocol import OpenStep
from layers.indices import IndexHolder, check_range
from layers.quantization.quantize import selected
from layers.quantization.tensor import expanded, put_together, taken_apart
from layers.settings import Configured

# Over all tables of a model, which then takes a second or two to build. Qwen4 has 16 and 512 for each.
MOST_HEADS = MOST_SHARDS = 2**14
_MOST_ASKED = 64  # shards on a device that a decode step asks in turn, rather than wait to learn which
_SEGMENT = 2**16


@functools.lru_cache(maxsize=16)
def _primes_in_segment(start: int) -> tuple[int, ...]:
    """Sieves `_SEGMENT` numbers from `start`, which is at least 2. Each table of a model needs the same."""
    is_prime = bytearray([1]) * _SEGMENT
    for divisor in range(2, math.isqrt(start + _SEGMENT) + 1):
        first = max(divisor * divisor - start, -start % divisor)
        is_prime[first::divisor] = bytes(len(range(first, _SEGMENT, divisor)))
    return tuple(compress(count(start), is_prime))


def _primes_from(least: int) -> Iterator[int]:
    for start in count(max(2, least), _SEGMENT):
        yield from _primes_in_segment(start)


def _look_up(
    rows: Tensor, numbers: list[int], shards: list[Tensor], shard_rows: int, width: int, dtype: torch.dtype
) -> Tensor:
    """Gather the rows where the shards lie, so that only those rows are expanded and sent to the device."""
    local = rows.to(shards[0].device) if shards else rows
    output, homes = local.new_zeros((*rows.shape, width), dtype=dtype), local // shard_rows
    if not local.is_cpu and rows.shape[1] == 1 and len(shards) <= _MOST_ASKED:
        places = local.flatten() % shard_rows
        for number, shard in zip(numbers, shards, strict=True):
            own = places if len(shard) == shard_rows else places.clamp(max=len(shard) - 1)
            found = expanded(selected(shard, 0, own), dtype).view_as(output)
            output = found.where(homes[..., None] == number, output)
        return output.to(rows.device)
    needed = set(homes.unique().tolist())
    for number, shard in zip(numbers, shards, strict=True):
        if number in needed:
            own = homes == number
            output[own] = expanded(selected(shard, 0, local[own] % shard_rows), dtype)
    return uploaded(output, rows.device)


@torch.library.custom_op("ropewalk::look_up", mutates_args=())
def _look_up_op(
    rows: Tensor, numbers: list[int], data: list[Tensor], extras: list[Tensor | None], formats: list[int],
    shard_rows: int, width: int, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    return _look_up(rows, numbers, put_together(data, extras, formats), shard_rows, width, dtype)


@_look_up_op.register_fake
def _(rows: Tensor, *arguments: Any) -> Tensor:
    *_, width, dtype = arguments
    return rows.new_empty((*rows.shape, width), dtype=dtype)


@replay_safe
class Shard(nn.Module):
    def __init__(self, number: int, rows: int, width: int) -> None:
        super().__init__()
        self.number, self.weight = number, nn.Parameter(torch.zeros(rows, width))


@replay_safe
class ShardedEmbedding(Configured):
    """Holds a table in the pieces that checkpoints store, which can stay mapped: it may take 95 GiB.

    The shards may be quantized, and may lie on the host while the model runs on a device. The rows of a
    shard that another rank holds come as zeros.
    """

    _fixed = ("rows", "shard_rows", "width")

    def __init__(self, rows: int, width: int, shards: int) -> None:
        super().__init__()
        self.rows, self.shard_rows, self.width = rows, -(-rows // shards), width
        for number, first in enumerate(range(0, rows, self.shard_rows)):
            self.add_module(f"shard_{number}", Shard(number, min(self.shard_rows, rows - first), width))

    def forward(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        shards: list[Shard] = list(self.children())  # type: ignore[arg-type]
        weights: list[Tensor] = [shard.weight for shard in shards]
        numbers, layout = [shard.number for shard in shards], (self.shard_rows, self.width, dtype)
        if torch.compiler.is_compiling() and not needs_gradient(*weights):
            return _look_up_op(rows, numbers, *taken_apart(weights), *layout)
        output = rows.new_empty((*rows.shape, self.width), dtype=dtype)
        run_and_record(lambda: output.copy_(_look_up(rows, numbers, weights, *layout)))
        return output


@replay_safe
class NGramEmbedding(IndexHolder):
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
        self.end_token = checks.integer("eos_token_id", end_token, 0, 2**24)
        heads = checks.integer("heads_per_ngram", heads, most=256) * (
            checks.integer("ngram_size", longest, 2, 16) - 1
        )
        checks.integer("the number of n-gram heads in all layers", (number + 1) * heads, most=MOST_HEADS)
        shards = checks.integer("split_ngram_parts", shards)
        checks.integer("split_ngram_parts, summed over all layers,", (number + 1) * shards, most=MOST_SHARDS)
        primes = _primes_from(checks.integer("ngram_vocab_size_base", least_rows, most=2**31))
        rows = sum(islice(primes, number * heads, (number + 1) * heads))
        rows += -rows % checks.integer("make_ngram_vocab_size_divisible_by", multiple, most=2**24)
        self.register_buffer("layer_multipliers", torch.ones(longest, dtype=torch.long))
        self.register_buffer("ngram_heads_vocab_sizes", torch.ones(heads, dtype=torch.long))
        self.register_buffer("ngram_heads_offsets", torch.zeros(heads, dtype=torch.long))
        self.ngram_embedding = ShardedEmbedding(rows, size // heads, shards)

    def check_indices(self, buffers: Mapping[str, Tensor], prefix: str) -> None:
        """Each head's rows must lie within the table."""
        sizes, rows = buffers["ngram_heads_vocab_sizes"], self.ngram_embedding.rows
        offsets = buffers["ngram_heads_offsets"]
        check_range(f"{prefix}ngram_heads_vocab_sizes", sizes, 1, rows)
        check_range(f"{prefix}ngram_heads_offsets", offsets, 0, rows - 1)
        check_range(f"{prefix}ngram_heads_offsets + ngram_heads_vocab_sizes", offsets + sizes, 1, rows)

    def forward(self, token_ids: Tensor, dtype: torch.dtype, ring: OpenStep) -> Tensor:
        """Embed `[B, S]` as `[B, S, size]`. `ring` holds `longest` tokens."""
        # Float32 holds every id exactly. Counted from the end token, the zeros before a row's start are one.
        history = ring.remember((token_ids - self.end_token).float()[..., None])
        first, *others = self.layer_multipliers
        hashes, ended = [token_ids[..., None] * first], torch.zeros_like(history.recent, dtype=torch.bool)
        for behind, multiplier in enumerate(others, 1):
            earlier = history.delayed(behind).long()
            ended = ended | (earlier == 0)
            hashes.append(hashes[-1] ^ ((earlier.masked_fill(ended, 0) + self.end_token) * multiplier))
        rows = torch.stack(hashes[1:], dim=2) % self.ngram_heads_vocab_sizes.view(len(others), -1)
        return self.ngram_embedding(rows.flatten(2) + self.ngram_heads_offsets, dtype).flatten(2)
