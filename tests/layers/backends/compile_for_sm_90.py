"""Compiles the Triton rotation for an H100. Run as a program, outside Triton's interpreter."""

import torch
import triton
from triton.backends.compiler import GPUTarget

from layers import AscendRotaryEmbedding
from layers.backends.cuda import rotary, rotary_kernel

POINTERS = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.int64: "*i64"}


def build(call):
    signature, constants = {}, {}
    for parameter, value in zip(rotary_kernel.rotate.params, rotary.launch_arguments(call)[1], strict=True):
        if parameter.is_constexpr:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        else:
            signature[parameter.name] = (
                POINTERS[value.dtype] if torch.is_tensor(value) else parameter.annotation_type
            )
    source = triton.compiler.ASTSource(rotary_kernel.rotate, signature, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    print(len(compiled.asm["cubin"]), ".target sm_90" in compiled.asm["ptx"])


module, positions, x = AscendRotaryEmbedding(128, 96), torch.arange(4), torch.ones(4, 8, 128)
build(module._plan(positions, x.bfloat16(), x.bfloat16(), None, True, False))
build(module._plan(positions, x.half(), x.half(), None, False, True))
build(module._rotation(x, None, *module.cos_sin(positions), False, False))
