"""The CUDA backend, as far as it can be run without a GPU; with `--device cuda`, on one."""

import os
import subprocess
import sys

import pytest
import torch

from layers import AscendRotaryEmbedding, SlidingWindowAttention, backends
from layers.backends.calls import Rotation
from layers.backends.cuda import attention, flex
from tests import oracles
from tests.layers.attention.cases import Case, heads, qkv
from tests.oracles import assert_matches, operator_slack, phase_slack


@pytest.fixture(autouse=True)
def _not_on_an_npu(device):
    if device == "npu":
        pytest.skip("needs a CPU or a GPU")


def test_triton_computes_the_rows_that_the_table_lacks():
    pytest.importorskip("triton")
    module = AscendRotaryEmbedding(24, 20, 16, scaling={"rope_type": "yarn", "factor": 4.0})
    for positions in (torch.tensor([3, 15, 16, -2, 900]), torch.tensor([2**20, 9_999_999])):
        x = torch.randn(len(positions), 3, 24)
        # As the module calls it when the positions are on the device, unread.
        call = Rotation(x, x, 24, False, False, module.cos, module.sin, positions, module, False)
        assert backends.explain(call, "cuda") == "uses triton rotary"
        truth = oracles.rotate(x, positions, module.inv_freq, amplitude=module.amplitude)
        assert_matches(backends.run(call, "cuda")[1], truth, slack=phase_slack(x, positions % 1000))


def test_triton_with_more_heads_than_one_program_takes():
    pytest.importorskip("triton")
    positions, x = torch.arange(2), torch.randn(2, 45, 128)
    results = AscendRotaryEmbedding(128, backend="cuda")(positions, x[:, :40], x[:, 40:])
    assert_matches(torch.cat(results, dim=1), oracles.rotate(x, positions, oracles.frequencies(128)))


def test_triton_kernel_compiles_for_sm_90():
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, "-m", "tests.layers.backends.compile_for_sm_90"],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert [line.split()[1] for line in result.stdout.splitlines()] == ["True"] * 3


def flex_case(length, queries, window=40, masked=False, bounds=None, **options):
    layer = SlidingWindowAttention(4, 16, window, num_kv_heads=2, backend="cuda", **options).requires_grad_(
        False
    )
    if layer.sinks is not None:
        layer.sinks.normal_()
    call = {"key_mask": (torch.rand(1, length) < 0.8) & (torch.arange(length) > 5)} if masked else {}
    if bounds:
        call["cu_seqlens"] = torch.tensor(bounds)
    case = Case(layer, [heads(1, queries, 4, 16), *qkv(length)[1:]], call)
    tensors, call = case.arguments()
    assert layer.explain(*tensors, **call).startswith("uses flex_attention")
    return case


def test_flex_attention_reuses_its_kernel_for_new_lengths_and_masks():
    flex_case(300, 300).check()
    with torch.compiler.set_stance("fail_on_recompile"):
        flex_case(257, 257, None, masked=True).check()
        flex_case(512, 400, 200, causal=False).check()
        flex_case(411, 390, bounds=[0, 10, 10, 140, 411], masked=True).check()


@pytest.mark.parametrize("length", [128, 255])
def test_flex_attention_with_sinks_and_a_soft_cap(length):
    flex_case(length, 100, None, masked=True, softcap=0.8, learned_sinks=True).check()


def test_flex_attention_skips_the_blocks_outside_the_window():
    positions = torch.arange(4096)
    mask = flex.block_mask(
        (positions - 199).clamp(min=0), positions, torch.ones(1, 4096, dtype=torch.bool), None
    )
    assert mask.kv_num_blocks.flatten().tolist() == [1, 2] + [3] * 30


def flash_by_formula(
    query, key, value, query_edges, key_edges, most_queries, most_keys, *, scale, window_size, enable_gqa
):
    """`varlen_attn` as documented: queries align with the last keys, and both ends of the window count."""
    assert query_edges.dtype == key_edges.dtype == torch.int32
    assert (most_queries, most_keys) == (query_edges.diff().max(), key_edges.diff().max())
    assert (query_edges[-1], key_edges[-1]) == (len(query), len(key))
    left, right = (most_keys if side == -1 else side for side in window_size)
    parts = [
        x.tensor_split(edges[1:-1].tolist())
        for x, edges in ((query, query_edges), (key, key_edges), (value, key_edges))
    ]
    outputs = []
    for q, k, v in zip(*parts, strict=True):
        ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
        tensors = [x.float().transpose(0, 1) for x in (q, k, v)]
        band = (ahead >= -left) & (ahead <= right)
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(
                *tensors, band, scale=scale, enable_gqa=enable_gqa
            )
        )
    return torch.cat(outputs, dim=1).transpose(0, 1).to(query.dtype)


@pytest.mark.parametrize("window", [None, 1, 6])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("queries", "bounds"), [(30, None), (4, None), (30, [0, 0, 9, 30]), (12, [0, 3, 20, 30])]
)
def test_varlen_attention(monkeypatch, device, window, causal, queries, bounds):
    if device == "cpu":
        monkeypatch.setattr(attention, "flash_capability", lambda device: (9, 0))
        monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", flash_by_formula)
    layer = SlidingWindowAttention(4, 64, window, num_kv_heads=2, causal=causal, backend="cuda")
    query, key, value = qkv(30, 64, torch.bfloat16, batch=1 if bounds else 2)
    case = Case(
        layer, [query[:, -queries:], key, value], {"cu_seqlens": torch.tensor(bounds)} if bounds else {}
    )
    tensors, call = case.arguments()
    assert layer.explain(*tensors, **call).startswith("uses varlen_attn")
    assert_matches(case.run(), case.expected(), slack=operator_slack("cuda", value))


def test_the_real_varlen_attn_takes_our_arguments(monkeypatch):
    monkeypatch.setattr(attention, "flash_capability", lambda device: (9, 0))
    layer = SlidingWindowAttention(4, 64, 6, num_kv_heads=2, backend="cuda")
    tensors = [x.to("meta") for x in qkv(30, 64, torch.float16, batch=2)]
    assert layer.explain(*tensors).startswith("uses varlen_attn")
    assert layer(*tensors).shape == (2, 30, 4, 64)
