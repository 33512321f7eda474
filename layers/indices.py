"""Buffers that hold indices are checked when they are loaded rather than on every call."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from layers._support import checks


class IndexHolder(nn.Module):
    """This module refuses a state dict whose indices are out of range, before it loads any of them."""

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(IndexHolder.check_state)

    def check_state(self, state: Mapping[str, Any], prefix: str, *_: object) -> None:
        """Check the buffers as they would be after loading `state`, whose names start with `prefix`."""
        buffers = {}
        for name, own in self.named_buffers(recurse=False):
            if not own.is_floating_point():
                buffer = state.get(prefix + name, own)
                checks.integer_tensor(prefix + name, buffer)
                if buffer.is_meta or buffer.shape != own.shape:  # the loader reports the latter
                    return
                buffers[name] = buffer.long().cpu()
        self.check_indices(buffers, prefix)

    def check_indices(self, buffers: Mapping[str, Tensor], prefix: str) -> None:
        """Raise a `ValueError` if one of the integer `buffers` holds an index that is out of range."""
        raise NotImplementedError


def check_range(name: str, values: Tensor, least: int, most: int) -> None:
    if (stray := values[(values < least) | (values > most)]).numel():
        raise ValueError(f"{name} must hold values from {least:,} to {most:,}, got {int(stray[0]):,}")
