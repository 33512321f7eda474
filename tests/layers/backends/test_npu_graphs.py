"""Ascend's two graph compilers, as `torch_npu` ships them, on the rotary modules and attention."""

import functools

import pytest
import torch

from layers import SlidingWindowAttention, TorchairRotaryEmbedding
from tests.support import oracles
from tests.support.attention import Case, qkv


@torch.library.custom_op("ropewalk_tests::read", mutates_args=())
def read(x: torch.Tensor) -> torch.Tensor:
    return x + x[0].item()


read.register_fake(lambda x: torch.empty_like(x))


@pytest.fixture(params=["npugraph_ex", "torchair"])
def compile_for_npu(request, real_torch_npu, device, monkeypatch):
    from tests.support.null_cann.torchair import converting_backend

    backend = converting_backend(monkeypatch) if request.param == "torchair" else request.param
    return functools.partial(torch.compile, backend=backend, fullgraph=True, dynamic=False)


@pytest.mark.parametrize(("size", "neox"), [(128, True), (96, False)])
def test_the_rotary_module(compile_for_npu, size, neox):
    module = compile_for_npu(TorchairRotaryEmbedding(size, None, 64, is_neox_style=neox))
    for start in (0, 62):
        positions, x = torch.arange(start, start + 5), torch.randn(5, 3, size).half()
        before = x.clone()
        truth = oracles.rotate(x, positions, oracles.frequencies(size), neox=neox)
        results = torch.cat(module(positions, x[:, :2], x[:, 2:]), dim=1)
        oracles.assert_matches(results, truth, slack=oracles.operator_slack("npu", x))
        assert torch.equal(x, before)


@pytest.mark.parametrize("queries", [9, 1])
def test_window_attention(compile_for_npu, null_device, queries):
    layer = SlidingWindowAttention(4, 16, 4, num_kv_heads=2)
    compiled = compile_for_npu(layer)
    for _ in range(2):
        query, key, value = qkv(9, dtype=torch.float16, batch=2)
        tensors = [query[:, -queries:], key, value]
        null_device.stand_in.last_call = None
        slack = oracles.operator_slack("npu", value)
        oracles.assert_matches(compiled(*tensors), Case(layer, tensors, {}).expected(), slack=slack)
        assert null_device.stand_in.last_call == "npu_fused_infer_attention_score"


@pytest.mark.parametrize(
    ("compile_for_npu", "function", "message"),
    [
        ("torchair", lambda x: x.index_put((x.long(),), x), "index_put"),
        ("npugraph_ex", lambda x: x + read(x), "107027"),
    ],
    indirect=["compile_for_npu"],
)
def test_what_a_compiler_cannot_take_fails_here_too(compile_for_npu, function, message):
    with pytest.raises(Exception, match=message):
        compile_for_npu(function)(torch.zeros(3))
