"""These are flash-attn 2's functions over batched and over packed sequences."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layers._support import checks
from layers._support.cu_seqlens import checked_cu_seqlens
from layers.attention.arguments import check_keys, of_one_dtype
from layers.backends.ops import AttentionCall, Keys
from layers.cache.paged_kv import check_indices, check_pages
from layers.functional.flash_call import call_of, check_axes, run
from layers.functional.flash_pages import Rows, over_pages


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attend `q` to `k` and `v`, and return `[B, Sq, N, Dv]`. A query that sees no key gives zeros.

    The last query stands at the last key, so query i is at position `p = i + Sk - Sq`.

    Args:
        q: `[B, Sq, N, D]`.
        k: `[B, Sk, Nkv, D]`, where Nkv divides N.
        v: `[B, Sk, Nkv, Dv]`.
        dropout_p: The probability of dropping a weight. Pass 0 for evaluation.
        softmax_scale: Multiplies the scores before the softmax. Defaults to `D ** -0.5`.
        causal: Hides the keys after p.
        window_size: With `(left, right)`, a query sees keys `p - left` to `p + right`. -1 is no limit.
        softcap: If it is above 0, scores become `softcap * tanh(score / softcap)`.
        alibi_slopes: `[N]` or `[B, N]`. The score of key j loses `slope * |p - j|`. They get no gradient.
        deterministic: Changes nothing. On a CPU the backward is always deterministic, and on a device
            it follows `torch.use_deterministic_algorithms`.
        return_attn_probs: Returns the output, the log-sum-exp `[B, N, Sq]` and an empty tensor. The
            log-sum-exp is inf for a query that sees no key. It is refused with dropout.
    """
    check_axes(("B", "S", "N", "D"), q=q, k=k, v=v)
    q, k, v = of_one_dtype(q, k=k, v=v)
    check_keys(q, k, v, k.shape[2])
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    return _results(call_of(q, Keys(k, v), q.shape[0], *options), packed=False)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Run `flash_attn_func` on each of B packed sequences, and return `[Tq, N, Dv]`.

    Args:
        q: `[Tq, N, D]`.
        k: `[Tk, Nkv, D]`, or with `block_table` `[pages, page_size, Nkv, D]`.
        v: The same as `k`, but with any head size.
        cu_seqlens_q: `[B + 1]`, the boundaries of the sequences in `q`, from 0 to Tq.
        cu_seqlens_k: The same for `k`. With `block_table`, only its differences count.
        max_seqlen_q: Sizes a GPU's launch in flash-attn, like `max_seqlen_k`. Neither is read.
        return_attn_probs: As in `flash_attn_func`, but the log-sum-exp is `[N, Tq]`.
        block_table: `[B, most pages]`, the pages of each sequence. It is for inference only.
    """
    check_axes(("T", "N", "D"), q=q)
    check_indices("cu_seqlens_q", cu_seqlens_q, 1, None)
    check_indices("cu_seqlens_k", cu_seqlens_k, 1, cu_seqlens_q.shape[0])
    if block_table is None:
        check_axes(("T", "N", "D"), k=k, v=v)
        q, k, v = of_one_dtype(q, k=k, v=v)
        check_keys(q, k, v, k.shape[1])
        keys = Keys(k[None], v[None])
    else:
        check_pages(k, v, q.device, ("k", "v"))
        checks.no_gradient(q, k, v)
        keys = Keys(k, v)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    call = call_of(q[None], keys, cu_seqlens_q.shape[0] - 1, *options)
    of_queries = checked_cu_seqlens(cu_seqlens_q, q.shape[0], "cu_seqlens_q", "queries")
    if block_table is not None:
        rows = Rows(block_table, cu_seqlens_k.diff(), cu_seqlens_q=of_queries)
        return _results(over_pages(call, rows), packed=True)
    of_keys = checked_cu_seqlens(cu_seqlens_k, k.shape[0], "cu_seqlens_k")
    # A device's operators take only sequences that have a query for each key.
    if torch.compiler.is_compiling():
        alike = cu_seqlens_q is cu_seqlens_k
    else:
        alike = torch.equal(of_queries, of_keys)
    return _results(
        call._replace(cu_seqlens_k=of_keys, cu_seqlens_q=None if alike else of_queries), packed=True
    )


def _results(call: AttentionCall, packed: bool) -> Any:
    if call.with_lse and call.dropout:
        raise ValueError(
            f"return_attn_probs cannot give the dropped weights, so dropout_p must be 0, got {call.dropout}"
        )
    output, lse = run(call)
    output = output.squeeze(0) if packed else output
    return output if lse is None else (output, lse.squeeze(0) if packed else lse, output.new_empty(0))
