"""The eager rotary module grows its table on demand."""

from typing import Any

import torch
from torch import Tensor

from layers._support import checks
from layers._support.torch_state import member_dicts, readable
from layers.backends.cpu.rotary import rotate_token
from layers.backends.ops import RotaryCall
from layers.rotary.arguments import (
    check_head_size,
    check_operands,
    has_flat_axes,
    highest_position,
    is_batch,
    shifted_positions,
)
from layers.rotary.base import RotaryBase

FIRST_ROWS = 1024
CHEAP_ROWS = 8192  # any call may grow the table this far
ROW_CAP = 65536
_ONE_TOKEN = ((1,), (1, 1))
_CPU = torch.device("cpu")


class AscendRotaryEmbedding(RotaryBase):
    """This rotary embedding starts with a small table and grows it on demand, up to 65,536 rows.

    Rows past the table are computed per call, so the table's size never changes a value.

    Args:
        head_size: Channels per head, D.
        rotary_dim: How many leading channels are rotated. Defaults to what `scaling` says, else to D.
        max_position_embeddings: The trained length, which some scaling rules use. It is no limit.
        base: Defaults to the `rope_theta` of `scaling`, else to 10,000.
        is_neox_style: Pair channel i with i + rotary_dim / 2. If false, pair adjacent channels.
        dtype: Applies to `cos_sin_cache` only. Outputs have the dtype of the inputs.
        init_cache: If false, the table is built on first use.
        scaling: A mapping in the form of transformers' `rope_parameters`.
        backend: "reference", "cpu", "cuda" or "npu". The default follows the tensors' device.
        fixed_length: Gives `dynamic` and `longrope` the frequencies of this length in every call.
    """

    def _set_up(self, init_cache: bool) -> None:
        self._token_shapes: set[tuple[object, ...]] = set()
        super()._set_up(init_cache)

    def forward(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None = None,
        offsets: Tensor | None = None,
        is_neox_style_override: bool | None = None,
        *,
        inplace: bool = False,
    ) -> tuple[Tensor, Any]:
        """Rotate `query` and `key` by `positions + offsets`, overwriting them only if `inplace`.

        `positions` is `[T]` or `[B, S]`. `query` and `key` add `[N * D]` or `[N, D]` to that, and come
        back in the shape and dtype given. `[S]` also serves a batch `[B, S, N, D]`. With sections,
        `positions` may have a leading axis more.
        """
        plain = offsets is None and is_neox_style_override is None and not inplace
        if (
            plain
            and type(query) is type(key) is Tensor
            and (rotated := self._rotate_token(positions, query, key))
        ):
            return rotated
        call = self._plan(positions, query, key, offsets, is_neox_style_override, inplace)
        return self._run(call, self.backend)

    def explain(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None = None,
        offsets: Tensor | None = None,
        is_neox_style_override: bool | None = None,
        *,
        inplace: bool = False,
    ) -> str:
        """Name the operator that `forward` would use, and why each faster one is passed over."""
        call = self._plan(positions, query, key, offsets, is_neox_style_override, inplace)
        return self._explain(call)

    def _rotate_token(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor] | None:
        """Call the native kernel directly for a decode step on the CPU. Return None for any other call."""
        if type(positions) is not Tensor or positions.dtype is not torch.int64 or not readable(positions):
            return None
        tokens, (cos, sin, _) = positions.shape, self._table
        if (
            tokens not in _ONE_TOKEN
            or self.backend not in (None, "cpu")
            or not cos.is_cpu
            or not self._operators_read_the_table
            or member_dicts(self)[2]["_cos"] is not cos
        ):
            return None
        row = int(positions)
        if not (
            0 <= row < cos.shape[0]
            and cos.dtype is sin.dtype is torch.float32
            and self.scaling.is_steady(row)
        ):
            return None
        # Checked once for each pair of shapes, since a decode loop repeats them. `rotate_token` sees to
        # dtypes and devices.
        shapes = tokens, query.shape, key.shape, self.head_size
        if shapes not in self._token_shapes:
            if len(tokens) == 1 and is_batch(query, self.head_size):
                return None
            check_head_size(self.head_size, cos.shape[1])
            if check_operands(query, key, tokens, self.head_size, _CPU) != 1:
                return None
            self._token_shapes.add(shapes)
        return rotate_token(query, key, cos, sin, row, self.head_size, not self.is_neox_style)

    def _plan(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None,
        offsets: Tensor | None,
        neox: bool | None,
        inplace: bool,
    ) -> RotaryCall:
        axes = self.layout.axes
        positions = shifted_positions(positions, offsets, axes)
        has_axes = axes and (
            positions.dim() == 3 or has_flat_axes(positions, query, key, self.head_size, axes)
        )
        if has_axes or not self._operators_read_the_table:
            return self._rotation(query, key, *self._rows_for(positions, query, key), neox, inplace)
        highest = highest_position(positions)
        checks.float_tensor("query", query)
        cos, sin = self._table_for(highest, positions.numel(), query.device)
        covered = highest is not None and highest < cos.shape[0]
        if not self.scaling.is_steady(highest) or (positions.is_cpu and not covered):
            return self._rotation(query, key, *self.cos_sin(positions), neox, inplace)
        if positions.dim() == 1 and is_batch(query, self.head_size):
            positions = positions[None]
        # Leave the lookup to the operator, which may fuse it with the rotation.
        check_operands(query, key, positions.shape, self.head_size, cos.device)
        interleaved = self._interleaved(neox)
        return RotaryCall(
            query, key, self.head_size, interleaved, inplace, cos, sin, positions, self, covered
        )

    def _initial_rows(self) -> int:
        return min(self.max_position_embeddings, FIRST_ROWS)

    def _rows_wanted(self, rows: int, highest: int, tokens: int) -> int:
        lone = highest >= max(CHEAP_ROWS, 2 * (rows + tokens))
        # DistributedDataParallel broadcasts buffers, so their shapes must not differ between ranks.
        replicated = self.training and torch.distributed.is_available() and torch.distributed.is_initialized()
        if lone or replicated or highest >= ROW_CAP:
            return max(rows, self._initial_rows())
        return max(self._initial_rows(), 1 << highest.bit_length())
