"""Writes and inspects quantized checkpoints."""

import re
import shutil

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from layers.quantization.tensor import QuantizedTensor
from tests.support.checkpoints import (
    mended,
)
from tests.support.folders import CONFIG, WEIGHTS, edit_json, edit_tensors


def codes_of(model):
    return {name: x.code for name, x in model.named_parameters() if isinstance(x, QuantizedTensor)}


GROUP = 32

SETTINGS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "checkpoint_format": "gptq_v2"},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP},
    "compressed": {
        "quant_method": "compressed-tensors", "format": "pack-quantized",
        "config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": GROUP, "symmetric": False}}},
    },
}  # fmt: skip

LINEAR = r"(?!.*visual).*(_proj\w*|\.w(q_a|q_b|kv|o_a|o_b|1|2|3))\.weight"


def words(codes, order=range(8)):
    eights = F.pad(codes, (0, -codes.shape[1] % 8)).unflatten(1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(dim=-1).int()


def packed(method, rows, columns):
    """The parts of a random matrix, and its values. GPTQ's groups are scattered."""
    groups = (torch.randperm(columns) if method == "gptq" else torch.arange(columns)) // GROUP
    codes, scales = torch.randint(16, (rows, columns)), 1 + torch.rand(rows, groups.max() + 1)
    scales, zeros = (scales / 8 / columns**0.5).half(), torch.randint(6, 10, scales.shape)
    if method == "gptq":
        parts = {
            "qweight": words(codes).T,
            "qzeros": words(zeros.T),
            "scales": scales.T,
            "g_idx": groups.int(),
        }
    elif method == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        parts = {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}
    else:
        parts = {"weight_packed": words(codes), "weight_zero_point": words(zeros.T).T, "weight_scale": scales}
    return parts, (codes - zeros[:, groups]) * scales[:, groups].float()


def quantize(peer, folder, method, names=LINEAR):
    """Saves a checkpoint with such matrices in place of `names`, and gives transformers' model of it."""
    peer.save_pretrained(folder / "plain")
    shutil.copytree(folder / "plain", folder, dirs_exist_ok=True)
    stored, values = {}, {}
    for name, tensor in load_file(folder / WEIGHTS).items():
        if tensor.dim() == 2 and re.fullmatch(names, name):
            parts, values[name] = packed(method, *tensor.shape)
            stored |= {name: None} | {name.removesuffix("weight") + part: x for part, x in parts.items()}
    edit_tensors(folder, stored)
    edit_tensors(folder / "plain", values)
    edit_json(folder / CONFIG, quantization_config=SETTINGS[method])
    return mended(type(peer).from_pretrained(folder / "plain"), peer.config).requires_grad_(False)
