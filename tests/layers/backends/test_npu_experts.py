"""Experts of every format on Ascend's stand-in, against a loop in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from layers import MixtureOfExperts, backends
from layers.backends.npu import wide_mlp
from layers.backends.ops import MoECall
from layers.backends.vendor.stacks import stack_in_place
from layers.quantization.quantize import rounded
from tests.support.npu_calls import operator_of, weight_on_device
from tests.support.oracles import exact
from tests.support.weights import FORMATS

GROUPED, WIDE = "npu_grouped_matmul", "the experts as one wide MLP"
PRODUCT = "npu_weight_quant_batchmatmul"

pytestmark = pytest.mark.usefixtures("on_stand_ins")


def mixture(weight, dtype, tokens=2, numbers=range(1, 6), inner=32, limit=None, stacked=True):
    """Return a call over some of six experts, and its result. `weight` gives a matrix and its values."""
    pairs = [weight(*shape) for _ in numbers for shape in ((inner, 64), (inner, 64), (64, inner))]
    matrices, x = [matrix for matrix, _ in pairs], torch.randn(tokens, 64).to(dtype)
    for projection in range(3 * stacked):
        stack_in_place(matrices[projection::3])
    weights, chosen = torch.rand(tokens, 2), torch.randint(6, (tokens, 2))  # an expert may come twice
    truth = torch.zeros_like(exact(x))
    for i, number in enumerate(numbers):
        gate, up, down = (values for _, values in pairs[3 * i : 3 * i + 3])
        gate, up = exact(x) @ gate.T, exact(x) @ up.T
        inner = (
            F.silu(gate) * up if limit is None else F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        )
        truth += inner @ down.T * exact(weights * (chosen == number)).sum(dim=1, keepdim=True)
    return MoECall(x, weights, chosen, list(numbers), matrices, limit), truth


def plain(dtype):
    def weight(rows, columns):
        matrix = (torch.randn(rows, columns) / columns**0.5).to(dtype)
        return matrix, exact(matrix)

    return weight


def quantized(*form, **options):
    return lambda rows, columns: weight_on_device(rows, columns, *form, **options)


def check(output, truth):
    """The weights, the two inner results, their product and the output are each rounded to the dtype."""
    rounding = max(torch.finfo(output.dtype).eps, 1e-6)
    torch.testing.assert_close(exact(output), truth, rtol=0, atol=3 * rounding * truth.abs().max().item())


@settings(max_examples=40)
@given(
    form=FORMATS, shuffled=st.booleans(), dtype=st.sampled_from([torch.float16, torch.float32]),
    tokens=st.sampled_from([1, 2, 7]), inner=st.sampled_from([24, 32, 96]),
    limit=st.sampled_from([None, 0.5]), widest=st.sampled_from([96, 2**15]),
)  # fmt: skip
def test_experts_of_any_format(install_npu, monkeypatch, form, shuffled, dtype, widest, **sizes):
    install_npu("A2")
    monkeypatch.setattr(wide_mlp, "_WIDEST", widest)
    call, truth = mixture(quantized(*form, shuffled=shuffled), dtype, **sizes)
    check(backends.run(call, "npu"), truth)
    assert operator_of(call) in (WIDE, GROUPED) or not wide_mlp.stacks.are_alike(call.matrices[::3])


@pytest.mark.parametrize(
    ("chip", "weight", "dtype", "options", "operator", "used"),
    [
        ("A3", plain(torch.float16), torch.float16, {"limit": 0.5, "stacked": False}, GROUPED, {GROUPED}),
        ("950", plain(torch.float32), torch.float32, {}, GROUPED, {GROUPED}),
        ("A3", plain(torch.float32), torch.float32, {"stacked": False}, "reference", set()),
        ("A3", plain(torch.float16), torch.float32, {}, WIDE, set()),
        ("310P", plain(torch.float16), torch.float16, {}, WIDE, set()),
        ("A2", quantized("int8", group=64), torch.float16, {"tokens": 257}, GROUPED, {GROUPED}),
        ("950", quantized("int8", group=64, zeros=True), torch.bfloat16, {}, GROUPED, {GROUPED}),
        ("A3", quantized("int8", group=64, block_rows=5), torch.float16, {}, WIDE, {PRODUCT}),
        ("A3", quantized("int4", zeros=True), torch.bfloat16, {}, WIDE, {PRODUCT}),
        ("A3", quantized("int8"), torch.float16, {"tokens": 256}, WIDE, {PRODUCT}),
        ("A3", quantized("int8"), torch.float16, {"tokens": 257}, f"{PRODUCT} for each expert", {PRODUCT}),
        ("A3", quantized("fp8"), torch.float16, {"tokens": 257}, "reference", set()),
    ],
)
def test_the_operator_for_each_kind(install_npu, monkeypatch, chip, weight, dtype, options, operator, used):
    npu, (call, truth) = install_npu(chip), mixture(weight, dtype, **options)
    if used:  # for all three projections
        monkeypatch.delattr(backends.reference.linear, "_linear")
    check(backends.run(call, "npu"), truth)
    assert (operator_of(call), npu.used) == (operator, used)


def test_an_overflow_in_an_expert_that_a_token_did_not_choose_leaves_it_alone(install_npu):
    install_npu("310P")
    call, truth = mixture(plain(torch.float16), torch.float16, tokens=4, numbers=range(7))
    call.matrices[18].fill_(60_000)
    check(backends.run(call, "npu"), truth)


@pytest.mark.parametrize("stacked", [True, False])
def test_a_graph_never_reads_the_choices(install_npu, monkeypatch, graphs, stacked):
    npu = install_npu("A3")
    monkeypatch.delattr(backends.reference.moe, "one_by_one")
    call, truth = mixture(quantized("int4"), torch.float16, numbers=range(2), stacked=stacked)
    check(torch.compile(backends.run, backend=graphs, fullgraph=True)(call, "npu"), truth)
    assert PRODUCT in npu.used


@pytest.mark.parametrize("code", [None, "int4"])
@torch.no_grad()
def test_a_block_keeps_its_experts_stacked_and_does_not_wait(install_npu, null_device, code):
    install_npu("A3")
    block, x = MixtureOfExperts(64, 32, 6, 2, backend="npu"), torch.randn(2, 64)
    if code:
        for linear in block.experts.modules():
            if isinstance(linear, nn.Linear):
                linear.weight = nn.Parameter(rounded(linear.weight.cpu(), code).to(x.device), False)
        block, x = block.half(), x.half()
    waits = null_device and null_device.waits
    with backends.explaining() as lines:
        output = block(x)
    assert waits == (null_device and null_device.waits)
    assert f"uses {WIDE if code else GROUPED}" in lines[-1]
    block.backend = "reference"
    check(output, exact(block(x)))
