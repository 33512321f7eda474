"""Replayed decode steps give the numbers of ordinary ones, and notice every change to the model."""

import copy

import pytest
import torch
from torch import nn

import models
from benchmarks.batching import calls_in_a_step
from layers import GatedMLP, RMSNorm, SlidingWindowAttention
from layers.linear import Linear
from tests.support.checkpoints import assert_same_logits, padded_batch, small_model
from tests.support.decoding import decode


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "qwen2_moe", "qwen3_moe", "deepseek_v3"])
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


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3", "deepseek_v32"])
def test_short_chunks_are_replayed_unless_they_read_their_lengths(saved, family):
    """V3.2 attends to all keys until they outnumber its budget."""
    model, ids = models.load(saved(family)[1]), padded_batch(40, 40)[0]
    cache = model.new_cache()
    chunks = [model(chunk, cache=cache) for chunk in ids.split(2, dim=1)]
    assert_same_logits(torch.cat(chunks, dim=1), model(ids))
    assert cache.replayer.replays == (0 if family == "deepseek_v32" else 17)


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


def test_alibi_is_replayed(replaying):
    model, _, ids = replaying
    plain, cache = model(ids), model.new_cache()
    for layer in model.modules():
        if isinstance(layer, SlidingWindowAttention):
            layer.alibi_slopes = torch.linspace(0.1, 1, layer.num_heads)
    assert_same_logits(decode(model, ids, cache), model(ids))
    assert cache.replayer.replays > 10 and not torch.allclose(model(ids), plain, atol=1e-3)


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
    "transposed": lambda mlp, norm: setattr(
        mlp.up_proj.weight, "data", mlp.up_proj.weight.data.view(48, 72).T
    ),
    "moved and written": lambda mlp, norm: mlp.share_memory().up_proj.weight.mul_(2),
    "swapped tensors": lambda mlp, norm: torch.utils.swap_tensors(mlp.up_proj.weight, mlp.gate_proj.weight),
    "hook without a handle": lambda mlp, norm: mlp._forward_hooks.update({-1: double}),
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


def doubled(forward):
    return lambda self, x: 2 * forward(self, x)


@pytest.mark.parametrize("kind", [GatedMLP, Linear, RMSNorm])
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_forward_patched_on_the_class_takes_effect(saved, monkeypatch, family, kind):
    model, ids = models.load(saved(family)[1]), padded_batch(20)[0]
    cache = model.new_cache()
    decode(model, ids[:, :10], cache)
    twin = cache.clone()
    with monkeypatch.context() as patch:
        patch.setattr(kind, "forward", doubled(kind.forward))
        patched = decode(model, ids[:, 10:], cache)
    assert cache.replayer.replays == 7
    for module in model.modules():
        if type(module) is kind:
            module.register_forward_hook(double)
    assert_same_logits(patched, decode(model, ids[:, 10:], twin))


def test_a_change_to_a_router_or_an_idle_expert_takes_effect(saved):
    model, ids = models.load(saved("deepseek_v3")[1]), padded_batch(20)[0]
    cache, layer = model.new_cache(), model.model.layers[-1].mlp
    layer.gate.e_score_correction_bias[5] = -9
    decode(model, ids[:, :10], cache)
    layer.gate.e_score_correction_bias = layer.gate.e_score_correction_bias.abs()
    layer.experts["5"].down_proj.weight.data = torch.randn(48, 20)
    assert_same_logits(decode(model, ids[:, 10:], cache), model(ids)[:, 10:])
    assert cache.replayer.replays == 7 + 7


def test_a_function_mode_takes_effect(replaying):
    class Halved(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            halves = func.__name__ == "add" and args[0].is_floating_point() and args[0].shape[-1] == 48
            return func(*args, **(kwargs or {})) * 0.5 if halves else func(*args, **(kwargs or {}))

    model, cache, ids = replaying
    decode(model, ids[:, 10:15], cache)
    twin, plain = cache.clone(), model(ids)[:, 15:16]
    with Halved():
        ours, unrecorded = (model(ids[:, 15:16], cache=each) for each in (cache, twin))
    assert torch.equal(ours, unrecorded) and not torch.allclose(ours, plain)


def test_gradients_turned_on_between_steps_are_noticed(replaying):
    model, cache, ids = replaying
    decode(model, ids[:, 10:15], cache)
    model.model.layers.requires_grad_()
    with pytest.raises(ValueError, match="for inference"):
        model(ids[:, :1], cache=cache)


@pytest.mark.parametrize("max_length", [None, 64])
@pytest.mark.parametrize("family", ["qwen3", "qwen2_moe", "deepseek_v3"])
def test_replay_goes_on_after_a_row_has_stopped(saved, family, max_length):
    model, prompts = models.load(saved(family)[1]), [[5, 9], [7, 3, 8, 21, 4], [60]]
    free = [models.generate(model, [prompt], max_new_tokens=30)[0] for prompt in prompts]
    stop = next(token for token in free[1] if token not in free[0])
    cache = model.new_cache(max_length=max_length)
    answers = models.generate(model, prompts, max_new_tokens=30, stop_token_ids=[stop], cache=cache)
    assert answers == [row[: row.index(stop) + 1] if stop in row else row for row in free]
    assert cache.replayer.replays >= 29 - 3 * 3


def test_masked_steps_are_replayed(saved):
    model, (ids, mask, _) = models.load(saved("qwen2")[1]), padded_batch(20, 20)
    mask[1, 9::2], cache = 0, model.new_cache()
    steps = [model(ids[:, i, None], attention_mask=mask[:, i, None], cache=cache) for i in range(20)]
    assert_same_logits(torch.cat(steps, dim=1), model(ids, attention_mask=mask))
    assert cache.replayer.replays == 17


@pytest.mark.parametrize("family", ["qwen3", "qwen2_moe", "deepseek_v2"])
def test_a_layer_adds_no_python_to_a_replayed_step(tmp_path, family):
    def calls(layers):
        small_model(family, num_hidden_layers=layers).save_pretrained(tmp_path / str(layers))
        return calls_in_a_step(models.load(tmp_path / str(layers), dtype=torch.bfloat16))

    assert calls(6) == calls(3)


class Int8Weight(torch.Tensor):
    """Like torchao's: a wrapper that knows `F.linear` in its own dtype, and little else."""

    def __new__(cls, weight):
        self = torch.Tensor._make_wrapper_subclass(cls, weight.shape, dtype=weight.dtype)
        self.step = weight.abs().amax(dim=1, keepdim=True) / 127
        self.levels = (weight / self.step).round().to(torch.int8)
        return self

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.linear:
            return func(args[0], args[1].levels * args[1].step, *args[2:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3"])
def test_weights_of_a_tensor_subclass(saved, family):
    model, rounded = (models.load(saved(family)[1]) for _ in range(2))
    for ours, theirs in zip(model.modules(), rounded.modules(), strict=True):
        if isinstance(ours, Linear):
            weight = Int8Weight(ours.weight)
            del ours.weight
            ours.weight, theirs.weight.data = weight, weight.levels * weight.step
    ids = padded_batch(9)[0]
    assert_same_logits(decode(model, ids, model.new_cache()), rounded(ids))
