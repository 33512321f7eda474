"""Whole logits of every family against transformers."""

import copy
import json

import pytest
import torch
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.models.deepseek_v2 import modeling_deepseek_v2

import models
from layers import LatentAttention, MixtureOfExperts
from layers.rotary.base import RotaryBase
from tests.support.checkpoints import (
    DECODERS,
    assert_same_gradients,
    assert_same_logits,
    mended,
    padded_batch,
    randomize,
    small_model,
)
from tests.support.decoding import in_chunks
from tests.support.published import PUBLISHED

every_family = pytest.mark.parametrize("family", DECODERS)


@every_family
@pytest.mark.parametrize(
    ("rotary", "name"), [("ascend", "cpu"), ("torchair", "cpu"), ("ascend", "reference"), ("ascend", "npu")]
)
def test_logits_cached_uncached_and_padded(saved, install_npu, family, rotary, name):
    install_npu("A2")
    peer, folder = saved(family)
    model = models.load(folder, rotary=rotary, backend=name)
    ids, mask, positions = padded_batch(45, 33)
    expected = peer(ids[:1]).logits
    assert_same_logits(model(ids[:1]), expected)
    assert_same_logits(model(ids[:1], logits_to_keep=2), expected[:, -2:])
    assert_same_logits(in_chunks(model, ids[:1], [9, 1, 1, 3, 30, 1]), expected)
    real = mask.bool()
    expected = peer(ids, attention_mask=mask, position_ids=positions).logits[real]
    assert_same_logits(model(ids, attention_mask=mask)[real], expected)
    assert_same_logits(in_chunks(model, ids, [9, 1, 1, 3, 30, 1], mask)[real], expected)


@every_family
def test_gradients(saved, family):
    peer, folder = saved(family)
    peer, model, ids = (
        copy.deepcopy(peer).requires_grad_(),
        models.load(folder).requires_grad_(),
        padded_batch(12)[0],
    )
    for logits in (model(ids), peer(ids).logits):
        logits.square().mean().backward()
    assert_same_gradients(model, peer)


@pytest.mark.parametrize(("sliding", "windows"), [(False, [None] * 3), (True, [None, None, 5])])
def test_windows_follow_the_config(tmp_path, sliding, windows):
    small_model("qwen2").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["layer_types"]
    (tmp_path / "config.json").write_text(
        json.dumps({**config, "use_sliding_window": sliding, "max_window_layers": 2})
    )
    model, ids = models.load(tmp_path), padded_batch(20)[0]
    assert [layer.self_attn.attention.window for layer in model.model.layers] == windows
    assert_same_logits(model(ids), AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits)
    assert sum(isinstance(module, RotaryBase) for module in model.modules()) == 1


def test_deepseek_v3_without_interleaving(tmp_path):
    peer, ids = small_model("deepseek_v3", rope_interleave=False), padded_batch(9)[0]
    peer.save_pretrained(tmp_path)
    assert_same_logits(in_chunks(models.load(tmp_path), ids, [8, 1]), peer(ids).logits)


def test_rope_scaling_keeps_the_base_of_the_model(saved, tmp_path):
    rule, ids = {"type": "yarn", "factor": 4.0}, padded_batch(30)[0]
    peer = small_model("llama", rope_parameters={**rule, "rope_theta": 500.0})
    assert_same_logits(models.load(saved("llama")[1], rope_scaling=rule)(ids), peer(ids).logits)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_kept_tokens_stand_just_before_the_window(tmp_path, family):
    peer, ids = small_model(family, num_hidden_layers=1), padded_batch(60)[0]
    peer.save_pretrained(tmp_path)
    model = models.load(tmp_path, window=6, keep_first=2)
    # With one layer, a token's logits are those of the text with all between kept and window cut out.
    cuts = [torch.cat((ids[:, : min(2, end)], ids[:, max(2, end - 6) : end]), dim=1) for end in range(1, 61)]
    expected = torch.cat([peer(cut).logits[:, -1:] for cut in cuts], dim=1)
    assert_same_logits(model(ids), expected)
    assert_same_logits(in_chunks(model, ids, [1, 3, 25, 1, 2, 27, 1]), expected)


