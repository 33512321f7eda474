"""A block from `from_config` takes the state dict of transformers' module, and equals it."""

import pytest
import torch
from transformers import AutoConfig

import layers
from tests.support.checkpoints import (
    DECODERS,
    STATEFUL,
    VISION,
    VOCAB,
    assert_same_gradients,
    assert_same_logits,
    small_config,
    small_model,
)

ATTENTION = {
    "deepseek_v2": layers.LatentAttention,
    "deepseek_v3": layers.LatentAttention,
    "deepseek_v32": layers.SparseLatentAttention,
    "deepseek_v4": layers.CompressedAttention,
}


def blocks_of(layer, model_type):
    """Our class for each child of transformers' layer that has one."""
    classes = {
        "self_attn": None
        if "qwen4" in model_type
        else ATTENTION.get(model_type, layers.GroupedQueryAttention),
        "linear_attn": layers.GatedDeltaNet,
        "mlp": layers.MixtureOfExperts if hasattr(layer.mlp, "experts") else layers.GatedMLP,
        "input_layernorm": layers.RMSNorm,
    }
    return [(child, classes[name]) for name, child in layer.named_children() if classes.get(name)]


class Named(torch.nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp


@pytest.mark.parametrize("family", [*DECODERS, *STATEFUL, *VISION])
def test_each_block_of_each_layer(family):
    model, ids, calls = small_model(family), torch.randint(2, VOCAB, (2, 30)), {}
    decoder = getattr(model.model, "language_model", model.model)
    found = [
        (i, *pair) for i, x in enumerate(decoder.layers) for pair in blocks_of(x, model.config.model_type)
    ]
    for _, peer, _ in found:
        peer.register_forward_pre_hook(lambda m, *call: calls.update({m: call}), with_kwargs=True)
    with torch.no_grad():
        model(ids, use_cache=False)

    for index, peer, cls in found:
        block = cls.from_config(model.config, index)
        block.load_state_dict(peer.state_dict())
        (args, kwargs), hidden = calls[peer], torch.randn(2, 30, 48, requires_grad=True)
        expected = peer(hidden, *args[1:], **kwargs) if args else peer(**{**kwargs, "hidden_states": hidden})
        expected = expected[0] if isinstance(expected, tuple) else expected
        actual = block(hidden, ids) if cls is layers.MixtureOfExperts else block(hidden)
        assert_same_logits(actual, expected)
        weights, found_gradients = torch.randn_like(hidden) / 60, []
        for output in (actual, expected):
            hidden.grad = None
            output.backward(weights)
            found_gradients.append(hidden.grad)
        torch.testing.assert_close(*found_gradients, rtol=1e-3, atol=1e-5)
        assert_same_gradients(Named(block), Named(peer))


@pytest.mark.parametrize(
    ("cls", "family", "index", "message"),
    [
        (layers.GroupedQueryAttention, "gemma2", 0, "model_type for a GroupedQueryAttention .* got 'gemma2'"),
        (layers.LatentAttention, "qwen2", 0, "model_type for a LatentAttention .* got 'qwen2'"),
        (layers.GroupedQueryAttention, "qwen3_next", 0, "layer 0 .* got 'linear_attention'"),
        (layers.GatedDeltaNet, "qwen3_next", 1, "layer 1 .* got 'full_attention'"),
        (layers.GatedMLP, "deepseek_v3", 1, "layer 1 has experts"),
        (layers.MixtureOfExperts, "deepseek_v3", 0, "layer 0 has no experts"),
        (layers.RMSNorm, "qwen2", 3, "layer_idx must be at most 2, got 3"),
    ],
)
def test_a_config_that_has_no_such_block_is_refused(cls, family, index, message):
    with pytest.raises(ValueError, match=message):
        cls.from_config(small_config(family), index)


def test_another_activation_is_refused():
    with pytest.raises(ValueError, match=r"hidden_act .* got 'gelu'"):
        layers.GatedMLP.from_config(AutoConfig.for_model("llama", hidden_act="gelu"), 0)


def test_experts_keep_their_checkpoint_names_and_the_callers_state_dict():
    model = small_model("qwen3_moe")
    state, block = (
        model.model.layers[1].mlp.state_dict(),
        layers.MixtureOfExperts.from_config(model.config, 1),
    )
    block.load_state_dict(state)
    assert "experts.gate_up_proj" in state
    assert torch.equal(block.state_dict()["experts.5.up_proj.weight"], state["experts.gate_up_proj"][5, 20:])
