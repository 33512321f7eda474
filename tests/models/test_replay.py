"""Replayed decode steps give the numbers of ordinary ones, and notice every change to the model."""

import copy

import pytest
import torch
from torch import nn

import models
from tests.checkpoints import assert_same_logits, padded_batch


def decode(model, ids, cache):
    return torch.cat([model(token, cache=cache) for token in ids.split(1, dim=1)], dim=1)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("options", [{}, {"window": 9, "keep_first": 6}])
@pytest.mark.parametrize("padded", [False, True])
def test_through_growth_and_wrapping(saved, family, options, padded):
    model, (ids, mask, _) = (
        models.load(saved(family)[1], **options),
        padded_batch(300, 298 if padded else 300),
    )
    cache = model.new_cache()
    model(ids[:, :3], attention_mask=mask[:, :3] if padded else None, cache=cache)
    assert_same_logits(decode(model, ids[:, 3:], cache), model(ids, attention_mask=mask)[:, 3:])
    assert cache.replayer.replays > 280


@pytest.fixture
def replaying(saved):
    """A model, its cache after ten tokens, and twenty tokens."""
    model, ids = models.load(saved("llama")[1]), padded_batch(20, 20)[0]
    cache = model.new_cache()
    with torch.inference_mode():
        decode(model, ids[:, :10], cache)
    assert cache.replayer.replays > 0
    return model, cache, ids


def test_rewind_clone_copy_and_select(replaying):
    model, cache, ids = replaying
    expected = model(ids)
    cache.rewind(9)
    assert_same_logits(decode(model, ids[:, 1:10], cache), expected[:, 1:10])
    for other in (cache.clone(), copy.deepcopy(cache)):
        decode(model, ids[:, :3], cache)
        assert_same_logits(decode(model, ids[:, 10:], other), expected[:, 10:])
        cache.rewind(3)
    cache.select([1, 0])
    assert_same_logits(decode(model, ids[[1, 0], 10:], cache), expected[[1, 0], 10:])


def double(module, inputs, output):
    return 2 * output


# Each acts after the last layer's attention, so that the cached keys stay valid.
CHANGES = {
    "hook": lambda mlp, norm: mlp.up_proj.register_forward_hook(double),
    "swapped module": lambda mlp, norm: setattr(mlp, "up_proj", nn.Linear(48, 72).requires_grad_(False)),
    "new parameter": lambda mlp, norm: setattr(
        mlp.up_proj, "weight", nn.Parameter(torch.randn(72, 48), False)
    ),
    "new data": lambda mlp, norm: setattr(mlp.up_proj.weight, "data", torch.randn(72, 48)),
    "written in place": lambda mlp, norm: mlp.up_proj.weight.mul_(2),
    "cast": lambda mlp, norm: mlp.bfloat16(),
    "no bias": lambda mlp, norm: setattr(mlp.up_proj, "bias", None),
    "setting": lambda mlp, norm: setattr(norm, "eps", 9.0),
    "replaced forward": lambda mlp, norm: setattr(norm, "forward", lambda x: x),
    "parametrization": lambda mlp, norm: nn.utils.parametrize.register_parametrization(
        norm, "weight", nn.Tanh()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_once(replaying, change):
    model, cache, ids = replaying
    before, last = model(ids), model.model.layers[-1]
    CHANGES[change](last.mlp, last.post_attention_layernorm)
    after = model(ids)
    assert (after - before).abs().max() > 1e-3
    assert_same_logits(decode(model, ids[:, 10:], cache), after[:, 10:])
