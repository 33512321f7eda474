"""Ascend's delta rule on the stand-in, against a loop in float64."""

import pytest
import torch

from layers import GatedDeltaNet, backends
from layers.backends.ops import PlainDeltaRuleCall
from tests.support.npu_calls import operator_of
from tests.support.oracles import assert_matches, delta_rule, exact

RULE = "npu_chunk_gated_delta_rule"

pytestmark = pytest.mark.usefixtures("on_stand_ins")


def check(result, truth):
    """The unit queries and keys, the strengths and the state are each rounded to bfloat16."""
    assert_matches(result, truth, slack=torch.finfo(torch.bfloat16).eps * truth.abs().max().item())


def plain_call(tokens=64, heads=2, size=128, dtype=torch.bfloat16, trains=False, **fields):
    query, key = torch.randn(2, 2, tokens, 1, size).to(dtype)
    value, (strength, fading) = torch.randn(2, tokens, heads, 128).to(dtype), torch.rand(2, 2, tokens, heads)
    call = PlainDeltaRuleCall(
        query, key, value.requires_grad_(trains), strength, -fading / 50, None, 0.3, True
    )
    return call._replace(**fields)


@pytest.mark.parametrize("chip", ["A2", "950"])
def test_a_state_fades_and_is_cleared(install_npu, chip):
    npu, call = install_npu(chip), plain_call(70)
    call.log_decay[0, 30] = -torch.inf
    output, state = backends.run(call, "npu")
    assert (npu.used, output.dtype, state.dtype) == ({RULE}, torch.bfloat16, torch.float32)
    for pair in zip((output, state), delta_rule(*map(exact, call[:5]), *call[5:]), strict=True):
        check(*pair)


@pytest.mark.parametrize(
    ("chip", "options", "operator"),
    [
        ("A3", {"heads": 64}, RULE),
        ("A3", {"heads": 65}, "reference"),
        ("A3", {"tokens": 63}, "reference"),
        ("A3", {"size": 64}, "reference"),
        ("A3", {"dtype": torch.float16}, "reference"),
        ("A3", {"dtype": torch.float32}, "reference"),
        ("A3", {"trains": True}, "reference"),
        ("A3", {"unit_length": False}, "reference"),
        ("310B", {}, "reference"),
    ],
)
def test_only_a_prefill_in_bfloat16_gets_the_operator(install_npu, chip, options, operator):
    install_npu(chip)
    assert operator_of(plain_call(**options)) == operator


def test_a_state_that_the_caller_holds_is_not_rounded(install_npu):
    npu, call = install_npu("A3"), plain_call(state=torch.randn(2, 2, 128, 128))
    truth = delta_rule(*map(exact, call[:6]), *call[6:])[1]
    assert_matches(backends.run(call, "npu")[1], truth)
    assert not npu.used


@torch.no_grad()
def test_a_block_prefills_on_the_operator_and_decodes_in_float32(install_npu):
    npu, steps = install_npu("A3"), []
    block = GatedDeltaNet(16, 2, head_size=128, num_key_heads=1, backend="npu", dtype=torch.bfloat16)

    def note(_, arguments, output):
        steps.append((*arguments[0].plain()[:5], output, RULE in npu.used))
        npu.used.clear()

    block.recurrence.register_forward_hook(note)
    hidden, cache = torch.randn(2, 135, 16).bfloat16(), block.new_cache(rollback=3)
    # The first step packs a row that is long enough with one that is not.
    block(hidden[:, :70], cache=cache, key_mask=torch.arange(70) >= torch.tensor([[0], [65]]))
    for part in hidden[:, 70:].split([64, 1], dim=1):
        block(part, cache=cache)
    *fields, used = zip(*steps, strict=True)
    assert used == (True, True, False)
    for row, packed in enumerate((slice(70), slice(70, None))):
        *inputs, output = (torch.cat((x[0, packed], y[row], z[row]))[None] for x, y, z in fields)
        check(output, delta_rule(*map(exact, inputs), None, 128**-0.5, True)[0])
