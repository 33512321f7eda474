"""`flash_attn_func` and `flash_attn_varlen_func`, against a dense mask in float64."""

import pytest
import torch
from torch.export import Dim, export

from layers.functional import flash_attn_func, flash_attn_varlen_func
from tests.support import oracles
from tests.support.attention import assert_gradients_match, heads, output_slack, qkv
from tests.support.flash import Draw, offsets, on, paged
from tests.support.kernels import instruction_set  # noqa: F401
from tests.support.oracles import assert_matches


def check(draw, backend, packed, queries, keys):
    """Compare the output, perhaps the log-sum-exp, and perhaps the gradients through both."""
    with_lse, trains = draw.sometimes(), draw.pick(True, False)
    if trains and draw.on_device:  # their backward passes round to 16 bits
        draw.dtype = torch.float32
    options = {**draw.options, "return_attn_probs": with_lse}
    if packed:
        tensors = [x[0].requires_grad_(trains) for x in draw.tensors(1, sum(queries), sum(keys))]
        bounds = offsets(queries), offsets(keys), max(queries), max(keys)
    else:
        tensors = [x.requires_grad_(trains) for x in draw.tensors(draw.batch, queries[0], keys[0])]
    with on(backend):
        found = (
            flash_attn_varlen_func(*tensors, *bounds, **options)
            if packed
            else flash_attn_func(*tensors, **options)
        )
    found = found[:2] if with_lse else [found]
    leaves = [oracles.exact(x.detach()).requires_grad_() for x in tensors]
    if packed:
        outputs, lses = draw.expected(*map(torch.split, leaves, (queries, keys, keys)))
        wanted = torch.cat(outputs), torch.cat(lses, dim=1)
    else:
        wanted = [torch.stack(x) for x in draw.expected(*leaves)]
    assert [x.dtype for x in found] == [draw.dtype, torch.float32][: len(found)]
    for ours, truth in zip(found, wanted, strict=False):
        assert ours.is_contiguous()
        assert_matches(ours, truth, slack=output_slack(backend, tensors[2]) if sum(keys) else 0)
    if trains:
        weights = [torch.randn_like(x) for x in found]
        truths = torch.autograd.grad(wanted[: len(found)], leaves, list(map(oracles.exact, weights)))
        assert_gradients_match(backend, torch.autograd.grad(found, tensors, weights), truths)


def check_any(seed, backend):
    draw = Draw(seed, backend)
    packed = seed % 2 == 1
    queries, keys = ([draw.length() for _ in range(draw.batch if packed else 1)] for _ in "qk")
    check(draw, backend, packed, queries, queries if draw.random() < 0.3 else keys)


def test_any_shapes_and_options(backend, device):
    for seed in range(24 if backend == "reference" else 40):
        check_any(seed, backend)


@pytest.mark.usefixtures("instruction_set")
def test_every_instruction_set_on_several_threads():
    for seed in range(100, 112):
        torch.set_num_threads(2 + seed % 3)
        check_any(seed, "cpu")


@pytest.mark.parametrize("window_size", [(-1, -1), (0, 193), (193, 1), (5, -1), (-1, 200)])
def test_gradients_across_the_kernels_squares(window_size):
    draw = Draw(0, "cpu")
    draw.batch, draw.heads, draw.kv_heads, draw.size, draw.pick = 2, 2, 1, 5, lambda *choices: choices[0]
    draw.options = {"window_size": window_size, "softcap": 2.0, "alibi_slopes": torch.rand(2, 2) / 50}
    check(draw, "cpu", True, [420, 30], [195, 390])


def test_the_causal_mask_is_aligned_at_the_end():
    ones = flash_attn_func(
        torch.zeros(1, 5, 1, 2), torch.zeros(1, 2, 1, 2), torch.eye(2)[None, :, None], causal=True
    )
    assert ones[0, :, 0].tolist() == [[0, 0], [0, 0], [0, 0], [1, 0], [0.5, 0.5]]


def test_packed_queries_over_pages(backend, device):
    for seed in range(12):
        draw = Draw(seed, backend)
        queries, keys = ([draw.length() for _ in range(draw.batch)] for _ in "qk")
        query = draw.tensors(1, sum(queries), 1)[0][0]
        rows = draw.tensors(draw.batch, 1, max(keys) + 1)[1:]
        pools, table, _ = paged(rows, keys, draw.pick(1, 5, 16, 256))
        with on(backend):
            found = flash_attn_varlen_func(
                query, *pools, offsets(queries), offsets(keys), 0, 0, **draw.options, block_table=table
            )
        real = ([row[:length] for row, length in zip(x, keys, strict=True)] for x in rows)
        outputs, _ = draw.expected(query.split(queries), *real)
        assert_matches(found, torch.cat(outputs), slack=output_slack(backend, rows[1]))


def test_a_device_takes_plain_calls_and_refuses_the_rest(backend, device):
    if backend in ("cpu", "reference"):
        pytest.skip("it is no device")
    query, key, value = qkv(9, 128, torch.bfloat16)
    bounds = offsets([4, 5])
    with on(backend) as used:
        for options in ({}, {"causal": True}, {"window_size": (3, 0)}, {"window_size": (3, 3)}):
            flash_attn_func(query, key, value, **options)
            flash_attn_varlen_func(query[0], key[0], value[0], bounds, bounds.clone(), 5, 5, **options)
    assert len(used) == 8 and "reference" not in used
    with on(backend) as used:
        flash_attn_func(query, key, value, alibi_slopes=torch.ones(4))
        flash_attn_func(query, key, value, window_size=(3, 1))
        flash_attn_func(query, key, value, return_attn_probs=True)
        flash_attn_func(query, key[:, :4], value[:, :4])
        flash_attn_varlen_func(query[0], key[0], value[0], bounds, offsets([5, 4]), 5, 5)
    assert used == ["reference"] * 5


