"""The angles of one forward pass of a decoder: gathered once, applied in every layer."""

from typing import NamedTuple

import torch
from torch import Tensor

from layers import backends
from layers._support.fast_path import replay_safe
from layers.backends.ops import RotaryCall
from layers.rotary.arguments import check_head_size, check_operands
from layers.rotary.ascend import AscendRotaryEmbedding
from layers.rotary.base import RotaryBase
from layers.rotary.torchair import TorchairRotaryEmbedding

# As `Angles` uses them: `rotate` keeps no state.
replay_safe(AscendRotaryEmbedding)
replay_safe(TorchairRotaryEmbedding)


class Angles(NamedTuple):
    rotary: RotaryBase
    rows: tuple[Tensor, Tensor]
    kept_rows: tuple[Tensor, Tensor] | None = None

    @staticmethod
    def gather(
        rotary: RotaryBase, positions: Tensor, window: int | None, keep_first: int,
        following: Tensor | int | None = None,
    ) -> "Angles":  # fmt: skip
        """With kept tokens, also the angles that place a query as if they stood just before its window.

        A rule that follows the length takes all of `positions`, `[B, S]`, as one call. With `following`, each
        token instead gets the frequencies of a call that ends so many positions after it.
        """
        wanted = [positions]
        if window is not None and keep_first:
            wanted.append(positions.clamp(max=window + keep_first - 1))
        # A token's positions go into one call, so that such a rule gives them the same frequencies.
        if following is not None:
            calls = torch.stack((*wanted, positions + following), dim=-1)
            rows = torch.vmap(rotary.cos_sin)(calls.flatten(0, 1))
            cos, sin = (x.unflatten(0, positions.shape).movedim(2, 0).contiguous() for x in rows)
        elif len(wanted) > 1:
            cos, sin = rotary.cos_sin(torch.stack(wanted))
        else:
            return Angles(rotary, rotary.cos_sin(positions))
        return Angles(rotary, (cos[0], sin[0]), (cos[1], sin[1]) if len(wanted) > 1 else None)

    def explain(self, query: Tensor, key: Tensor) -> str:
        """Names the operator that `apply` would use."""
        rotary = self.rotary
        call = RotaryCall(
            query, key, rotary.head_size, not rotary.is_neox_style, False, *self.rows, table=rotary
        )
        return backends.explain(rotary.layout.arrange(call), rotary.backend)

    def tensors(self) -> tuple[Tensor, ...]:
        return *self.rows, *(self.kept_rows or ())

    def cloned(self) -> "Angles":
        cos, sin, *kept = (rows.clone() for rows in self.tensors())
        return Angles(self.rotary, (cos, sin), (kept[0], kept[1]) if kept else None)

    def apply(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The rotated query and key, and the query to score kept tokens with."""
        rotary, rows, kept_rows = self
        kept_query = None if kept_rows is None else rotary.rotate(query, None, *kept_rows)[0]
        return *rotary.rotate(query, key, *rows), kept_query

    def turn(self, x: Tensor, *, neox: bool | None = None, back: bool = False) -> Tensor:
        """Rotates heads `[B, S, N, D]` of any size, such as an indexer's, or turns them `back`."""
        rotary, (cos, sin), size = self.rotary, self.rows, x.shape[-1]
        check_head_size(size, cos.shape[-1])
        check_operands(x, None, cos.shape[:-1], size, cos.device)
        interleaved = not (rotary.is_neox_style if neox is None else neox)
        call = RotaryCall(x, None, size, interleaved, False, cos, -sin if back else sin, table=rotary)
        return rotary.layout.restore(call, backends.run(rotary.layout.arrange(call), rotary.backend))[0]
