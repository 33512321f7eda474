"""Writes the files beside this one: matrices that each format's makers packed, and what they unpack to.

No test needs these libraries. To write a file again, install its library with `pip install --no-deps`, and
run `python tests/models/packed/write.py LIBRARY`. A file is named for the version that wrote it.

A case is the parts of one random `[32, 64]` matrix, its `quantization_config`, and the SHA-256 of the
float32 values that the library itself gives for those parts.
"""

import hashlib
import importlib.metadata
import itertools
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

ROWS, COLUMNS = 32, 64


def digest(values):
    assert values.dtype == torch.float32 and values.shape == (ROWS, COLUMNS)
    return hashlib.sha256((values + 0.0).contiguous().numpy().tobytes()).hexdigest()  # -0.0 becomes 0.0


def on_a_grid(bits, size, scattered=False, least_zero=0):
    """A linear layer whose weights are whole steps, with its scales, zeros and groups."""
    groups = torch.arange(COLUMNS) // (COLUMNS if size == -1 else size)
    groups = groups[torch.randperm(COLUMNS)] if scattered else groups
    scales = (torch.rand(ROWS, groups.max() + 1).add(1) / 2**bits / 4).half().float()
    zeros = torch.randint(least_zero, 2**bits, scales.shape).float()
    linear = nn.Linear(COLUMNS, ROWS, bias=False).requires_grad_(False)
    linear.weight.copy_((torch.randint(2**bits, (ROWS, COLUMNS)) - zeros[:, groups]) * scales[:, groups])
    return linear, scales, zeros, groups.int()


def auto_gptq():
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    for bits, size, scattered in [
        (2, 32, False),
        (3, 32, True),
        (4, -1, True),
        (4, 16, False),
        (8, 32, False),
    ]:
        linear, *grid = on_a_grid(bits, size, scattered, least_zero=1)  # it cannot store a zero of 0
        layer = QuantLinear(bits, size, COLUMNS, ROWS, bias=False)
        layer.pack(linear, *grid)
        parts = layer.state_dict() | {"scales": layer.scales.half()}
        settings = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": scattered}
        yield f"{bits}_bits_in_{size}", settings, parts, layer(torch.eye(COLUMNS)).T


def gptqmodel():
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for bits, layout in [*itertools.product((2, 3, 4, 8), ["gptq"]), (4, "gptq_v2"), (8, "gptq_v2")]:
        config = QuantizeConfig(bits=bits, group_size=32, sym=False, desc_act=bits == 4, format=layout)
        linear, scales, zeros, groups = on_a_grid(bits, 32, config.desc_act)
        linear.weight[0], zeros[0] = linear.weight[0] + (zeros * scales)[0, groups], 0  # which borrows
        layer = TorchLinear(bits, 32, False, config.desc_act, COLUMNS, ROWS)
        layer.pack_original(linear, scales, zeros, groups)
        layer.post_init()
        layer.scales = layer.scales.float()
        values = layer.dequantize_weight().T
        if layout == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, config)
        parts = layer.state_dict() | {"scales": layer.scales.half()}
        yield f"{bits}_bits_{layout}", config.to_dict() | {"meta": None}, parts, values


def autoawq():
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    for size in (32, 64):
        linear, scales, zeros, _ = on_a_grid(4, size)
        layer = WQLinear_GEMM.from_linear(linear, 4, size, scales=scales.T, zeros=zeros.T)
        values = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size).T
        yield f"in_{size}", AwqConfig(q_group_size=size).to_transformers_dict(), layer.state_dict(), values


