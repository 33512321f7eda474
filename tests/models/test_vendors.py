"""Whole models through the vendors' operators, on their stand-ins."""

import functools

import pytest
import torch
from torch.overrides import TorchFunctionMode

import models
from layers.backends import reference
from models.generation import compilation
from models.loading.placement import stack_experts
from tests.support.checkpoints import small_config, small_model
from tests.support.decoding import assert_greedy

EXPERTS = {"num_hidden_layers": 1, "moe_intermediate_size": 24, "num_experts_per_tok": 2}
SIZES = {
    "qwen3_moe": {
        **EXPERTS, "num_experts": 3, "head_dim": 16, "use_sliding_window": False, "decoder_sparse_step": 1,
    },
    "deepseek_v3": {
        **EXPERTS, "n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0,
        "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    },
}  # fmt: skip
PROMPTS = [list(range(2, 13)), [7, 5], [9, 4, 3, 8, 20]]
KEPT = {"window": 6, "keep_first": 3}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        small_model(family, **SIZES[family]).bfloat16().save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def vendors(install_npu, install_cuda):
    return {"npu": install_npu("A3"), "cuda": install_cuda()}


def check_tokens(folder, options, answers):
    wide = models.load(folder, dtype=torch.float32, backend="reference", **options)
    assert_greedy(wide, PROMPTS[: len(answers)], answers, 0.01)


@pytest.mark.parametrize("name", ["npu", "cuda"])
@pytest.mark.parametrize(("family", "options"), [("qwen3_moe", {}), ("qwen3_moe", KEPT), ("deepseek_v3", {})])
def test_generation_never_comes_to_the_reference(folder_of, vendors, monkeypatch, name, family, options):
    model = models.load(folder_of(family), dtype=torch.float16, backend=name, **options)
    # A prompt that joins running rows attends to latents, which CUDA takes for single queries only.
    batch_size = 3 if (name, family) == ("cuda", "deepseek_v3") else 2
    with monkeypatch.context() as patch:
        patch.delattr(reference.attention, "_blocks")
        patch.delattr(reference.moe, "one_by_one")
        answers = models.generate(model, PROMPTS, max_new_tokens=4, batch_size=batch_size)
    check_tokens(folder_of(family), options, answers)


class Uploads(TorchFunctionMode):
    """Counts the tensors that are made on the host for `meta`, which stands for a device."""

    count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        from_list = function in (torch.tensor, torch.Tensor.new_tensor)
        if (from_list or (function is torch.Tensor.to and arguments[0].is_cpu)) and result.is_meta:
            self.count += 1
        return result


def assert_no_layer_waits(model, calls):
    """Run each `(tokens, cache)` on `meta`, where reading a tensor raises, and allow no layer an upload."""
    uploads, counts = Uploads(), []
    model.model.layers[0].register_forward_pre_hook(lambda *_: counts.append(uploads.count))
    model.model.layers[-1].register_forward_hook(lambda *_: counts.append(uploads.count))
    with uploads, torch.no_grad():
        for tokens, cache in calls:
            logits = model(torch.ones(2, tokens, dtype=torch.long, device="meta"), cache=cache)
            assert logits.shape[1] == tokens
    assert uploads.count > 0
    assert counts[0::2] == counts[1::2]


@pytest.mark.parametrize("name", ["npu", "cuda"])
@pytest.mark.parametrize(("family", "options"), [("qwen3_moe", KEPT), ("deepseek_v3", {})])
def test_layers_neither_read_from_a_device_nor_copy_to_it(folder_of, vendors, name, family, options):
    model = models.load(folder_of(family), dtype=torch.bfloat16, device="meta", backend=name, **options)
    stack_experts(model, model.device, name)
    model.model.rotary_emb.backend = "npu" if name == "npu" else "reference"  # Triton cannot run on meta
    cache = model.new_cache()
    assert_no_layer_waits(model, [(9, None), (9, cache), (1, cache)])


@pytest.mark.parametrize("family", ["qwen3_next", "qwen4_moe", "deepseek_v32", "deepseek_v4"])
def test_no_layer_with_a_state_waits_in_a_decode_step(install_npu, family):
    install_npu("A3")
    model = models.from_config(small_config(family), dtype=torch.float16, device="meta", backend="npu")
    assert_no_layer_waits(model, [(1, model.new_cache(rollback=1))])


@pytest.mark.parametrize(("family", "options"), [("qwen3_moe", KEPT), ("deepseek_v3", {})])
def test_a_decode_step_on_an_npu_is_one_graph(folder_of, vendors, monkeypatch, graphs, family, options):
    assert compilation.compiler_options("npu") == {"backend": "npugraph_ex", "dynamic": False}
    monkeypatch.setattr(compilation, "compiler_options", lambda _: {"backend": graphs, "dynamic": False})
    model = models.load(folder_of(family), dtype=torch.float16, backend="npu", **options)
    cache = model.new_cache(max_length=32)
    first = models.generate(model, PROMPTS[:2], max_new_tokens=2, cache=cache)
    rest = models.generate(model, [row[-1:] for row in first], max_new_tokens=5, cache=cache, compile=True)
    assert len(graphs.seen) == 1
    check_tokens(folder_of(family), options, [a + b for a, b in zip(first, rest, strict=True)])


@pytest.mark.parametrize("chip", ["310P", "910"])
def test_a_chip_without_bfloat16_gets_float16(folder_of, install_npu, chip):
    install_npu(chip)
    folder = folder_of("qwen3_moe")
    stored, held = models.load(folder).state_dict(), models.load(folder, backend="npu").state_dict()
    assert {x.dtype for x in stored.values()} == {torch.bfloat16}
    torch.testing.assert_close(held, {name: x.half() for name, x in stored.items()}, rtol=0, atol=0)
    for name in ("dtype", "cache_dtype"):
        with pytest.raises(ValueError, match=f"^{name} must be float16 or float32 on an Ascend {chip}"):
            models.load(folder, backend="npu", **{name: torch.bfloat16})
