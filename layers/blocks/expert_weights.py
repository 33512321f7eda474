"""A mixture's experts run as one call if they are all plain MLPs. This module checks that, and lists them."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from layers._support.edits import UNTIL_EDITED
from layers._support.fast_path import is_plain
from layers._support.torch_state import PLAIN_TYPES, member_dicts, raw_memory_refusal
from layers.backends.cpu import native
from layers.backends.vendor.stacks import stack_in_place
from layers.blocks.mlp import GatedMLP
from layers.linear import Linear
from layers.quantization.tensor import WEIGHT_TYPES


class ExpertWeights(NamedTuple):
    """These are the last four fields of a `MoECall`."""

    numbers: list[int]
    matrices: list[Tensor]
    limit: float | None
    derived: dict[Hashable, Any] | None = None


def _linears(expert: Any) -> tuple[Linear, Linear, Linear]:
    return expert.gate_proj, expert.up_proj, expert.down_proj


def weights_of(
    experts: nn.ModuleDict, numbers: list[int], hidden_size: int, limit: float | None
) -> ExpertWeights | None:
    """List the weights of these experts. Return None if they have to be called, since one was changed."""
    matrices: list[Tensor] = []
    for number in numbers:
        expert = experts[str(number)]
        if not is_plain(expert, GatedMLP) or expert.limit != limit:
            return None
        for linear in _linears(expert):
            if not is_plain(linear, Linear) or linear.bias is not None:
                return None
            matrices.append(linear.weight)
    if not matrices:
        return None
    inner = matrices[0].shape[0]
    for i, matrix in enumerate(matrices):
        shape = (hidden_size, inner) if i % 3 == 2 else (inner, hidden_size)
        if type(matrix) not in WEIGHT_TYPES or matrix.shape != shape:
            return None
    return ExpertWeights(numbers, matrices, limit)


def _numbers(experts: nn.ModuleDict) -> list[int]:
    return [int(name) for name, _ in experts.items()]  # as torch 2.10 can trace it


def stack_weights(experts: nn.ModuleDict, hidden_size: int, limit: float | None, backend: str) -> None:
    """Put each projection's weights in one tensor. Only Ascend needs that of quantized ones."""
    weights = weights_of(experts, _numbers(experts), hidden_size, limit)
    if weights is not None:
        for matrices in (weights.matrices[i::3] for i in range(3)):
            if backend == "npu" or type(matrices[0]) in PLAIN_TYPES:
                stack_in_place(matrices)


def all_weights(experts: nn.ModuleDict, hidden_size: int, limit: float | None) -> ExpertWeights | None:
    """Do what `weights_of` does for every expert, and reuse the result for as long as none is changed."""
    can_keep = not torch.compiler.is_compiling() and native.LOAD_ERROR is None and not raw_memory_refusal()
    if can_keep and (kept := UNTIL_EDITED.get(experts)) is not None and kept.holds(limit):
        return kept.weights
    weights = weights_of(experts, _numbers(experts), hidden_size, limit)
    if can_keep and weights is not None:
        weights = weights._replace(derived={})
        UNTIL_EDITED[experts] = _Kept(experts, weights)
    return weights


class _Kept:
    """Notices the changes that assign no attribute of ours, and runs no Python for each expert to do so.

    They are a new hook, a patched class, a write to a module's dict of members (as `functional_call` makes)
    and `weight.data = ...`. PyTorch reports neither of the last two, so those take a pass in C.
    """

    def __init__(self, experts: nn.ModuleDict, weights: ExpertWeights) -> None:
        self.weights, mlps = weights, list(experts.values())
        self._first = mlps[0]
        self._dicts = [
            member_dicts(experts)[0],
            *(member_dicts(mlp)[0] for mlp in mlps),
            *(member_dicts(linear)[1] for mlp in mlps for linear in _linears(mlp)),
        ]
        self._members = [x for own in self._dicts for x in own.values()]  # so that no id is used again
        self._plain = [x for x in weights.matrices if type(x) in PLAIN_TYPES]
        # A slice or a transpose keeps the address. If it leaves a valid MLP, it shows in these strides.
        downs = set(map(id, weights.matrices[2::3]))
        self._telling = [x for x in self._plain if id(x) in downs or x.shape[0] == x.shape[1]]
        self._state = self._read_state()

    def _read_state(self) -> tuple[object, ...]:
        return (
            RemovableHandle.next_id,  # which every new hook advances
            native.kernels.member_ids(self._dicts),
            list(map(Tensor.data_ptr, self._plain)),
            all(map(Tensor.is_contiguous, self._telling)),
            self.weights.matrices[0].dtype,  # after two conversions, the addresses may be the old ones
        )

    def holds(self, limit: float | None) -> bool:
        first = self._first
        return (
            limit == self.weights.limit
            and self._read_state() == self._state
            and is_plain(first, GatedMLP)
            and is_plain(_linears(first)[0], Linear)
        )