def test_dropout_drops_the_same_weights_in_backward():
    query, key = heads(1, 9, 1, 4), heads(1, 6, 1, 4)
    value = torch.eye(6)[None, :, None].requires_grad_()
    options = {"window_size": (1, 2), "alibi_slopes": torch.ones(1)}
    weights, full = (flash_attn_func(query, key, value, p, **options) for p in (0.5, 0.0))
    assert_matches(weights, 2 * full * (weights != 0))
    assert 0 < weights.count_nonzero() < full.count_nonzero()
    assert_matches(torch.autograd.grad(weights.sum(), value)[0][0, :, 0, 0], weights.sum(dim=(0, 1, 2)))


def test_second_derivatives_in_float64():
    tensors = [heads(1, tokens, 1, 2, torch.float64).requires_grad_() for tokens in (4, 3, 3)]
    options = {"window_size": (0, 1), "alibi_slopes": torch.ones(1), "return_attn_probs": True}
    assert torch.autograd.gradgradcheck(lambda *x: flash_attn_func(*x, **options)[:2], tensors)


class Both(torch.nn.Module):
    def forward(self, query, key, value, slopes, cu_seqlens_q, cu_seqlens_k):
        options = {"window_size": (3, 1), "softcap": 4.0, "alibi_slopes": slopes, "return_attn_probs": True}
        flat = (x.flatten(0, 1) for x in (query, key, value))
        return (
            *flash_attn_func(query, key, value, **options)[:2],
            *flash_attn_varlen_func(*flat, cu_seqlens_q, cu_seqlens_k, 99, 99, **options)[:2],
        )

    @staticmethod
    def arguments(queries, keys):
        tensors = [heads(2, queries, 4, 8), heads(2, keys, 2, 8), heads(2, keys, 2, 8)]
        return *tensors, torch.rand(2, 4), offsets([3, 2 * queries - 3]), offsets([2 * keys - 1, 1])


def test_one_graph_trains_on_all_lengths(graphs):
    compiled = torch.compile(Both(), backend=graphs, fullgraph=True)
    for sizes in ((7, 12), (20, 9)):
        arguments = Both.arguments(*sizes)
        leaves = [x.requires_grad_() for x in arguments[:3]]
        for x in leaves:
            torch._dynamo.mark_dynamic(x, 1)
        results = [compiled(*arguments), Both()(*arguments)]
        weights = list(map(torch.randn_like, results[0]))
        results = [(*x, *torch.autograd.grad(x, leaves, weights)) for x in results]
        torch.testing.assert_close(*results)
    assert len(graphs.seen) == 1 and "_cpu" in graphs.seen[0].code
    with pytest.raises(ValueError, match="cu_seqlens_k must rise from 0 to the 18 keys"):
        compiled(*arguments[:5], offsets([9, 10]))


def test_a_graph_over_no_keys(graphs):
    compiled = torch.compile(flash_attn_func, backend=graphs, fullgraph=True, dynamic=True)
    assert torch.equal(compiled(qkv(3)[0], *qkv(0)[1:]), torch.zeros(1, 3, 4, 16))


def test_one_export_serves_all_lengths():
    shapes = [*[{1: Dim.DYNAMIC}] * 3, None, None, None]
    program = export(Both(), Both.arguments(7, 12), dynamic_shapes=shapes)
    assert "ropewalk" not in program.graph_module.code
    for sizes in ((5, 150), (140, 9)):
        arguments = Both.arguments(*sizes)
        torch.testing.assert_close(program.module()(*arguments), Both()(*arguments))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": torch.ones(1, 6, 4, 16)}, r"q must have shape \[T, N, D\]"),
        ({"q": torch.ones(6, 3, 16)}, "multiple of num_kv_heads 2, got 3"),
        ({"k": torch.ones(6, 2, 8)}, r"key must have shape \[S, 2, 16\]"),
        ({"v": torch.ones(6, 2, 16).half()}, "v must be torch.float32"),
        ({"window_size": 4}, "pair of integers"),
        ({"window_size": (4, None)}, "pair of integers"),
        ({"softcap": -1.0}, "softcap must be"),
        ({"softmax_scale": torch.nan}, "softmax_scale must be"),
        ({"dropout_p": 1.0}, "dropout_p must be below 1"),
        ({"dropout_p": 0.1, "return_attn_probs": True}, "dropout_p must be 0, got 0.1"),
        ({"alibi_slopes": torch.ones(3, 4)}, r"\[4\] or \[2, 4\], got \[3, 4\]"),
        ({"cu_seqlens_q": offsets([2, 5])}, "cu_seqlens_q must rise from 0 to the 6 queries"),
        ({"cu_seqlens_k": offsets([7, -1])}, "cu_seqlens_k must rise from 0 to the 6 keys"),
        ({"cu_seqlens_k": offsets([6])}, r"cu_seqlens_k must have shape \[3\]"),
        ({"block_table": torch.zeros(2, 1).int()}, r"k must be \[pages"),
    ],
)
def test_bad_arguments(changes, message):
    arguments = dict(zip("qkv", (x[0] for x in qkv(6)), strict=True))
    arguments |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), offsets([2, 4]))
    with pytest.raises(ValueError, match=message):
        flash_attn_varlen_func(**arguments | changes, max_seqlen_q=4, max_seqlen_k=4)
