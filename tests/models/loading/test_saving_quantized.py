"""A quantized model is saved with its codes, and loads again with the very same values."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import models
from layers.quantization.formats import pack
from layers.quantization.quantize import from_blocks, from_groups
from models.loading import assign
from models.loading.quantized.compressed_tensors import CompressedReader
from models.loading.quantized.stored_matrix import Parts
from models.loading.saving.compressed import Packer
from tests.support.checkpoints import assert_same_logits, randomize, small_config
from tests.support.folders import CONFIG, UP, WEIGHTS
from tests.support.quantized import codes_of, quantize

IDS = torch.arange(3, 43, 3)[None]


def assert_round_trip(model, folder):
    model.save_pretrained(folder)
    loaded = models.load(folder)
    assert codes_of(loaded) == codes_of(model) != {}
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_same_logits(loaded(IDS), model(IDS))
    return loaded


@pytest.mark.parametrize("code", ["int8", "int4"])
@pytest.mark.parametrize("family", ["qwen2", "deepseek_v3", "deepseek_v4", "qwen4_moe", "qwen3_vl"])
def test_rounded_weights_are_saved_small_and_not_rounded_again(family, code, tmp_path, monkeypatch):
    randomize(models.from_config(small_config(family))).save_pretrained(tmp_path)
    model, size = models.load(tmp_path, quantize=code), (tmp_path / WEIGHTS).stat().st_size
    monkeypatch.setattr(assign, "rounded", None)
    assert_round_trip(model, tmp_path)
    assert (tmp_path / WEIGHTS).stat().st_size < 0.55 * size


def test_experts_that_transformers_would_not_read_are_refused(tmp_path):
    models.from_config(small_config("qwen3_vl_moe")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quantized experts of a qwen3_vl_moe_text model"):
        models.load(tmp_path, quantize="int8").save_pretrained(tmp_path)


@pytest.mark.usefixtures("unrounded_inputs")
@pytest.mark.parametrize("method", ["gptq", "awq", "compressed"])
def test_published_formats_and_weights_that_were_unfrozen(method, saved, tmp_path):
    quantize(saved("qwen2")[0], tmp_path, method)
    model = models.load(tmp_path)
    model.get_parameter(UP).requires_grad_()
    assert_round_trip(model, tmp_path)
    model.requires_grad_().save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / CONFIG).read_text())


def matrix(code, block, *, columns=96, zeros=None, exponents=False, scattered=False):
    codes = torch.randint(16 if "4" in code else 256, (20, columns), dtype=torch.uint8)
    codes = codes & 0xF7 if code == "fp8" else codes  # no NaN
    grid = -(-20 // block[0]), -(-columns // block[1])
    scales = torch.randint(120, 130, grid, dtype=torch.uint8) if exponents else torch.rand(grid)
    zeros = None if zeros is None else torch.randint(*zeros, grid, dtype=torch.int8)
    if scattered:
        return from_groups(code, codes, scales, zeros, torch.randperm(columns) // block[1])
    return from_blocks(code, pack(code, codes), scales, zeros, block, columns)


# The arguments of `matrix`, and the code that it has after a save.
MATRICES = {
    "symmetric": (("int4", (1, 32)), {"zeros": (8, 9)}, "int4"),
    "small groups": (("int4", (1, 16)), {"zeros": (0, 16)}, "int4"),
    "uneven runs": (("int4", (1, 48)), {"zeros": (0, 16)}, "int4"),
    "zeros of 16": (("int4", (1, 32)), {"zeros": (15, 17), "scattered": True}, "int8"),
    "partial group": (("int8", (1, 64)), {"columns": 70, "zeros": (-128, 128)}, "int8"),
    "half a group": (("int8", (1, 64)), {}, "int8"),
    "scattered": (("int8", (1, 48)), {"scattered": True}, "int8"),
    "integer blocks": (("int8", (8, 32)), {"zeros": (-5, 5)}, "int8"),
    "fp8 blocks": (("fp8", (8, 32)), {}, "fp8"),
    "fp8 exponents": (("fp8", (128, 32)), {"exponents": True}, "fp8"),
    "fp8 channels": (("fp8", (1, 96)), {}, "fp8"),
    "fp8 tensor": (("fp8", (20, 96)), {}, "fp8"),
    "mxfp4": (("fp4", (1, 32)), {"exponents": True}, "fp4"),
    "nvfp4": (("fp4", (1, 16)), {}, "int8"),
}


@pytest.mark.parametrize("case", MATRICES)
def test_every_kind_of_matrix_keeps_its_values(case):
    arguments, options, code = MATRICES[case]
    weight = matrix(*arguments, **options)
    packer = Packer({UP: weight}, tied=False)
    parts = {name: x.contiguous() for name, x in packer.parts(UP, weight).items()}
    loaded = CompressedReader(packer.settings).take(Parts(parts, UP, weight.shape))()
    assert not parts and loaded.code == code and torch.equal(loaded.dequantize(), weight.dequantize())


@pytest.mark.parametrize("code", ["int8", "int4"])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.usefixtures("unrounded_inputs")
def test_transformers_opens_it_with_the_makers_library(family, code, tmp_path):
    pytest.importorskip("compressed_tensors", minversion="0.21")
    config = small_config(family, hidden_size=128, intermediate_size=96)
    randomize(models.from_config(config)).save_pretrained(tmp_path)
    model = models.load(tmp_path, quantize=code)
    model.save_pretrained(tmp_path)
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, model(IDS))