def transformers():
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    for name, block, kind in [
        ("blocks", (16, 32), "float"),
        ("e8m0", (8, 16), "ue8m0"),
        ("whole", None, "float"),
    ]:
        config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=kind)
        quantizer = SimpleNamespace(quantization_config=config)
        stored = Fp8Quantize(quantizer).convert({"x.weight": torch.randn(ROWS, COLUMNS) / 8})
        parts = {part.removeprefix("x."): tensor for part, tensor in stored.items()}
        yield (
            name,
            config.to_dict(),
            parts,
            Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32),
        )
    scales = torch.randint(120, 124, (ROWS, COLUMNS // 32), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    parts = {"weight": torch.randint(-128, 128, (ROWS, COLUMNS // 2)).char(), "weight_scale_inv": scales}
    values = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)
    yield "fp4", FineGrainedFP8Config(expert_dtype="fp4").to_dict(), parts, values


def compressed_tensors():
    if importlib.metadata.version("compressed-tensors").startswith("0.10."):
        yield from with_activation_order()
        return
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationScheme, dequantize, preset_name_to_scheme

    packed, fp8, asymmetric = "pack-quantized", {"type": "float"}, {"symmetric": False}
    for name, layout, weights, grid in [
        ("w4", packed, {"num_bits": 4, "group_size": 32}, (32, 2)),
        ("w4_zeros", packed, {"num_bits": 4, "group_size": 32, **asymmetric}, (32, 2)),
        ("w3_zeros", packed, {"num_bits": 3, "group_size": 32, **asymmetric}, (32, 2)),
        ("w6", packed, {"num_bits": 6, "strategy": "tensor"}, (1,)),
        ("w8", packed, {"strategy": "channel"}, (32, 1)),
        ("w8_zeros", packed, {"strategy": "channel", **asymmetric}, (32, 1)),
        ("int8", "int-quantized", {"strategy": "channel"}, (32, 1)),
        ("int8_zeros", "int-quantized", {"group_size": 32, **asymmetric}, (32, 2)),
        ("fp8_whole", "float-quantized", {**fp8, "strategy": "tensor"}, (1,)),
        ("fp8_rows", "float-quantized", {**fp8, "strategy": "channel"}, (32, 1)),
        ("fp8_blocks", "float-quantized", {**fp8, "strategy": "block", "block_structure": [24, 48]}, (2, 2)),
        ("mxfp8", "mxfp8-quantized", "MXFP8", (32, 2)),
        ("mxfp4", "mxfp4-pack-quantized", "MXFP4", (32, 2)),
        ("nvfp4", "nvfp4-pack-quantized", "NVFP4A16", (32, 4)),
    ]:
        if isinstance(weights, str):
            scheme = preset_name_to_scheme(weights, ["Linear"])
        else:
            scheme = QuantizationScheme(targets=["Linear"], weights=weights)
        compressor, levels = BaseCompressor.get_value_from_registry(layout), 2**scheme.weights.num_bits
        given = {
            "weight": torch.randn(ROWS, COLUMNS) / 8,
            "weight_scale": (1 + torch.rand(grid)) / 2 / levels,
        }
        if not scheme.weights.symmetric:
            given["weight_zero_point"] = torch.randint(-levels // 2, levels // 2, grid, dtype=torch.int8)
        if name == "nvfp4":
            given |= {
                "weight_scale": given["weight_scale"] * 300,
                "weight_global_scale": torch.tensor([300.0]),
            }
        parts = compressor.compress(given, scheme)
        if name == "nvfp4":  # its `decompress` rounds to bfloat16
            codes = unpack_fp4_from_uint8(parts["weight_packed"], ROWS, COLUMNS, torch.float32)
            scales, divisor = parts["weight_scale"].float(), parts["weight_global_scale"]
            values = dequantize(codes, scales, args=scheme.weights, global_scale=divisor)
        else:
            values = compressor.decompress(parts, scheme)["weight"].float()
        yield name, declared(layout, scheme), parts, values


def with_activation_order():
    """Which later releases have dropped."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationScheme

    for bits in (4, 8):
        weights = {"num_bits": bits, "group_size": 32, "actorder": "group"}
        scheme, compressor = (
            QuantizationScheme(targets=["Linear"], weights=weights),
            PackedQuantizationCompressor(),
        )
        linear, scales, _, groups = on_a_grid(bits, 32, scattered=True)
        parts = compressor.compress_weight(linear.weight, scales, scheme.weights, g_idx=groups)
        parts |= {"weight_scale": scales, "weight_g_idx": groups}
        values = compressor.decompress_weight(parts, scheme.weights)
        yield f"w{bits}_actorder", declared("pack-quantized", scheme), parts, values


def declared(layout, scheme):
    from compressed_tensors.quantization import QuantizationConfig

    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=layout, quantization_status="compressed"
    )
    return config.model_dump(mode="json")


if __name__ == "__main__":
    library, tensors, cases = sys.argv[1], {}, {}
    torch.manual_seed(0)
    for case, settings, parts, values in globals()[library.replace("-", "_")]():
        tensors |= {f"{case}/{part}": tensor.clone().contiguous() for part, tensor in parts.items()}
        cases[case] = json.dumps({"settings": settings, "digest": digest(values)})
    path = Path(__file__).with_name(f"{library}-{importlib.metadata.version(library)}.safetensors")
    save_file(tensors, path, cases)