@pytest.mark.parametrize("family", ["qwen2", "deepseek_v2"])
def test_rewind_select_and_clone_over_padding(saved, family):
    model, (ids, mask, _) = models.load(saved(family)[1]), padded_batch(24, 17)
    expected, cache = model(ids, attention_mask=mask), model.new_cache(rollback=3)
    model(ids[:, :20], attention_mask=mask[:, :20], cache=cache)
    model(ids[:, :3], attention_mask=torch.tensor([[0, 1, 0], [1, 1, 0]]), cache=cache)
    with pytest.raises(ValueError, match="cannot rewind"):
        cache.rewind(4 if family == "qwen2" else 24)
    cache.rewind(3)
    branch = cache.clone()
    branch.select([1, 0, 1])
    assert_same_logits(model(ids[[1, 0, 1], 20:], cache=branch), expected[[1, 0, 1], 20:])
    assert_same_logits(model(ids[:, 20:], cache=cache), expected[:, 20:])
    assert (cache.length, branch.nbytes) == (24, cache.nbytes * 3 // 2)


@pytest.mark.parametrize(("held", "tokens"), [(0, 30), (20, 1), (20, 30)])
def test_a_step_that_fails_midway(saved, held, tokens):
    model, ids = models.load(saved("mistral")[1]), padded_batch(50)[0]
    cache = model.new_cache()
    if held:
        model(ids[:, :held], cache=cache)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(ids[:, :tokens].flip(1), cache=cache)
    assert_same_logits(model(ids[:, held:], cache=cache), model(ids)[:, held:])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": torch.tensor([[97]])}, "at most 96, got 97"),
        ({"input_ids": torch.tensor([[-1]])}, "got -1"),
        ({"input_ids": torch.tensor([1])}, r"got \[1\]"),
        ({"input_ids": torch.ones(1, 0, dtype=torch.long)}, "at least one token"),
        ({"input_ids": torch.ones(1, 1)}, "integers"),
        ({"input_ids": torch.ones(2, 1, dtype=torch.long)}, "batch size 1, got 2"),
        ({"input_ids": torch.ones(1, 9, dtype=torch.long)}, "max_length 12"),
        ({"attention_mask": torch.ones(1, 9)}, r"shape \[1, 1\]"),
        ({"logits_to_keep": -1}, "got -1"),
        ({"cache": {}}, "got dict"),
    ],
)
def test_a_refused_call_leaves_the_cache_as_it_was(saved, arguments, message):
    model, ids = models.load(saved("qwen2_moe")[1]), padded_batch(9)[0]
    cache = model.new_cache(max_length=12)
    model(ids[:, :8], cache=cache)
    with pytest.raises(ValueError, match=message):
        model(**{"input_ids": ids[:, 8:], "cache": cache, **arguments})
    assert_same_logits(model(ids[:, 8:], cache=cache), model(ids)[:, 8:])


@pytest.mark.parametrize("family", ["qwen3", "qwen2_moe", "deepseek_v2"])
def test_a_hook_on_any_submodule_takes_effect(saved, family):
    peer, folder = saved(family)
    model, ids, theirs = models.load(folder), padded_batch(8)[0], dict(peer.named_modules())

    def scale(module, inputs, output):
        return (output[0] * 1.5, *output[1:]) if isinstance(output, tuple) else output * 1.5

    for name, module in model.named_modules():
        if name in theirs and name.rpartition(".")[2] not in (
            "",
            "model",
            "layers",
            "rotary_emb",
            "gate",
            "experts",
        ):
            with module.register_forward_hook(scale), theirs[name].register_forward_hook(scale):
                assert_same_logits(in_chunks(model, ids, [6, 1, 1]), peer(ids).logits)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.update = torch.linspace(-0.1, 0.1, base.weight.numel()).view(base.weight.shape)

    def forward(self, x):
        return self.base(x) + x @ self.update.T


@pytest.mark.parametrize("family", ["llama", "deepseek_v2_lite"])
def test_swapped_submodules_and_global_hooks_take_effect(saved, family):
    peer, model, ids = copy.deepcopy(saved(family)[0]), models.load(saved(family)[1]), padded_batch(8)[0]
    called = set()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.add(module)):
        model(ids)
    linears = [name for name, module in peer.named_modules() if isinstance(module, nn.Linear)]
    linears = [name for name in linears if not name.endswith(".gate")]  # a router, in early transformers 5
    assert {model.get_submodule(name) for name in linears} <= called
    for name in linears:
        for owner in (peer, model):
            owner.set_submodule(name, LowRank(owner.get_submodule(name)))
    assert_same_logits(in_chunks(model, ids, [6, 1, 1]), peer(ids).logits)


def test_a_step_touches_only_the_chosen_experts(saved):
    model, token = models.load(saved("deepseek_v3")[1]), torch.tensor([[5]])
    expected, layer, chosen = model(token), model.model.layers[1].mlp, []
    with layer.gate.register_forward_hook(
        lambda module, inputs, output: chosen.extend(output[1][0].tolist())
    ):
        model(token)
    for number in set(range(8)) - set(chosen):
        layer.experts[str(number)].to("meta")
    assert torch.equal(model(token), expected)


