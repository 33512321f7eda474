"""These let a transformers module run its own `forward`, with our code in place of its quadratic parts.

So each family keeps its own projections, rotation and cache format, and no global of transformers changes.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from layers.hf.classes import allocate, own_class


class StandIn:
    """This reads as `original`, except for the given members."""

    def __init__(self, original: object, **members: Any) -> None:
        vars(self).update(members, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class Adapter(nn.Module):
    """This is the first base of a patched module, which keeps its identity and members.

    A wrapper may still hold a `forward` after `unpatch`, so none may need another member of our class.
    """

    def __reduce_ex__(self, protocol: Any) -> Any:
        return allocate, (type(self).__bases__,), vars(self)


def run_own(module: nn.Module, arguments: dict[str, Any], **members: Any) -> Any:
    """Run transformers' `forward` of `module`, which finds `members` in place of its own."""
    return own_class(module).forward(StandIn(module, **members), **arguments)


@functools.cache
def _parameters(cls: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(cls.forward).parameters)[1:]


def by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Give all arguments of a call of `module` as keywords, with the cache under its present name."""
    named = dict(zip(_parameters(own_class(module)), args, strict=False), **kwargs) if args else dict(kwargs)
    if (cache := named.pop("past_key_values", None)) is not None:
        named["cache"] = cache
    return named


class CacheTap:
    """This wraps a cache, or None, and keeps the compressed keys that a module reads from it in `keys`.

    The module gets `substitute(keys)` instead.
    """

    keys: Tensor  # [B, entries, D]

    def __init__(self, cache: Any, substitute: Callable[[Tensor], object]) -> None:
        self.cache, self.substitute = cache, substitute

    def get_compression_tail(self, *args: Any, **kwargs: Any) -> Tensor | None:
        return None if self.cache is None else self.cache.get_compression_tail(*args, **kwargs)

    def update_compressed_states(self, new: Tensor, *args: Any, **kwargs: Any) -> object:
        self.keys = new if self.cache is None else self.cache.update_compressed_states(new, *args, **kwargs)
        return self.substitute(self.keys)
