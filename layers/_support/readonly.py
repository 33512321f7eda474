"""A read-only tensor guards a copy or a table whose owner would not notice a write."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from layers._support.torch_state import is_alias_of, tree_leaves, tree_map_only, without_torch_function

_ARITHMETIC = "add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow"
_WRITERS = {"__set__", "__setitem__", *(f"__i{name}__" for name in _ARITHMETIC)}


class ReadOnly(Tensor):
    """This tensor and its views refuse writes. Whatever is computed or copied from it is a plain tensor.

    A subclass sets `cause`, the message of the error that a write raises.
    """

    cause: ClassVar[str]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__.partition(".")[0], kwargs or {}
        written = [kwargs.get("out")]
        if name in _WRITERS or kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__")):
            written.append((*args, *kwargs.values())[0])
        for target in tree_leaves(written):
            if isinstance(target, ReadOnly):
                raise ValueError(target.cause)
        with without_torch_function():
            result = function(*args, **kwargs)
            if name in ("numpy", "__array__"):
                result.flags.writeable = False
            if torch.compiler.is_compiling() or not args or not isinstance(args[0], cls):
                return result
            return tree_map_only(
                Tensor, lambda x: x.as_subclass(cls) if is_alias_of(x, args[0]) else x, result
            )

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)
