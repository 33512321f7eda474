"""A rotary module shows read-only views, since its other tables would not follow a write to one."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from layers._support import torch_state
from layers._support.readonly import ReadOnly
from layers._support.torch_state import is_transformed, outside_inference_mode

_views = WeakIdKeyDictionary()


class _Table(ReadOnly):
    cause = (
        "the tables and frequencies of a rotary module are read-only, since they must agree; "
        "write to a clone, and assign cos_sin_cache or build a new module to change the angles"
    )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            return super().__torch_function__(function, types, args, kwargs)
        with torch_state.without_torch_function():  # the compiler cannot trace the search for writes
            return function(*args, **(kwargs or {}))


def read_only(tensor: Tensor) -> Tensor:
    """Return the same view for as long as `tensor` lives. A graph or transform gets the tensor itself."""
    if torch.compiler.is_compiling() or is_transformed() or type(tensor) is not Tensor:
        return tensor
    if (view := _views.get(tensor)) is None:
        with outside_inference_mode():
            # Unlike `as_subclass`, this holds no reference to the key, which would then never be freed.
            view = _views[tensor] = torch_state.make_subclass(_Table, tensor)
    return view
