"""What the layers of a step share beside the hidden states, where that is more than the tokens' angles."""

from typing import NamedTuple

from torch import Tensor

from layers.attention.sparse import Groups
from layers.cache.manager import Step
from layers.cache.storage import Grouped
from layers.rotary.angles import Angles
from layers.rotary.base import RotaryBase


class Context(NamedTuple):
    token_ids: Tensor
    angles: Angles
    group_angles: Angles | None  # of the first token of each of the step's `Groups`

    @staticmethod
    def gather(
        rotary: RotaryBase, token_ids: Tensor, positions: Tensor, rate: int | None, step: Step | None
    ) -> "Context":
        angles = Angles(rotary, rotary.cos_sin(positions))
        if rate is None:
            return Context(token_ids, angles, None)
        groups = Groups.of(token_ids, rate, None if step is None else step.first_of(Grouped(rate)))
        return Context(token_ids, angles, Angles(rotary, rotary.cos_sin(groups.first_positions())))

    def turn_groups(self, keys: Tensor) -> Tensor:
        assert self.group_angles is not None
        return self.group_angles.turn(keys)

    def tensors(self) -> tuple[Tensor, ...]:
        groups = () if self.group_angles is None else self.group_angles.tensors()
        return self.token_ids, *self.angles.tensors(), *groups

    def cloned(self) -> "Context":
        return Context(
            self.token_ids.clone(), self.angles.cloned(), self.group_angles and self.group_angles.cloned()
        )
