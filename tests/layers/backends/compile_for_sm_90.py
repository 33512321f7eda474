"""Compiles our Triton kernels for an H100, and prints each one's shared memory and stack.

Run it as a program, outside Triton's interpreter.
"""

import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from layers import AscendRotaryEmbedding
from layers.backends.cuda import devices, kernels, linear, moe, paged, rotary
from layers.backends.ops import AttentionCall, Keys, LinearCall, MoECall, Paging
from layers.quantization.quantize import from_blocks, rounded

POINTERS = {
    torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.int64: "*i64",
    torch.int32: "*i32", torch.int8: "*i8", torch.uint8: "*u8", torch.bool: "*i1",
}  # fmt: skip


def build(kernel, grid, *arguments, **options):
    signature, constants, aligned = {}, {}, {}
    for i, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        is_pointer = torch.is_tensor(value)
        signature[parameter.name] = (
            POINTERS[value.dtype] if is_pointer else parameter.annotation_type or "i64"
        )
        if is_pointer or (not parameter.do_not_specialize and type(value) is int and value % 16 == 0):
            aligned[i,] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    with tempfile.NamedTemporaryFile(buffering=0) as cubin:
        cubin.write(compiled.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    print(compiled.name, compiled.metadata.shared, re.search(r"STACK:(\d+)", usage)[1])


kernels.launch, devices.multiprocessors = build, lambda device: 132

module, positions, x = AscendRotaryEmbedding(128, 96), torch.arange(4), torch.ones(4, 8, 128)
rotary._launch(module._plan(positions, x.bfloat16(), x.bfloat16(), None, True, False))
rotary._launch(module._rotation(x, None, *module.cos_sin(positions), False, False))

paging = Paging(torch.zeros(1, 16, dtype=torch.int32), 16, torch.tensor([256]))
for size, value_size, mask, softcap, pages in (
    (128, 128, torch.ones(1, 16, dtype=torch.bool), 30.0, None),
    (576, 512, None, None, paging),
):
    key = torch.ones(1, 16, 1, size, dtype=torch.bfloat16)
    keys = Keys(key, key[..., :value_size], mask, pages)
    paged.attend(AttentionCall(key[:, :1], keys, None, True, 1.0, softcap, 0.0, None, None, None))

x, int4 = torch.ones(100, 1024, dtype=torch.bfloat16), rounded(torch.randn(1024, 1024), "int4")
fp8 = from_blocks("fp8", torch.ones(1024, 1024).byte(), torch.ones(8, 8), None, (128, 128), 1024)
for tokens, weight in ((1, int4), (16, fp8), (100, int4)):
    linear.project(LinearCall(x[:tokens], [weight], [None]))
moe.mix(MoECall(x, torch.ones(100, 1), torch.zeros(100, 1).long(), [0], [fp8] * 3))
