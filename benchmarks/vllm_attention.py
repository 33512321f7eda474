"""Paged attention against vLLM's own CPU kernel. It needs vLLM, so `make benchmark-vllm` runs it."""

import argparse
import os
from collections.abc import Iterator
from itertools import accumulate, product
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import output
from benchmarks.measure import Row, Work, agree, best_times, race, seconds_of

PAGE_SIZE = 128  # vLLM's default on a CPU
HEADS = {"SmolLM2-135M": (9, 3, 64), "Qwen3-8B": (32, 8, 128)}


class Batch(NamedTuple):
    name: str
    rows: list[tuple[int, int]]  # each row's queries, and its length with them
    window: int | None = None


BATCHES = [
    Batch("decode, 1 row of 512", [(1, 512)]),
    Batch("decode, 1 row of 8,192", [(1, 8192)]),
    Batch("decode, 32 rows of 64 to 2,048", [(1, 64 * row) for row in range(1, 33)]),
    Batch("decode, 16 rows of 2,048, window 256", [(1, 2048)] * 16, 256),
    Batch("prefill, 1,024", [(1024, 1024)]),
    Batch("prefill, 2,048, window 256", [(2048, 2048)], 256),
    Batch("256 after 2,048, beside 8 decoding rows", [(256, 2304)] + [(1, 1024)] * 8),
]


def steps(batch: Batch, heads: tuple[int, int, int], dtype: torch.dtype) -> tuple[Work, Work]:
    """Our step and vLLM's: store the new keys and values, attend, and fill an output given by the engine.

    Ours is the plugin's whole `forward`, and vLLM's its two bare kernels. What all layers share is made
    beforehand: vLLM's schedule and slots, and our check of the block table.
    """
    from vllm import _cpu_ops as ops

    from layers.vllm.attention import AttentionMetadata, Impl

    num_heads, kv_heads, size = heads
    lengths = torch.tensor([length for _, length in batch.rows], dtype=torch.int32)
    cu_seqlens = torch.tensor([0, *accumulate(queries for queries, _ in batch.rows)], dtype=torch.int32)
    width = -(-int(lengths.max()) // PAGE_SIZE)
    table = torch.randperm(len(lengths) * width, dtype=torch.int32).view(-1, width)
    slots = table.long()[:, :, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)
    new = torch.cat([slots[row].flatten()[end - n : end] for row, (n, end) in enumerate(batch.rows)])
    query = torch.randn(len(new), num_heads, size, dtype=dtype)
    key, value = torch.randn(2, len(new), kv_heads, size, dtype=dtype)

    backend = Impl(num_heads, size, size**-0.5, kv_heads, sliding_window=batch.window)
    pages = torch.randn(table.numel(), kv_heads, PAGE_SIZE, 2 * size, dtype=dtype)
    their_pages = torch.empty_like(pages).view(-1, kv_heads, 2 * PAGE_SIZE, size).chunk(2, dim=2)
    past = [x.flatten(0, 1) for x in backend.pages(pages)]
    ops.cpu_attn_reshape_and_cache(*past, *their_pages, torch.arange(len(past[0])), "vec")

    our_output, their_output = torch.empty_like(query), torch.empty_like(query)
    step, window = (
        AttentionMetadata(len(query), cu_seqlens, table, lengths, int(lengths.max())),
        batch.window or -1,
    )
    schedule = ops.cpu_attn_get_scheduler_metadata(
        len(lengths), *heads, lengths, dtype, cu_seqlens, True, window, "vec", True
    )

    def ours() -> Tensor:
        return backend.forward(None, query, key, value, pages, step, our_output)

    def theirs() -> Tensor:
        ops.cpu_attn_reshape_and_cache(key, value, *their_pages, new, "vec")
        ops.cpu_attention_with_kv_cache(
            query, *their_pages, their_output, cu_seqlens, lengths, backend.scale, True, None, window, table,
            0.0, schedule, None,
        )  # fmt: skip
        return their_output

    agree(ours(), theirs())
    return ours, theirs


def rows(models: list[str], dtypes: list[str]) -> Iterator[Row]:
    for model, dtype, batch in product(models, dtypes, BATCHES):
        ours, theirs = steps(batch, HEADS[model], getattr(torch, dtype))
        repeats = max(1, int(0.02 / seconds_of(theirs)))
        our_time, their_time = best_times(ours, theirs, rounds=5, repeats=repeats)
        yield race(f"{model}, {dtype}: {batch.name}", our_time, "vLLM", their_time, 1.0)


@torch.no_grad()
def main() -> None:
    dtypes = ["float32", "bfloat16"]
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=list(HEADS), help="whose head shapes")
    parser.add_argument("--dtype", nargs="+", choices=dtypes, default=dtypes)
    output.add_save_flag(parser)
    arguments = parser.parse_args()
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
    torch.manual_seed(0)
    output.run({"vllm": lambda: rows(arguments.heads, arguments.dtype)}, arguments.save)


if __name__ == "__main__":
    main()
