"""Models sharded over gloo ranks on loopback, against one rank."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from transformers import CONFIG_MAPPING

import models
from tests.support.checkpoints import (
    DECODERS,
    STATEFUL,
    assert_same_logits,
    padded_batch,
    small_config,
    small_model,
)
from tests.support.decoding import in_chunks
from tests.support.npu_stand_in import StandIn
from tests.support.ranks import on_ranks, stored_bytes


def compare_with_one_rank(mesh, folders, uneven, wide):
    for family, folder in folders.items():
        torch.manual_seed(0)
        whole, part = models.load(folder), models.load(folder, device_mesh=mesh)
        ids, mask, _ = padded_batch(20, 11)
        caches = whole.new_cache(), part.new_cache()
        for chunk, real in zip(ids.split([18, 1, 1], dim=1), mask.split([18, 1, 1], dim=1), strict=True):
            assert_same_logits(
                part(chunk, attention_mask=real, cache=caches[1]),
                whole(chunk, attention_mask=real, cache=caches[0]),
            )
        assert stored_bytes(part) <= 0.7 * stored_bytes(whole)
        # Two KV heads are split over two ranks and replicated over four. A latent is always replicated.
        assert caches[1].nbytes / caches[0].nbytes == pytest.approx(
            1 if "deepseek" in family else 0.5, abs=0.01
        )

        answers = [
            models.generate(m, [[3], [4, 5]], max_new_tokens=7, cache=c)
            for m, c in zip((whole, part), caches, strict=True)
        ]
        assert answers[0] == answers[1] and caches[1].replayer.replays > 0

        torch.manual_seed(dist.get_rank())
        sampled = [None] * mesh.size()
        dist.all_gather_object(sampled, models.generate(part, [[3, 4]], max_new_tokens=6, temperature=2.0))
        assert sampled == sampled[:1] * mesh.size()

    with pytest.raises(ValueError, match="for inference"):
        part.requires_grad_()(ids)
    with pytest.raises(ValueError, match=f"3 attention heads cannot be divided over {mesh.size()} ranks"):
        models.load(uneven, device_mesh=mesh)

    with pytest.MonkeyPatch.context() as patch:
        npu, used = StandIn("A3"), []
        patch.setitem(sys.modules, "torch_npu", npu.module)
        for options in ({}, {"device_mesh": mesh}):
            model = models.load(wide, dtype=torch.bfloat16, backend="npu", **options)
            model.model.layers[0].self_attn.attention.register_forward_pre_hook(
                lambda *_: used.append(npu.last_call)
            )
            model(ids)
        assert used == ["npu_mrope", "npu_apply_rotary_pos_emb"]


@pytest.mark.parametrize("ranks", [2, 4])
def test_sharded_models_equal_one_rank(saved, tmp_path, ranks):
    small_model("llama", num_attention_heads=3, num_key_value_heads=3).config.save_pretrained(
        tmp_path / "uneven"
    )
    wide = {"num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128, "num_hidden_layers": 1}
    small_model("qwen3", **wide).save_pretrained(tmp_path / "wide")
    folders = {family: saved(family)[1] for family in DECODERS}
    on_ranks(compare_with_one_rank, ranks, tmp_path, folders, tmp_path / "uneven", tmp_path / "wide")


def compare_stateful(mesh, folders, uneven):
    for folder in folders:
        torch.manual_seed(0)
        whole, part, ids = models.load(folder), models.load(folder, device_mesh=mesh), padded_batch(40, 40)[0]
        cache = part.new_cache()
        assert_same_logits(in_chunks(part, ids, [34] + [1] * 6, cache=cache), whole(ids))
        assert cache.replayer.replays > 0 and stored_bytes(part) <= 0.85 * stored_bytes(whole)
    with pytest.raises(ValueError, match="1 delta-rule key heads cannot be divided over 2 ranks"):
        models.load(uneven, device_mesh=mesh)


def test_sharded_families_with_state_equal_one_rank(saved, tmp_path):
    small_config("qwen3_next", linear_num_key_heads=1).save_pretrained(tmp_path / "uneven")
    folders = [saved(family)[1] for family, (name, _) in STATEFUL.items() if name in CONFIG_MAPPING]
    on_ranks(compare_stateful, 2, tmp_path, folders, tmp_path / "uneven")


def lose_a_rank(mesh, folder):
    model = models.load(folder, device_mesh=mesh)
    steps = models.stream(model, [[3, 4]], max_new_tokens=50)
    next(steps)
    if dist.get_rank() == 1:
        os._exit(0)  # a status of 0, so that the launcher does not end the other rank
    with pytest.raises(RuntimeError, match="peer"):
        list(steps)


def test_a_rank_that_dies_gives_the_others_an_error(saved, tmp_path):
    on_ranks(lose_a_rank, 2, tmp_path, saved("llama")[1])
