"""The CPU's linear kernel multiplies as integers: quantized weights always, and floats on request."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layers import backends
from layers.backends.ops import LinearCall, MoECall
from layers.linear import Linear
from tests.support.attention import DTYPES
from tests.support.input_rounding import assert_within, gated, product, rounds_to_int8, rounds_to_int16
from tests.support.kernels import (
    THREADS,
    every_instruction_set,  # noqa: F401
    instruction_set,  # noqa: F401
    restored_precision,  # noqa: F401
    unaligned,
)
from tests.support.oracles import exact
from tests.support.weights import VALUES, random_weight

MANY = 70  # rows, for which every set that can rounds to int16


@pytest.fixture
def high():
    torch.set_float32_matmul_precision("high")


def native_product(x, *weights, is_gated=False):
    call = LinearCall(x, list(weights), [None] * len(weights), is_gated)
    assert backends.explain(call, "cpu").startswith("uses native")
    return backends.run(call, "cpu")[0]


def any_weight(rows, columns, code, zeros=True):
    if code is None:
        return (plain := torch.randn(rows, columns) / columns**0.5), exact(plain)
    return random_weight(rows, columns, code, zeros=zeros)


def relative_error(actual, expected):
    return float((exact(actual) - expected).norm() / expected.norm())


def in_tf32(x):
    return ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32).double()


@settings(max_examples=12)
@given(
    rows=st.sampled_from([16, 17, 33, 67, 530]), depth=st.sampled_from([1, 7, 50, 256, 257, 1043]),
    width=st.sampled_from([1, 16, 67, 130]), stored=st.sampled_from(DTYPES), dtype=st.sampled_from(DTYPES),
    is_gated=st.booleans(), threads=THREADS,
)  # fmt: skip
def test_floats_at_high(every_instruction_set, high, rows, depth, width, stored, dtype, is_gated, threads):
    torch.set_num_threads(threads)
    weights = [unaligned(any_weight(width, depth, None)[0].to(stored)) for _ in range(1 + is_gated)]
    x = torch.randn(rows, depth).to(dtype)
    results = [product(x, weight, exact(weight), high=True) for weight in weights]
    assert_within(
        native_product(x, *weights, is_gated=is_gated), *(gated(*results) if is_gated else results[0])
    )


@pytest.mark.parametrize("outliers", [1, 100])
def test_floats_are_rounded_only_on_request_and_less_than_tf32_does(instruction_set, outliers):
    (weight, values), x = any_weight(64, 1024, None), torch.randn(MANY, 1024)
    x[:, ::300] *= outliers
    truth = exact(x) @ values.T
    assert relative_error(native_product(x, weight), truth) < 1e-6
    torch.set_float32_matmul_precision("high")
    error = relative_error(native_product(x, weight), truth)
    assert error < relative_error(in_tf32(x) @ in_tf32(weight).T, truth)
    assert (error > 1e-5) == rounds_to_int16()
    assert relative_error(native_product(x[:16], weight), truth[:16]) < 1e-6


def test_a_precision_for_another_backend_changes_nothing():
    (weight, values), x = any_weight(64, 256, None), torch.randn(MANY, 256)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert relative_error(native_product(x, weight), exact(x) @ values.T) < 1e-6


@pytest.mark.parametrize("rows", [1, MANY])
@pytest.mark.parametrize(("code", "zeros"), [*((code, True) for code in VALUES), ("int8", False)])
def test_quantized_weights_round_their_inputs_except_in_the_reference(instruction_set, code, zeros, rows):
    (weight, values), x = any_weight(64, 512, code, zeros), torch.randn(rows, 512)
    truth, reference = exact(x) @ values.T, backends.run(LinearCall(x, [weight], [None]), "reference")[0]
    assert relative_error(reference, truth) < 1e-6
    if "4" in code and rounds_to_int8():
        least, most = 3e-3, 8e-3  # step / sqrt(12), for a peak of 2.4 deviations, is 5.4e-3
    else:
        least, most = (1e-5, 2e-4) if rounds_to_int16(weight, rows == MANY) else (0, 1e-6)
    assert least <= relative_error(native_product(x, weight), truth) < most


@pytest.mark.parametrize("rows", [10, MANY])
@pytest.mark.parametrize(("code", "zeros"), [*((code, True) for code in (None, *VALUES)), ("int8", False)])
def test_inputs_of_every_size(every_instruction_set, high, code, zeros, rows):
    """The squares of some rows overflow or underflow, and then only the peak bounds their norm."""
    weight, values = any_weight(9, 512, code, zeros)
    sizes = torch.tensor([1e-30, 1e-22, 1e-6, 1e6, 1e19, 1e30])[:, None]
    x = torch.randn(rows, 512)
    x[:6] = x[:6].sign() * sizes
    x[6], x[7, 70], x[8, 299], x[9, 0] = 0, torch.inf, torch.nan, -torch.inf
    result = native_product(x, weight)
    expected, error = product(x, weight, values, high=True)
    assert_within(result[:6] / sizes, expected[:6] / sizes, error[:6] / sizes)
    assert not result[6].any() and not result[7:10].isfinite().any()
    assert_within(result[10:], expected[10:], error[10:])


def test_float_weights_of_every_size(instruction_set, high):
    sizes, x = torch.tensor([1e-30, 1e-22, 1, 1e19, 1e30]), torch.randn(MANY, 256)
    weight = torch.randn(8, 256).sign() / 16
    weight[:5] *= sizes[:, None]
    weight[5], weight[6, 3], weight[7, 200] = 0, torch.inf, torch.nan
    result, (expected, error) = native_product(x, weight), product(x, weight, exact(weight), high=True)
    assert_within(result[:, :5] / sizes, expected[:, :5] / sizes, error[:, :5] / sizes)
    assert not result[:, 5].any() and not result[:, 6:].isfinite().any()


@pytest.mark.parametrize("rows", [3, MANY])
@pytest.mark.parametrize(("code", "extremes"), [("int4", (0, 15)), ("fp4", (7, 15)), ("int8", (127, 128))])
def test_no_sum_overflows(every_instruction_set, code, extremes, rows):
    """Inputs of one sign meet the largest codes, less every zero that a checkpoint could have."""
    zeros = torch.tensor([-128, -1, 0, 8, 15, 16, 17, 127]).repeat(2)[:, None]
    codes = torch.tensor(extremes).repeat_interleave(8)[:, None]
    weight = any_weight(16, 512, code)[0].replaced(
        scales=torch.full((16, 16), 2.0**-16), zeros=zeros.repeat(1, 16).to(torch.int8)
    )
    weight.codes.copy_(codes * (17 if "4" in code else 1))
    x = torch.ones(rows, 512)
    x[1] = -1
    values = ((VALUES[code][codes] - zeros) * 2.0**-16).expand(-1, 512)
    assert_within(native_product(x, weight), *product(x, weight, values))


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(("depth", "group"), [(8, 32), (300, 32), (300, 96), (448, 64), (520, 4096)])
def test_int8_with_a_short_last_chunk(every_instruction_set, depth, group, zeros):
    """An earlier product has left its inputs in scratch memory. The outliers reach the peak of int16."""
    native_product(torch.randn(MANY, 1024), any_weight(16, 1024, "int8", zeros)[0])
    (weight, values), x = random_weight(19, depth, "int8", group=group, zeros=zeros), torch.randn(MANY, depth)
    x[:, 3] *= 100
    assert_within(native_product(x, weight), *product(x, weight, values))


@pytest.mark.parametrize("code", ["int4", "int8"])
def test_a_scale_that_is_not_finite_spoils_only_its_own_row(instruction_set, code):
    """A row of three groups ends within a vector of scales."""
    (weight, values), x = any_weight(8, 96, code, code == "int4"), torch.randn(2, 96)
    weight.scales[1::2] = torch.nan
    result, (expected, error) = native_product(x, weight), product(x, weight, values)
    assert_within(result[:, ::2], expected[:, ::2], error[:, ::2])
    assert result[:, 1::2].isnan().all()


def test_experts_at_high(instruction_set, high):
    (gate, up, down), x = (any_weight(64, 64, None)[0] for _ in range(3)), torch.randn(MANY, 64)
    result = backends.run(
        MoECall(x, torch.ones(MANY, 1), torch.zeros(MANY, 1).long(), [0], [gate, up, down]), "cpu"
    )
    assert torch.equal(result, native_product(native_product(x, gate, up, is_gated=True), down))


def test_a_compiled_graph_follows_the_precision(graphs):
    linear, x = Linear(64, 64).requires_grad_(False), torch.randn(MANY, 64)
    compiled, results = torch.compile(linear, backend=graphs, fullgraph=True), []
    for precision in ("highest", "high", "highest"):
        torch.set_float32_matmul_precision(precision)
        results.append(compiled(x))
        assert torch.equal(results[-1], linear(x))
    assert torch.equal(results[0], results[1]) != rounds_to_int16()