def test_the_selection_bias_picks_experts_and_stays_out_of_their_weights():
    router = MixtureOfExperts(4, 1, 4, 2, scoring="sigmoid", scale=2.5).gate.requires_grad_(False)
    router.weight.copy_(torch.eye(4))
    router.e_score_correction_bias[3] = 10
    logits = torch.tensor([[2.0, 1.0, 0.0, -1.0]])
    weights, chosen = router(logits)
    scores = logits[:, [3, 0]].sigmoid()
    assert chosen.tolist() == [[3, 0]]
    torch.testing.assert_close(weights, 2.5 * scores / scores.sum())


@torch.no_grad()
def test_latent_attention_at_the_sizes_of_v2_lite():
    rule = {
        "type": "yarn",
        "factor": 40,
        "mscale": 0.707,
        "mscale_all_dim": 0.707,
        "original_max_position_embeddings": 4096,
    }
    config = AutoConfig.for_model(
        "deepseek_v2", hidden_size=2048, num_attention_heads=16, q_lora_rank=None, rope_scaling=rule,
        max_position_embeddings=163_840, attn_implementation="sdpa",
    )  # fmt: skip
    peer = mended(randomize(modeling_deepseek_v2.DeepseekV2Attention(config, 0)), config)
    layer = LatentAttention.from_config(config, 0)
    layer.load_state_dict(peer.state_dict())
    hidden, positions = torch.randn(1, 256, 2048), torch.arange(256)[None]
    expected = peer(
        hidden, position_embeddings=modeling_deepseek_v2.DeepseekV2RotaryEmbedding(config)(hidden, positions)
    )[0]
    cache, sizes = layer.new_cache(max_length=256), [50, 200, 5, 1]
    outputs = [layer(x, cache=cache) for x in hidden.split(sizes, dim=1)]
    assert_same_logits(torch.cat(outputs, dim=1), expected)
    assert cache.nbytes == 256 * 576 * 4


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_config_builds_on_meta(name, tmp_path):
    values = copy.deepcopy(PUBLISHED[name])
    text = values.get("text_config", values)
    text["num_hidden_layers"] = 4  # these have every kind of layer, and all would take seconds to build
    text |= {key: 16 for key in ("num_experts", "n_routed_experts") if key in text}
    text |= {key: text[key][:4] for key in ("layer_types", "compress_ratios") if key in text}
    (tmp_path / "config.json").write_text(json.dumps(values))
    model_type = values.pop("model_type").replace("kimi_k2", "deepseek_v3")
    has_decoder = model_type.startswith(("qwen", "deepseek", "llama", "mistral"))
    if not has_decoder or model_type not in CONFIG_MAPPING:
        with pytest.raises(ValueError, match=model_type):
            models.load(tmp_path, device="meta")
        return
    with torch.device("meta"):
        peer = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **values).get_text_config())
    assert sum(x.numel() for x in models.load(tmp_path, device="meta").parameters()) == peer.num_parameters()


def test_a_wrapped_attention_block_still_decodes(saved):
    class Doubled(nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = block

        def forward(self, hidden, **options):
            return 2 * self.block(hidden, **options)

    peer, model, ids = (
        copy.deepcopy(saved("mistral")[0]),
        models.load(saved("mistral")[1]),
        padded_batch(9)[0],
    )
    peer.model.layers[1].self_attn.o_proj.weight *= 2
    model.model.layers[1].self_attn = Doubled(model.model.layers[1].self_attn)
    assert_same_logits(in_chunks(model, ids, [3] + [1] * 6), peer(ids).logits)


def test_experts_under_autocast_are_routed_in_float32(saved):
    layer, tokens = models.load(saved("qwen2_moe")[1]).model.layers[0].mlp, torch.randn(1, 9, 48)
    routing, expected = layer.gate(tokens[0]), layer(tokens)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer.gate(tokens[0]), routing)
        assert (layer(tokens) - expected).norm() < 4 * torch.finfo(torch.bfloat16).eps * expected.norm()


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v4"])
def test_a_rotary_module_can_be_replaced_in_the_decoder_or_in_one_block(family, saved):
    folder, ids = saved(family)[1], torch.arange(3, 23)[None]
    rule = {"rope_type": "linear", "factor": 3.0}
    model, stretched = models.load(folder), models.load(folder, rope_scaling=rule)
    original, expected = model(ids), stretched(ids)
    assert not torch.allclose(original, expected, atol=1e-3)
    for layer, other in zip(model.model.layers, stretched.model.layers, strict=True):
        layer.self_attn.rotary = other.self_attn.rotary
    cache = model.new_cache()
    assert_same_logits(torch.cat([model(x, cache=cache) for x in ids.split([12, *[1] * 8], 1)], 1), expected)
    stretched.model.rotary_emb = model.model.rotary_emb
    assert_same_logits(stretched(ids), original)
