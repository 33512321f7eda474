"""`flash_attn_with_kvcache`, against a dense mask in float64."""

import pytest
import torch

from layers.functional import flash_attn_with_kvcache
from tests.support import oracles
from tests.support.attention import heads, output_slack, qkv
from tests.support.flash import Draw, on, paged
from tests.support.oracles import assert_matches


def rotary_tables(positions, rotary_dim):
    angles = torch.arange(positions, device="cpu")[:, None] * oracles.frequencies(rotary_dim)
    device = torch.get_default_device()
    return {"rotary_cos": angles.cos().float().to(device), "rotary_sin": angles.sin().float().to(device)}


def check_any(seed, backend):
    draw = Draw(seed, backend)
    batch, queries = draw.batch, draw.pick(1, 1, 3, 9 if draw.on_device else 30)
    added, before = draw.pick(0, queries, queries, 2), [draw.length() for _ in range(batch)]
    rotates = added and draw.sometimes()
    if rotates:  # or the oracle would have to round the rotated heads in the same way
        draw.dtype = torch.float32
    ends, slots = [length + added for length in before], max(before) + added + draw.pick(1, 5)
    (query, *_), (_, *new) = draw.tensors(batch, queries, 1), draw.tensors(batch, 1, added)
    options = {
        "cache_seqlens": torch.tensor(before, dtype=torch.int32),
        "return_softmax_lse": draw.sometimes(),
    }
    begins = [0] * batch
    if draw.sometimes():
        begins = [draw.randint(0, length) for length in before]
        options["cache_leftpad"] = torch.tensor(begins, dtype=torch.int32)
    rows = [heads(batch, slots, draw.kv_heads, x.shape[3], draw.dtype) for x in new]
    for x in rows:
        for row, (begin, length) in enumerate(zip(begins, before, strict=True)):
            x[row, :begin], x[row, length:] = torch.nan, torch.nan
    if draw.pick(True, False):
        caches, options["block_table"], table = paged(rows, ends, draw.pick(1, 5, 16, 256))
    elif draw.pick(True, False):
        table = torch.randperm(batch + 2)[:batch, None]
        caches = [x.new_zeros(batch + 2, *x.shape[1:]).index_copy(0, table[:, 0], x) for x in rows]
        options["cache_batch_idx"] = table[:, 0].int()
    else:
        caches, table = (
            [x.transpose(1, 2).clone().transpose(1, 2) for x in rows],
            torch.arange(batch)[:, None],
        )

    true_query, true_new = query, list(new)
    if rotates:
        rotary_dim, interleaved = draw.pick(2, draw.size // 2 * 2), draw.pick(True, False)
        options |= {
            **rotary_tables(max(before) + max(added, queries), rotary_dim),
            "rotary_interleaved": interleaved,
        }
        local = draw.options["causal"] or draw.options.get("window_size", (-1, -1)) != (-1, -1)
        true_query, true_new[0] = (
            oracles.rotate(
                x,
                torch.tensor(before)[:, None] + steps,
                oracles.frequencies(rotary_dim),
                neox=not interleaved,
            )
            for x, steps in ((query, torch.arange(queries) * local), (new[0], torch.arange(added)))
        )
    with on(backend):
        found = flash_attn_with_kvcache(query, *caches, *(new if added else ()), **options, **draw.options)

    for x, tokens, cache in zip(rows, true_new, caches, strict=True):
        for row, length in enumerate(before):
            x[row, length : length + added] = tokens[row]
        assert_matches(cache[table].flatten(1, 2)[:, :slots].nan_to_num(99), x.nan_to_num(99))
    real = ([x[row, begins[row] : ends[row]] for row in range(batch)] for x in rows)
    found = found if options["return_softmax_lse"] else [found]
    for ours, truth in zip(found, draw.expected(true_query, *real), strict=False):
        assert_matches(ours, torch.stack(truth), slack=output_slack(backend, rows[1].nan_to_num(0)))


def test_any_cache_and_options(backend, device):
    for seed in range(20 if backend == "cuda" else 50):
        check_any(seed, backend)


def test_the_length_may_be_an_integer_or_left_out():
    query, key, value = qkv(6, batch=2)
    query = query[:, :2].requires_grad_()
    for length in (None, 4):
        truth = oracles.attend(query, key[:, :length], value[:, :length], causal=False)
        found = flash_attn_with_kvcache(query, key, value, cache_seqlens=length, num_splits=4)
        assert_matches(found, truth)
        assert not found.requires_grad


def test_a_device_takes_a_decode_step(backend, device):
    if backend in ("cpu", "reference"):
        pytest.skip("it is no device")
    query, key, value = qkv(16, 128, torch.bfloat16, batch=2)
    with on(backend) as used:
        flash_attn_with_kvcache(query[:, :1], key, value, cache_seqlens=torch.tensor([3, 9]))
    assert "paged" in used[0] or "block table" in used[0]


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_decoding_in_one_graph(graphs, name, monkeypatch):
    if name == "reference":  # as on a device without operators, where no length can be read
        monkeypatch.setattr("layers.backends.cpu.native.LOAD_ERROR", "not built")
        monkeypatch.setattr("layers.backends.cpu.native._warn_once", lambda: None)
    options = {**rotary_tables(12, 8), "alibi_slopes": torch.rand(2, 4), "return_softmax_lse": True}
    options |= {"block_table": torch.tensor([[3, 0, 5], [99, 1, 4]]), "cache_leftpad": torch.tensor([0, 5])}

    def step(query, key, value, caches, lengths):
        return flash_attn_with_kvcache(query, *caches, key, value, cache_seqlens=lengths, **options)

    compiled, ours = torch.compile(step, backend=graphs, fullgraph=True), qkv(4, batch=6)[1:]
    theirs = [x.clone() for x in ours]
    for length in range(5, 9):
        tensors, lengths = qkv(1, batch=2), torch.tensor([length - 5, length])
        torch.testing.assert_close(compiled(*tensors, ours, lengths), step(*tensors, theirs, lengths))
    with pytest.raises(ValueError, match=r"cache_seqlens\[1\] .* got 12"):
        compiled(*tensors, ours, torch.tensor([2, 12]))
    torch.testing.assert_close(ours, theirs)
    assert len(graphs.seen) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": 7}, r"cache_seqlens\[0\] .* 2 new tokens at most the 8 .* got 7"),
        ({"cache_seqlens": torch.tensor([0, -1])}, r"cache_seqlens\[1\] .* got -1"),
        ({"cache_seqlens": torch.tensor([0])}, r"cache_seqlens must have shape \[2\]"),
        ({"cache_seqlens": 1.0}, "cache_seqlens must be an int32 or int64 tensor"),
        ({"cache_seqlens": 2**70}, "cache_seqlens must be"),
        ({"cache_seqlens": None}, "cache_seqlens must say where"),
        ({"cache_batch_idx": torch.tensor([0, 3])}, r"cache_batch_idx\[1\] must be a row from 0 to 2, got 3"),
        ({"cache_batch_idx": torch.tensor([-1, 0])}, r"cache_batch_idx\[0\]"),
        ({"cache_leftpad": torch.tensor([0, 4])}, r"cache_leftpad\[1\] must be from 0 to .* 3, got 4"),
        ({"cache_leftpad": torch.tensor([-1, 0])}, r"cache_leftpad\[0\]"),
        ({"block_table": torch.tensor([[0], [3]])}, r"block_table\[1, 0\] must be a page from 0 to 2"),
        ({"block_table": torch.ones(2, 0).int()}, "at most the 0"),
        ({"block_table": torch.tensor([[0], [1]]), "cache_batch_idx": torch.arange(2)}, "must be None"),
        (rotary_tables(4, 8), r"cache_seqlens\[0\] must be at most 2 for rotary_cos"),
        (rotary_tables(9, 18), r"must both be \[positions, at most 8\]"),
        ({"rotary_cos": torch.ones(9, 4)}, "rotary_sin must be a floating-point tensor"),
        ({**rotary_tables(9, 8), "k": None, "v": None}, "need k and v"),
        ({"v": None}, "v must be a floating-point tensor"),
        ({"v": torch.ones(2, 2, 2, 8)}, "the pages must hold 2 KV heads of 16 with values of 8"),
        ({"q": torch.ones(4, 2, 4, 16), "k": None, "v": None}, "a row for each of the 4"),
        ({"q": torch.ones(2, 2, 4, 8), "k": None, "v": None}, "the query's head size 8"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes must have shape"),
    ],
)
def test_a_refused_call_writes_nothing(changes, message):
    caches = dict(zip(("k_cache", "v_cache"), torch.zeros(2, 3, 8, 2, 16), strict=True))
    arguments = {**dict(zip("qkv", qkv(2, batch=2), strict=True)), "cache_seqlens": 3}
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(**caches, **arguments | changes)
    assert not any(cache.any() for cache in caches.values())
