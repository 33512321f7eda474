"""A layout says which channels of a head are rotated, in which direction, and by which position axis."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from layers.backends.ops import RotaryCall


class Layout(NamedTuple):
    axes: int = 0  # of multi-axis positions; 0 where there are no sections
    axis_of_pair: tuple[int, ...] = ()
    trailing: bool = False  # the last channels of a head are rotated, not the first
    backwards: bool = False

    def arrange(self, call: RotaryCall) -> RotaryCall:
        """Rewrite the call for the operators, which all rotate leading channels forwards."""
        if self.backwards:
            call = call._replace(sin=-call.sin)
        if self.trailing:
            size = call.cos.shape[-1]
            query, *key = (call.heads(operand)[..., -size:] for operand in call.operands())
            call = call._replace(query=query, key=key[0] if key else None, head_size=size)
        return call

    def restore(
        self, call: RotaryCall, results: tuple[Tensor, Tensor | None]
    ) -> tuple[Tensor, Tensor | None]:
        """Build the results of `call` from those of `arrange(call)`."""
        if not self.trailing:
            return results
        if call.inplace:
            return call.query, call.key
        rotated = [result for result in results if result is not None]
        unrotated = [call.heads(operand)[..., : -call.cos.shape[-1]] for operand in call.operands()]
        return call.deliver([torch.cat(parts, dim=-1) for parts in zip(unrotated, rotated, strict=True)])


def consecutive_axes(sections: Sequence[int]) -> tuple[int, ...]:
    """Give each axis adjacent pairs: 0 0 0 1 1 2 2."""
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))


def interleaved_axes(sections: Sequence[int], pairs: int) -> tuple[int, ...]:
    """Alternate the axes, with axis 0 in place of any whose section is used up: 0 1 2 0 1 0 0."""
    cycles = (divmod(pair, len(sections)) for pair in range(pairs))
    return tuple(axis if cycle < sections[axis] else 0 for cycle, axis in cycles)
