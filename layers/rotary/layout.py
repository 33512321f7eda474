"""Where a head's angles go: which channels turn, which way, and by which axis of the positions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from layers.backends.ops import RotaryCall


class Layout(NamedTuple):
    axes: int = 0  # of multi-axis positions; 0 where there are no sections
    axis_of_pair: tuple[int, ...] = ()
    trailing: bool = False  # the last channels of a head turn, not the first
    backwards: bool = False

    def arrange(self, call: RotaryCall) -> RotaryCall:
        """The call for an operator, all of which turn leading channels forwards."""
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
        """The results of `call`, from those of `arrange(call)`."""
        if not self.trailing:
            return results
        if call.inplace:
            return call.query, call.key
        turned = [result for result in results if result is not None]
        still = [call.heads(operand)[..., : -call.cos.shape[-1]] for operand in call.operands()]
        return call.deliver([torch.cat(parts, dim=-1) for parts in zip(still, turned, strict=True)])


def consecutive_axes(sections: Sequence[int]) -> tuple[int, ...]:
    """Each axis has one run of pairs: 0 0 0 1 1 2 2."""
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))


def interleaved_axes(sections: Sequence[int], pairs: int) -> tuple[int, ...]:
    """The axes take turns, and the first takes the turns of any that has had its share: 0 1 2 0 1 0 0."""
    turns = (divmod(pair, len(sections)) for pair in range(pairs))
    return tuple(axis if turn < sections[axis] else 0 for turn, axis in turns)
