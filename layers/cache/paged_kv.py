"""A cache whose pages belong to the caller, and the checks that make them safe to hand to a kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from layers import backends
from layers._support import checks
from layers._support.cu_seqlens import read_lengths
from layers._support.torch_state import is_exporting, readable
from layers.backends.ops import Keys, Paging, StoreCall
from layers.cache.protocol import Cache, OpenStep
from layers.cache.spec import Retention


@dataclass(frozen=True, eq=False)
class PagedKV(Cache):
    """Wraps the caller's own pages as a `cache` for `SlidingWindowAttention`. It holds no state.

    Table entries and slots out of a row's reach are never read, and may hold anything.

    Args:
        key_pages: `[pages, page_size, Nkv, D]`, of any strides with adjacent channels.
        value_pages: The same as `key_pages`, but with any head size.
        block_table: `[B, most pages]`. Token j of row b is in page `block_table[b, j // page_size]`.
        lengths: `[B]`, counting the tokens of the call.
    """

    key_pages: Tensor
    value_pages: Tensor
    block_table: Tensor
    lengths: Tensor

    def step(self, tokens: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, unpad: bool) -> OpenStep:
        if mask is not None:
            raise ValueError("a PagedKV takes no key_mask: its rows have their own lengths")
        find = partial(checked_keys, self, tokens, cu_seqlens)
        return ExternalStep(self, tokens.shape[:2], find, not isinstance(self, _ReadOnlyPages))

    def scratch(self) -> "PagedKV":
        return _ReadOnlyPages(self.key_pages, self.value_pages, self.block_table, self.lengths)


class _ReadOnlyPages(PagedKV):
    """A call on these stores nothing."""


class ExternalStep(OpenStep):
    """Shows a step of `shape` `[B, S]` over keys that its `owner` manages, so it commits nothing.

    `find` gives the checked keys for a retention. The step's own keys are stored in them if it `writes`.
    """

    def __init__(
        self, owner: Cache, shape: Sequence[int], find: Callable[[Retention], Keys], writes: bool
    ) -> None:
        self.owner, self._shape, self._find, self._writes, self._commit = owner, shape, find, writes, None

    def step(self, tokens: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, unpad: bool) -> OpenStep:
        if mask is not None or cu_seqlens is not None or tokens.shape[:2] != self._shape:
            raise ValueError(
                f"the step was planned for {list(self._shape)} tokens, and takes no key_mask or cu_seqlens; "
                f"got {list(tokens.shape)}"
            )
        return self

    def find(self, retention: Retention) -> Keys:
        return self._find(retention)

    def append(
        self, key: Tensor, value: Tensor, retention: Retention | None = None, backend: str | None = None
    ) -> Keys:
        checks.no_gradient(key, value)
        keys = self.find(retention or Retention())
        store(key, value, keys, backend, self._writes)
        return keys


def store(key: Tensor, value: Tensor, keys: Keys, backend: str | None, writes: bool = True) -> None:
    """Check that `key` and `value` fit a caller's pages, and if it `writes`, make them the last tokens."""
    held_keys, held_values = keys.key.shape, keys.value.shape
    if held_keys[2:] != key.shape[2:] or held_values[3] != value.shape[3]:
        raise ValueError(
            "the pages must hold {} KV heads of {} with values of {}, ".format(*key.shape[2:], value.shape[3])
            + f"got {list(held_keys)} and {list(held_values)}"
        )
    if writes and key.numel():
        backends.run(StoreCall(key, value, keys), backend)
        if readable(key):
            torch.autograd.graph.increment_version(keys[:2])


def check_pages(key: Tensor, value: Tensor, device: torch.device, names: tuple[str, str]) -> None:
    """Check the form of a caller's pages, which the errors call by `names`."""
    for name, pages in zip(names, (key, value), strict=True):
        checks.float_tensor(name, pages)
        if pages.dim() != 4 or pages.numel() == 0 or pages.device != device:
            raise ValueError(
                f"{name} must be [pages, page_size, Nkv, D] on {device}, got {checks.describe(pages)}"
            )
        if pages.stride(3) != 1 and pages.shape[3] != 1:
            raise ValueError(f"{name} must have adjacent channels, got strides {list(pages.stride())}")
    if value.shape[:3] != key.shape[:3] or value.dtype != key.dtype:
        raise ValueError(
            f"{names[1]} must be like {names[0]}, {checks.describe(key)}, but for the head size; "
            f"got {checks.describe(value)}"
        )


