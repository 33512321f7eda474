"""Our Triton kernels share this matrix product. Importing it needs Triton."""

import triton
import triton.language as tl

# The interpreter holds bfloat16 as integers, and would multiply those.
_WIDEN = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Multiply in the dtype of `left` with float32 sums. Float32 inputs are not rounded to TF32."""
    right = right.to(left.dtype)
    if _WIDEN:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, input_precision="ieee")
