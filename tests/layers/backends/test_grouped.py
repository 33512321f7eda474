"""The vendors' norm and experts, and the options that they do not know."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from layers import backends
from layers.backends.ops import MoECall, NormCall
from layers.backends.vendor.refusals import unknown_field_refusal
from tests.support.oracles import assert_matches, exact, operator_slack

pytestmark = pytest.mark.usefixtures("on_stand_ins")


def mixture(numbers, experts, dtype, tokens=5, inner=8):
    stacks = [
        (torch.randn(experts, *shape) / 4).to(dtype) for shape in ((inner, 16), (inner, 16), (16, inner))
    ]
    weights, chosen = torch.randn(tokens, experts).softmax(dim=-1).topk(3)
    matrices = [stack[number] for number in numbers for stack in stacks]
    return MoECall(torch.randn(tokens, 16).to(dtype), weights, chosen, list(numbers), matrices)


def check_mixture(call, backend):
    truth, largest = torch.zeros_like(exact(call.tokens)), 0.0
    for i, number in enumerate(call.numbers):
        gate, up, down = map(exact, call.matrices[3 * i : 3 * i + 3])
        result = (F.silu(exact(call.tokens) @ gate.T) * (exact(call.tokens) @ up.T)) @ down.T
        truth += result * exact(call.weights * (call.chosen == number)).sum(dim=1, keepdim=True)
        largest = max(largest, result.abs().max().item())
    slack = operator_slack(backend, call.tokens.new_tensor(largest))
    assert_matches(backends.run(call, backend), truth, slack=slack)
    return backends.explain(call, backend).split("\n")[0].removeprefix("uses ")


HELD = [(range(8), 8), (range(4, 8), 8), ([1, 2, 6], 8), ([3], 4), (range(257), 257)]


@pytest.mark.parametrize(("numbers", "experts"), HELD)
def test_experts_on_an_npu(install_npu, numbers, experts):
    install_npu("A3")
    assert check_mixture(mixture(numbers, experts, torch.float16), "npu") == "npu_grouped_matmul"


@pytest.mark.parametrize(("numbers", "experts"), HELD)
def test_many_tokens_on_cuda(install_cuda, numbers, experts):
    install_cuda()
    assert check_mixture(mixture(numbers, experts, torch.bfloat16, 6 * experts), "cuda") == "grouped_mm"


def test_an_expert_with_a_new_weight_leaves_the_stack(install_cuda, graphs):
    install_cuda()
    call = mixture(range(4), 4, torch.bfloat16, 24)
    call.matrices[4] = torch.randn_like(call.matrices[4]) / 4
    assert check_mixture(call, "cuda") == "triton experts"
    compiled = torch.compile(backends.run, backend=graphs, fullgraph=True)
    assert torch.equal(compiled(call, "cuda"), backends.run(call, "reference"))


@pytest.mark.parametrize(
    ("chip", "dtype", "shape", "operator"),
    [
        ("A3", torch.bfloat16, (2, 3, 24), "npu_rms_norm"),
        ("310P", torch.float16, (3, 24), "npu_rms_norm"),
        ("310P", torch.bfloat16, (3, 24), "reference"),
        ("A2", torch.float32, (24,), "reference"),
        ("A2", torch.float32, (0, 24), "reference"),
    ],
)
def test_the_norm_on_an_npu(install_npu, chip, dtype, shape, operator):
    install_npu(chip)
    call = NormCall(torch.randn(shape).to(dtype), torch.randn(24).to(dtype).float(), 0.01)
    truth = F.rms_norm(exact(call.input), (24,), exact(call.weight), 0.01)
    assert_matches(backends.run(call, "npu"), truth)
    assert backends.explain(call, "npu").startswith(f"uses {operator}")


def test_a_field_that_an_operator_does_not_know_must_be_at_its_default():
    class Call(NamedTuple):
        input: int
        limit: float | None = None
        offset: object = 0

    assert unknown_field_refusal(Call(1), "input") is None
    assert unknown_field_refusal(Call(1, 7.0), "input", "limit") is None
    assert "limit" in unknown_field_refusal(Call(1, 7.0), "input")
    assert "offset" in unknown_field_refusal(Call(1, offset=torch.zeros(2)), "input")
    assert "input" in unknown_field_refusal(Call(1))