def checked_keys(cache: PagedKV, query: Tensor, cu_seqlens: Tensor | None, retention: Retention) -> Keys:
    """Check the pages for a `query` of `[B, S, N, D]`, or of `[1, T, N, D]` with `cu_seqlens`."""
    if retention.keep_first:
        raise ValueError(
            f"a PagedKV cannot keep tokens outside the window, got keep_first={retention.keep_first}"
        )
    key, value, table, lengths = cache.key_pages, cache.value_pages, cache.block_table, cache.lengths
    check_pages(key, value, query.device, ("key_pages", "value_pages"))
    checks.no_gradient(key, value)
    if cu_seqlens is not None:
        check_indices("cu_seqlens", cu_seqlens, 1, None)
    rows = query.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    check_indices("block_table", table, 2, rows)
    check_indices("lengths", lengths, 1, rows)

    sizes = query.shape[1], key.shape[0], key.shape[1], retention.window
    if torch.compiler.is_compiling():
        if key.is_cpu and not is_exporting():
            table = _checked_table(table, lengths, cu_seqlens, *sizes)
    elif key.is_cpu or all(x is None or readable(x) for x in (table, lengths, cu_seqlens)):
        _check_values(table, lengths, cu_seqlens, *sizes)
    on_host = None
    if not key.is_cpu and lengths.is_cpu and (cu_seqlens is None or cu_seqlens.is_cpu):
        on_host = lengths, cu_seqlens
    table, lengths = (
        table.to(key.device, torch.int32).contiguous(),
        lengths.to(key.device, torch.long).contiguous(),
    )
    cu_seqlens = None if cu_seqlens is None else cu_seqlens.to(key.device, torch.long).contiguous()
    return Keys(key, value, None, Paging(table, key.shape[1], lengths, cu_seqlens, on_host))


def check_indices(name: str, tensor: Tensor, axes: int, rows: int | None) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be an int32 or int64 tensor, got {checks.describe(tensor)}")
    if tensor.dim() != axes or (rows is not None and tensor.shape[0] != rows):
        first = "B + 1" if rows is None else rows
        shape = f"[{first}, most pages]" if axes == 2 else f"[{first}]"
        raise ValueError(f"{name} must have shape {shape}, got {list(tensor.shape)}")


def _check_values(
    table: Tensor,
    lengths: Tensor,
    cu_seqlens: Tensor | None,
    tokens: int,
    pages: int,
    page_size: int,
    window: int | None,
) -> None:
    counts = [tokens] * len(lengths) if cu_seqlens is None else read_lengths(cu_seqlens, tokens, "queries")
    slots, reached = table.shape[1] * page_size, []
    for row, (length, count) in enumerate(zip(lengths.tolist(), counts, strict=True)):
        if count and not count <= length <= slots:
            raise ValueError(
                f"lengths[{row}] must be from the row's {count} queries to the {slots} tokens that "
                f"block_table has room for, got {length}"
            )
        first = 0 if window is None else max(0, length - count - window + 1)
        reached.append((first // page_size, -(-length // page_size)) if count else (0, 0))
    check_table(table, reached, pages)


def check_table(table: Tensor, reached: list[tuple[int, int]], pages: int) -> None:
    """Check that each row's entries are pages, from the first column that it `reached` up to the second."""
    if table.numel() == 0:
        return
    lowest, highest = table.aminmax()
    if 0 <= int(lowest) <= int(highest) < pages:
        return
    firsts, ends = table.new_tensor(reached).T[:, :, None]
    columns = torch.arange(table.shape[1], device=table.device)
    wrong = ((table < 0) | (table >= pages)) & (firsts <= columns) & (columns < ends)
    if wrong.any():
        row, column = wrong.nonzero()[0].tolist()
        raise ValueError(
            f"block_table[{row}, {column}] must be a page from 0 to {pages - 1}, got {table[row, column]}"
        )


@torch.library.custom_op("ropewalk::checked_table", mutates_args=())
def _checked_table(
    table: Tensor,
    lengths: Tensor,
    cu_seqlens: Tensor | None,
    tokens: int,
    pages: int,
    page_size: int,
    window: int | None,
) -> Tensor:
    """In a graph, nothing that needs this result can run before the check."""
    _check_values(table, lengths, cu_seqlens, tokens, pages, page_size, window)
    return table.clone(memory_format=torch.contiguous_format)


@_checked_table.register_fake
def _(table: Tensor, *others: object) -> Tensor:
    return table.new_empty(table.shape)
