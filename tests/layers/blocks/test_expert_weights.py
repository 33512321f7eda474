"""On a device a mixture checks its experts once, and must still notice every later change."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

from layers import GatedMLP, MixtureOfExperts
from layers.blocks import expert_weights
from layers.linear import Linear
from layers.quantization.quantize import rounded


@pytest.fixture
def block(install_cuda):
    install_cuda()
    return MixtureOfExperts(32, 32, 3, 3, backend="cuda").requires_grad_(False)


def called_one_by_one(block, x):
    weights, chosen = block.gate(x)
    shares = torch.zeros_like(weights).scatter(1, chosen, weights)
    return sum(expert(x) * shares[:, int(name), None] for name, expert in block.experts.items())


def last(block):
    return block.experts["2"].up_proj


def frozen():
    return nn.Parameter(torch.randn(32, 32) / 4, requires_grad=False)


def prune(expert):
    for linear in (expert.gate_proj, expert.up_proj):
        linear.weight.data = linear.weight.data[:9]
    expert.down_proj.weight.data = expert.down_proj.weight.data[:, :9]


EDITS = {
    "hook": lambda b, _: last(b).register_forward_hook(lambda m, x, y: -y),
    "pre-hook": lambda b, _: b.experts["1"].register_forward_pre_hook(lambda m, x: -x[0]),
    "forward": lambda b, _: setattr(last(b), "forward", F.relu),
    "class": lambda b, patch: patch.setattr(GatedMLP, "forward", lambda self, x: x),
    "limit": lambda b, _: setattr(b.experts["2"], "limit", 0.01),
    "bias": lambda b, _: last(b).register_parameter("bias", nn.Parameter(torch.ones(32), False)),
    "weight": lambda b, _: setattr(last(b), "weight", frozen()),
    "data": lambda b, _: setattr(last(b).weight, "data", frozen().data),
    "transposed": lambda b, _: setattr(last(b).weight, "data", last(b).weight.data.T),
    "pruned": lambda b, _: prune(b.experts["2"]),
    "in place": lambda b, _: last(b).weight.neg_(),
    "dict of parameters": lambda b, _: last(b)._parameters.update(weight=frozen()),
    "dict of modules": lambda b, _: b.experts["2"]._modules.update(up_proj=Linear(32, 32)),
    "expert": lambda b, _: b.experts.update({"2": nn.Tanh()}),
    "removed": lambda b, _: b.experts.pop("2"),
    "parametrized": lambda b, _: parametrize.register_parametrization(last(b), "weight", nn.Tanh()),
}


@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_a_change_after_the_first_call_takes_effect(block, monkeypatch, edit):
    x = torch.randn(1, 32)
    before = block(x)
    EDITS[edit](block, monkeypatch)
    torch.testing.assert_close(block(x), called_one_by_one(block, x))
    assert not torch.allclose(block(x), before)


@pytest.mark.parametrize("edit", [lambda w: w.mul_(2), lambda w: setattr(w, "scales", w.scales * 2)])
def test_a_change_to_a_quantized_weight_takes_effect(block, edit):
    for linear in block.experts.modules():
        if isinstance(linear, Linear):
            linear.weight = nn.Parameter(rounded(linear.weight, "int8"), requires_grad=False)
    x = torch.randn(1, 32)
    before = block(x)
    edit(last(block).weight)
    torch.testing.assert_close(block(x), called_one_by_one(block, x))
    assert not torch.allclose(block(x), before)


def test_unchanged_experts_are_checked_once_and_copies_have_their_own(block, monkeypatch):
    x = torch.randn(1, 32)
    before = block(x)
    with monkeypatch.context() as patch:
        patch.delattr(expert_weights, "weights_of")
        assert torch.equal(block(x), before)
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        last(twin).weight.zero_()
        torch.testing.assert_close(twin(x), called_one_by_one(twin, x))
    last(block).weight.requires_grad_()
    assert block(x).requires_grad
