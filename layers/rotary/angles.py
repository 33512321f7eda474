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

# `Angles` uses only their `rotate`, which keeps no state.
replay_safe(AscendRotaryEmbedding)
replay_safe(TorchairRotaryEmbedding)


Rows = tuple[Tensor, Tensor]  # cos and sin


class Angles(NamedTuple):
    """Holds cos and sin for the tokens of one step, so that its layers need not each gather them."""

    rotary: RotaryBase
    rows: Rows
    kept_rows: Rows | None = None  # place a query as if the kept tokens stood just before its window
    group_rows: Rows | None = None  # of the first token of each group that the step touches

    @staticmethod
    def gather(
        rotary: RotaryBase, positions: Tensor, window: int | None = None, keep_first: int = 0,
        following: Tensor | int | None = None,
    ) -> "Angles":  # fmt: skip
        """Look up `positions`, `[B, S]`.

        A rule that follows the length takes them all as one call. With `following`, each token instead gets
        the frequencies of a call that ends so many positions after it.
        """
        wanted = [positions]
        if window is not None and keep_first:
            wanted.append(positions.clamp(max=window + keep_first - 1))
        # A token's positions go into one call, so that such a rule gives them the same frequencies.
        if following is not None:
            ends = positions + (following if isinstance(following, int) else following.to(positions.device))
            rows = torch.vmap(rotary.cos_sin)(torch.stack((*wanted, ends), dim=-1).flatten(0, 1))
            cos, sin = (x.unflatten(0, positions.shape).movedim(2, 0).contiguous() for x in rows)
        elif len(wanted) > 1:
            cos, sin = rotary.cos_sin(torch.stack(wanted))
        else:
            return Angles(rotary, rotary.cos_sin(positions))
        return Angles(rotary, (cos[0], sin[0]), (cos[1], sin[1]) if len(wanted) > 1 else None)

    def with_groups(self, first_positions: Tensor) -> "Angles":
        return self._replace(group_rows=self.rotary.cos_sin(first_positions))

    def explain(self, query: Tensor, key: Tensor) -> str:
        """Name the operator that `apply` would use."""
        rotary = self.rotary
        call = RotaryCall(
            query, key, rotary.head_size, not rotary.is_neox_style, False, *self.rows, table=rotary
        )
        return backends.explain(rotary.layout.arrange(call), rotary.backend)

    def tensors(self) -> tuple[Tensor, ...]:
        return *self.rows, *(self.kept_rows or ()), *(self.group_rows or ())

    def cloned(self) -> "Angles":
        return Angles(self.rotary, *[rows and (rows[0].clone(), rows[1].clone()) for rows in self[1:]])  # type: ignore[arg-type]

    def apply(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the rotated query and key, and the query to score kept tokens with."""
        rotary, rows, kept_rows, _ = self
        kept_query = None if kept_rows is None else rotary.rotate(query, None, *kept_rows)[0]
        return *rotary.rotate(query, key, *rows), kept_query

    def rotate(
        self, x: Tensor, *, neox: bool | None = None, back: bool = False, groups: bool = False
    ) -> Tensor:
        """Rotate heads `[B, S, N, D]` of any size, such as an indexer's, or rotate them `back`.

        With `groups`, the second axis counts the step's groups and not its tokens.
        """
        rotary, rows, size = self.rotary, self.group_rows if groups else self.rows, x.shape[-1]
        assert rows is not None
        cos, sin = rows
        check_head_size(size, cos.shape[-1])
        check_operands(x, None, cos.shape[:-1], size, cos.device)
        interleaved = not (rotary.is_neox_style if neox is None else neox)
        call = RotaryCall(x, None, size, interleaved, False, cos, -sin if back else sin, table=rotary)
        return rotary.layout.restore(call, backends.run(rotary.layout.arrange(call), rotary.backend))[0]
