"""The angles of one step. A decoder gathers them once, and each of its layers applies them."""

from typing import NamedTuple

import torch
from torch import Tensor

from layers import backends
from layers._support.fast_path import replay_safe
from layers.backends.ops import Places, RotaryCall
from layers.cache.protocol import OpenStep
from layers.rotary.arguments import check_head_size, check_operands
from layers.rotary.ascend import AscendRotaryEmbedding
from layers.rotary.base import RotaryBase
from layers.rotary.torchair import TorchairRotaryEmbedding

# `Angles` uses only their `rotate`, which keeps no state.
replay_safe(AscendRotaryEmbedding)
replay_safe(TorchairRotaryEmbedding)


Rows = tuple[Tensor, Tensor]  # cos and sin


class AngleSpec(NamedTuple):
    """Says which angles a block needs beside those of its tokens."""

    last_kept: int | None = None  # a query scores the kept first tokens from no later a position
    rate: int | None = None  # the tokens in a group, if it rotates one key for each group

    @staticmethod
    def keeping(window: int | None, keep_first: int) -> "AngleSpec":
        return AngleSpec(window + keep_first - 1 if window is not None and keep_first else None)


class Angles(NamedTuple):
    """Holds cos and sin for the tokens of one step, so that its layers need not each gather them."""

    rotary: RotaryBase
    spec: AngleSpec
    positions: Tensor
    rows: Rows
    kept_rows: Rows | None = None  # place a query as if the kept tokens stood just before its window
    group_rows: Rows | None = None  # of the first token of each group that the step touches

    @staticmethod
    def gather(
        rotary: RotaryBase, spec: AngleSpec, tokens: Tensor, step: OpenStep, positions: Tensor | None = None
    ) -> "Angles":
        """Look up the `positions` of `tokens`, `[B or 1, S]`, which default to those that `step` counts."""
        own = step.positions(tokens) if positions is None else positions
        if not tokens.is_cpu and rotary.cos.is_meta:  # such a table is built where its first positions are
            own = own.to(tokens.device)
        angles = Angles(rotary, spec, own, *_token_rows(rotary, own, spec.last_kept, step.following))
        if spec.rate is None:
            return angles
        check_steady(rotary)
        groups = step.places(tokens, spec.rate)
        firsts = groups.positions * spec.rate
        if positions is not None:
            firsts = _as_given(Places(groups.rows, firsts), step.places(tokens), positions)
        return angles._replace(group_rows=rotary.cos_sin(firsts))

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
        return Angles(*self[:3], *[rows and (rows[0].clone(), rows[1].clone()) for rows in self[3:]])  # type: ignore[arg-type]

    def apply(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the rotated query and key, and the query to score kept tokens with."""
        rotary, _, _, rows, kept_rows, _ = self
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


def check_steady(rotary: RotaryBase) -> None:
    """Refuse a rotary rule that follows the length, for a block that pools keys."""
    if rotary.scaling.steady_length is not None:
        raise ValueError(
            f"the rope_type {rotary.scaling.rope_type!r} follows the length of each call, "
            "but this model pools keys across calls; use a rule such as 'yarn'"
        )


def _token_rows(
    rotary: RotaryBase, positions: Tensor, last_kept: int | None, following: Tensor | int | None
) -> tuple[Rows, Rows | None]:
    """Return the rows of the tokens, and those with which they score the kept ones.

    A rule that follows the length takes all `positions` as one call. With `following`, each token instead
    gets the frequencies of a call that ends so many positions after it.
    """
    wanted = [positions] if last_kept is None else [positions, positions.clamp(max=last_kept)]
    # A token's positions go into one call, so that such a rule gives them the same frequencies.
    if following is not None:
        ends = positions + (following if isinstance(following, int) else following.to(positions.device))
        rows = torch.vmap(rotary.cos_sin)(torch.stack((*wanted, ends), dim=-1).flatten(0, 1))
        cos, sin = (x.unflatten(0, positions.shape).movedim(2, 0).contiguous() for x in rows)
    elif last_kept is not None:
        cos, sin = rotary.cos_sin(torch.stack(wanted))
    else:
        return rotary.cos_sin(positions), None
    return (cos[0], sin[0]), None if last_kept is None else (cos[1], sin[1])


def _as_given(wanted: Places, counted: Places, given: Tensor) -> Tensor:
    """Translate the `wanted` places to the caller's numbering, in which the `counted` tokens are `given`.

    A place before the step is taken to lead up to the step's first token without a gap.
    """
    own = counted.positions.flatten()
    shifts = (given.to(own.device) - counted.positions).flatten()
    first = torch.searchsorted(counted.rows.flatten().contiguous(), wanted.rows.contiguous())
    token = first + (wanted.positions - own[first]).clamp(min=0)
    return (wanted.positions + shifts[token.clamp(max=len(own) - 1)]).clamp(min=0)
