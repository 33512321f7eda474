"""The Triton products with quantized weights and experts: in the interpreter, or with `--device cuda`."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from layers import backends
from layers.backends.cuda import linear
from layers.backends.ops import HeadMatrices, HeadProductCall, LinearCall, MoECall
from layers.quantization.quantize import from_blocks
from tests.support.attention import DTYPES
from tests.support.oracles import assert_matches, exact, operator_slack
from tests.support.weights import FORMATS, VALUES, random_weight

FP8 = ("fp8", torch.float32, 128, 128, False)


@pytest.fixture(autouse=True)
def _on_cuda(install_cuda, device):
    if device == "npu":
        pytest.skip("needs a CPU or a GPU")
    pytest.importorskip("triton")
    install_cuda()


def weight_of(rows, columns, form, shuffled=False):
    """A weight on the device, quantized unless `form` is a dtype, and its values."""
    with torch.device("cpu"):
        if isinstance(form, torch.dtype):
            weight = (torch.randn(rows, columns) / columns**0.5).to(form)
            truth = exact(weight)
        else:
            weight, truth = random_weight(rows, columns, *form, shuffled=shuffled)
    return weight.to(torch.get_default_device()), truth


def run(call, operator):
    assert backends.explain(call, "cuda").startswith(f"uses {operator}")
    return backends.run(call, "cuda")


def slack_of(x, truth):
    """Weights and inner values are rounded to the input's dtype."""
    return operator_slack("cuda", truth.to(x.dtype))


@pytest.mark.parametrize("code", VALUES)
def test_every_code_has_its_value(code):
    table = VALUES[code]
    codes = torch.arange(len(table)).byte()[:, None].expand(-1, 32 if len(table) == 256 else 16).contiguous()
    weight = from_blocks(code, codes, torch.ones(len(table), 1), None, (1, 32), 32)
    found = run(LinearCall(torch.eye(32)[:1], [weight], [None]), "triton product")[0]
    # Each fp8 NaN fills its own row. The high halves of the 4-bit codes are zero, and meet zeros.
    torch.testing.assert_close(exact(found[0]), table, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=25)
@given(
    FORMATS, st.sampled_from([1, 3, 17, 70]), st.sampled_from([(5, 33), (35, 300), (3, 1100)]),
    st.sampled_from(DTYPES), st.booleans(), st.booleans(),
)  # fmt: skip
def test_linear_layers(form, tokens, shape, dtype, shuffled, biased):
    weight, values = weight_of(*shape, form, shuffled)
    x, bias = torch.randn(shape[1], tokens).to(dtype).T, torch.randn(shape[0]).to(dtype) if biased else None
    truth = F.linear(exact(x), values, exact(bias) if biased else None)
    assert_matches(run(LinearCall(x, [weight], [bias]), "triton product")[0], truth, slack=slack_of(x, truth))


def test_gradients_a_gate_and_expansion_in_parts(monkeypatch):
    monkeypatch.setattr(linear, "_MOST_EXPANDED", 7 * 40)
    (gate, gates), (up, ups) = weight_of(20, 40, FP8), weight_of(20, 40, torch.bfloat16)
    x, bias = torch.randn(2, 40, requires_grad=True), torch.randn(20, requires_grad=True)
    found = run(LinearCall(x, [gate, up], [bias, None], gated=True), "triton product")[0]
    truth = F.silu(exact(x) @ gates.T + exact(bias)) * (exact(x) @ ups.T)
    assert_matches(found, truth)
    for ours, theirs in zip(*(torch.autograd.grad(y.sum(), (x, bias)) for y in (found, truth)), strict=True):
        assert_matches(ours, theirs)


def test_per_head_products():
    (weight, values), x = weight_of(3 * 10, 40, FP8), torch.randn(2, 1, 3, 40)
    found = run(HeadProductCall(x, HeadMatrices(weight, 4, 6, True)), "triton expansion")
    assert_matches(found, torch.einsum("bsnk,nmk->bsnm", exact(x), values.view(3, 10, 40)[:, 4:]))


def mixture(form, numbers, tokens, dtype, limit=None, shuffled=False):
    """A call with two of five experts for each token, and its result."""
    x, (weights, chosen) = torch.randn(tokens, 40).to(dtype), torch.randn(tokens, 5).softmax(dim=1).topk(2)
    matrices, truth, largest, cap = [], 0, 0, limit or torch.inf
    for number in numbers:
        own, (gate, up, down) = zip(
            *(weight_of(*shape, form, shuffled) for shape in ((7, 40), (7, 40), (40, 7))), strict=True
        )
        result = (F.silu((exact(x) @ gate.T).clamp(max=cap)) * (exact(x) @ up.T).clamp(-cap, cap)) @ down.T
        truth = truth + result * exact(weights * (chosen == number)).sum(dim=1, keepdim=True)
        matrices, largest = [*matrices, *own], max(largest, result.abs().max())
    return MoECall(x, weights, chosen, numbers, matrices, limit), truth, 2 * slack_of(x, largest)


@settings(max_examples=6)
@given(
    FORMATS | st.sampled_from(DTYPES), st.sampled_from([[0, 1, 2, 3, 4], [1, 3], [4]]),
    st.sampled_from([1, 11, 45]), st.sampled_from(DTYPES), st.sampled_from([None, 0.5]), st.booleans(),
)  # fmt: skip
@example(torch.bfloat16, [0, 1, 2, 3, 4], 1, torch.bfloat16, None, False)
@example(FP8, [0, 1, 2, 3, 4], 50, torch.float16, 0.5, False)
@example(("int4", torch.float16, 1, 32, True), [1, 3], 11, torch.float32, None, True)
def test_experts(form, numbers, tokens, dtype, limit, shuffled):
    call, truth, slack = mixture(form, numbers, tokens, dtype, limit, shuffled)
    assert_matches(run(call, "triton experts"), truth, slack=slack)


def test_experts_of_several_formats_go_to_the_reference():
    call = mixture(FP8, [0, 1], 1, torch.float32)[0]
    call.matrices[4] = call.matrices[4].dequantize()
    assert "not triton experts: it takes one format" in backends.explain(call, "cuda")


def test_both_are_one_operator_in_a_graph(graphs):
    (call, truth, _), (weight, values) = mixture(FP8, [1, 3], 11, torch.float32), weight_of(9, 40, FP8)

    def both(call, weight):
        return backends.run(LinearCall(backends.run(call, "cuda"), [weight], [None]), "cuda")[0]

    assert_matches(torch.compile(both, backend=graphs, fullgraph=True)(call, weight), truth @ values.T)
    assert "mix_triton" in graphs.seen[0].code and "linear_triton" in graphs.seen[0].code
