"""Ascend's product with integer weights and its routing, on the stand-in."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from layers import backends
from layers.backends.ops import LinearCall, RoutingCall
from tests.support.npu_calls import weight_on_device
from tests.support.oracles import assert_matches, exact
from tests.support.weights import SCALE_DTYPES

PRODUCT, GATING = "npu_weight_quant_batchmatmul", "npu_moe_gating_top_k"

pytestmark = pytest.mark.usefixtures("on_stand_ins")


def check_product(x, weight, truth, bias=None):
    """The scales and then the weights are rounded to the input's dtype, each by up to half its epsilon."""
    (output,) = backends.run(LinearCall(x, [weight], [bias]), "npu")
    assert output.dtype == x.dtype
    slack = torch.finfo(x.dtype).eps * (exact(x).abs() @ truth.abs().T).max().item()
    assert_matches(output, F.linear(exact(x), truth, None if bias is None else exact(bias)), slack=slack)


@settings(max_examples=60)
@given(
    code=st.sampled_from(["int8", "int4"]), dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    rows=st.sampled_from([2, 19]), columns=st.sampled_from([5, 32, 100, 192]),
    scale_dtype=st.sampled_from(SCALE_DTYPES), block_rows=st.sampled_from([1, 5]),
    group=st.sampled_from([16, 32, 64, 4096]), zeros=st.booleans(), shuffled=st.booleans(),
    biased=st.booleans(),
)  # fmt: skip
def test_any_integer_weight(install_npu, code, dtype, rows, columns, biased, **form):
    npu, (weight, truth) = install_npu("A2"), weight_on_device(rows, columns, code, **form)
    x = torch.randn(3, 2, columns).to(dtype).transpose(0, 1)
    check_product(x, weight, truth, torch.randn(rows).to(dtype) if biased else None)
    assert npu.used == {PRODUCT}


@pytest.mark.parametrize(
    ("chip", "code", "shape", "dtype", "used"),
    [
        ("310P", "int8", (4, 64), torch.float16, True),
        ("310P", "int4", (4, 64), torch.float16, False),
        ("950", "int4", (4, 64), torch.bfloat16, True),
        ("A3", "int4", (65_537, 32), torch.float16, True),
        ("A3", "int8", (2, 65_536), torch.float16, False),
        ("A3", "int4", (1, 64), torch.float16, False),
        ("A3", "int8", (4, 64), torch.float32, False),
        ("A3", "fp8", (4, 64), torch.float16, False),
    ],
)
def test_the_limits_of_the_product(install_npu, chip, code, shape, dtype, used):
    npu = install_npu(chip)
    check_product(
        torch.randn(2, shape[1]).to(dtype), *weight_on_device(*shape, code), torch.randn(shape[0]).half()
    )
    assert npu.used == ({PRODUCT} if used else set())


def test_a_graph_holds_the_product(install_npu, graphs):
    npu, (weight, _) = install_npu("A3"), weight_on_device(6, 64, "int4", block_rows=5, zeros=True)
    call = LinearCall(torch.randn(2, 64).half(), [weight], [None])
    (output,) = torch.compile(backends.run, backend=graphs, fullgraph=True)(call, "npu")
    assert npu.last_call == PRODUCT
    assert torch.equal(output, backends.run(call, "npu")[0])


def test_a_gate_runs_on_the_operator_unless_it_trains(install_npu):
    npu, x = install_npu("A3"), torch.randn(3, 64).half()
    (gate, gate_truth), (up, up_truth) = weight_on_device(8, 64, "int8"), weight_on_device(8, 64, "int4")
    call, truth = LinearCall(x, [gate, up], [None, None], True), F.silu(exact(x) @ gate_truth.T)
    for trains in (False, True):
        npu.used.clear()
        (output,) = backends.run(call._replace(input=x.requires_grad_(trains)), "npu")
        torch.testing.assert_close(exact(output), truth * (exact(x) @ up_truth.T), rtol=4e-3, atol=4e-3)
        assert (output.requires_grad, npu.used) == (trains, set() if trains else {PRODUCT})


@pytest.mark.parametrize(
    ("experts", "groups", "top_groups", "sigmoid", "normalize", "used"),
    [
        (128, 1, 1, False, True, True),
        (60, 1, 1, False, False, True),
        (160, 8, 3, False, False, True),
        (256, 8, 4, True, True, True),
        (2048, 1024, 1024, True, True, True),
        (256, 8, 4, True, False, False),
        (2049, 1, 1, False, True, False),
        (16, 8, 4, True, True, False),
        (195, 65, 4, True, True, False),
    ],
)
def test_routing(install_npu, experts, groups, top_groups, sigmoid, normalize, used):
    npu, bias = install_npu("950"), torch.randn(experts).bfloat16() / 8 if sigmoid else None
    call = RoutingCall(torch.randn(9, experts), bias, 6, groups, top_groups, normalize, 2.5)
    (weights, chosen), (wanted, best) = backends.run(call, "npu"), backends.run(call, "reference")
    torch.testing.assert_close((weights, chosen), (wanted, best))
    assert npu.used == ({GATING} if used else set())
    assert backends.run(call._replace(logits=call.logits.requires_grad_()), "npu")[0].requires_grad
