"""Random quantized weights in every format, with their values."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from layers.quantization.quantize import from_blocks, from_groups
from tests.support.attention import DTYPES
from tests.support.kernels import unaligned

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
BYTES = torch.arange(256).byte()
VALUES = {
    "int4": torch.arange(16).double(),
    "int8": BYTES.view(torch.int8).double(),
    "fp4": torch.tensor(E2M1 + [-x for x in E2M1]).double(),
    "fp8": BYTES.view(torch.float8_e4m3fn).double(),
}
SCALE_DTYPES = [*DTYPES, torch.float8_e8m0fnu]
FORMATS = st.tuples(
    st.sampled_from(list(VALUES)), st.sampled_from(SCALE_DTYPES), st.sampled_from([1, 5, 128]),
    st.sampled_from([32, 64, 96, 4096]), st.booleans(),
)  # fmt: skip


def random_weight(
    rows, columns, code, scale_dtype=torch.float32, block_rows=1, group=32, zeros=False, shuffled=False
):
    """A quantized weight, and its values in float64 by a table."""
    table, blocks = VALUES[code], (-(-rows // block_rows), -(-columns // group))
    codes = torch.randint(len(table), (rows, columns))
    codes[table[codes].isnan()] = 0
    spread = table.nan_to_num().std() * columns**0.5
    scales = ((0.5 + torch.rand(blocks)) / spread).to(scale_dtype)
    zeros = torch.randint(3, 12, blocks).to(torch.int8) if zeros and "int" in code else None
    groups = (torch.randperm(columns) if shuffled else torch.arange(columns)) // group
    own = torch.arange(rows)[:, None] // block_rows, groups
    truth = (table[codes] - (0 if zeros is None else zeros[own])) * scales.float().double()[own]
    scales = unaligned(scales.view(torch.uint8) if scale_dtype == torch.float8_e8m0fnu else scales)
    if shuffled:
        return from_groups(code, codes.byte(), scales, zeros, groups, block_rows), truth
    if len(table) == 16:
        codes = F.pad(codes, (0, columns % 2))
        codes = codes[:, ::2] + 16 * codes[:, 1::2]
    return from_blocks(code, unaligned(codes.byte()), scales, zeros, (block_rows, group), columns), truth
