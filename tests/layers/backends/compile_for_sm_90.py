"""Compiles our Triton kernels for an H100, and prints the shared memory that each needs.

Run it as a program, outside Triton's interpreter.
"""

import torch
import triton
from triton.backends.compiler import GPUTarget

from layers import AscendRotaryEmbedding
from layers.backends.cuda import devices, paged, paged_kernel, rotary, rotary_kernel
from layers.backends.ops import AttentionCall, Keys, Paging

POINTERS = {
    torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.int64: "*i64",
    torch.int32: "*i32", torch.bool: "*i1",
}  # fmt: skip


def build(kernel, arguments, **options):
    signature, constants = {}, {}
    for parameter, value in zip(kernel.params, arguments, strict=True):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        else:
            signature[parameter.name] = (
                POINTERS[value.dtype] if torch.is_tensor(value) else parameter.annotation_type or "i64"
            )
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    assert ".target sm_90" in compiled.asm["ptx"] and compiled.asm["cubin"]
    print(compiled.metadata.shared)


module, positions, x = AscendRotaryEmbedding(128, 96), torch.arange(4), torch.ones(4, 8, 128)
for call in (
    module._plan(positions, x.bfloat16(), x.bfloat16(), None, True, False),
    module._plan(positions, x.half(), x.half(), None, False, True),
    module._rotation(x, None, *module.cos_sin(positions), False, False),
):
    build(rotary_kernel.rotate, rotary.launch_arguments(call)[1])

devices.multiprocessors = lambda device: 132
paging = Paging(torch.zeros(1, 1, dtype=torch.int32), 16, torch.tensor([16]))
for size, value_size, mask, softcap in (
    (128, 128, torch.ones(1, 16, dtype=torch.bool), 30.0),
    (576, 512, None, None),
):
    key = torch.ones(1, 16, 1, size, dtype=torch.bfloat16)
    keys = Keys(key, key[..., :value_size], mask, paging)
    call = AttentionCall(key[:, :1], keys, None, True, 1.0, softcap, 0.0, None, None, None)
    build(paged_kernel.attend, paged.launch_arguments(call)[1], num_stages=2)
build(paged_kernel.join, [x, x, x, x, 64, 512, 128])
