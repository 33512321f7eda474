"""The product with integer weights."""

import torch

from tests.support.npu_stand_in.chip import HALVES, Chip, require


def unpacked(words):
    """Each int32 holds eight signed 4-bit codes of the last axis, the first in its lowest bits."""
    shifts = 28 - 4 * torch.arange(8, dtype=torch.int32, device=words.device)
    return (words[..., None] << shifts >> 28).flatten(-2)


def is_transposed(matrix):
    return matrix.t().is_contiguous()


class Quantized(Chip):
    def npu_weight_quant_batchmatmul(
        self, x, weight, antiquant_scale, antiquant_offset=None, *, bias=None, antiquant_group_size=0
    ):
        factors = [antiquant_scale] if antiquant_offset is None else [antiquant_scale, antiquant_offset]
        chips = ("310P", "A2", "A3", "950") if weight.dtype == torch.int8 else ("A2", "A3", "950")
        self.enter("npu_weight_quant_batchmatmul", chips, HALVES, x, *factors)
        require(x.dim() == 2 and x.numel() > 0 and x.is_contiguous(), "bad input")
        require(weight.dtype in (torch.int8, torch.int32), "bad dtype of the weight")
        require(all(map(is_transposed, (weight, *factors))), "only transposed weights are modelled")
        if weight.dtype == torch.int32:
            whole = torch.compiler.is_compiling() or weight.nbytes == weight.untyped_storage().nbytes()
            require(whole and weight.shape[1] > 1, "these words would be unpacked along the other axis")
            weight = unpacked(weight.t()).t()
        (depth, width), group = weight.shape, antiquant_group_size
        require(x.shape[1] == depth and max(depth, width) <= 65_535, "bad shape")
        require(group == 0 or (32 <= group < depth and group % 32 == 0), "bad group size")
        shape = (-(-depth // group), width) if group else (width,)
        require(all(f.shape == shape for f in factors), "bad scales")
        scale, *offset = (f.float().repeat_interleave(group, dim=0)[:depth] if group else f for f in factors)
        output = x.float() @ ((weight.float() + sum(offset)) * scale).to(x.dtype).float()
        if bias is not None:
            wanted = torch.float32 if x.dtype == torch.bfloat16 else torch.float16
            require(bias.dtype == wanted and bias.shape == (width,) and bias.is_contiguous(), "bad bias")
            output = output + bias
        return output.to(x.dtype)
