"""A quantized weight is a tensor subclass, so modules, hooks and `.to()` work with it."""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from layers._support import torch_state
from layers._support.edits import note_edit
from layers._support.readonly import ReadOnly
from layers._support.torch_state import PLAIN_TYPES, outside_inference_mode, tree_map_only
from layers.quantization.formats import BITS, RUN, decode, decode_scales

_aten = torch.ops.aten
_PARTS = ("codes", "scales", "zeros", "order")
_CODES = tuple(BITS)
_CHUNK = 2**24  # weights


_HOW_TO_WRITE = "call a method of the weight itself, as in weight[0] = 0 or weight.mul_(2), which expands it"


class _View(ReadOnly):
    """A view of a quantized weight is a copy of its values, to which a write would be lost."""

    cause = f"a view of a quantized weight is a copy, and cannot change it; {_HOW_TO_WRITE}"


@torch_state.cache_hash_hook
class QuantizedTensor(Tensor):
    """This matrix, `[rows, columns]`, has the elements `(code - zero) * scale`.

    Our operators read the codes. Any other sees the values in `dtype`, expanded for that one call.

    Attributes:
        code: A key of `formats.BITS`.
        codes: uint8 `[rows, bytes]`, padded to whole runs.
        scales: One for each block of `block_rows` rows and `group` codes: floats, or E8M0 as uint8.
        zeros: int8, shaped like the scales. None means 0.
        order: For each code of a row, its column, or `columns` for padding. None is the natural order.
    """

    code: str
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None
    block_rows: int
    group: int
    _source: Tensor | None = None  # the weight whose `detach()` or `data` this is, and which its writes reach

    @staticmethod
    def __new__(
        cls: Any, codes: Tensor, scales: Tensor, zeros: Tensor | None, order: Tensor | None,
        code: str, block_rows: int, group: int, columns: int, dtype: torch.dtype = torch.float32,
    ) -> "QuantizedTensor":  # fmt: skip
        self = torch_state.make_wrapper_subclass(
            cls, (codes.shape[0], columns), dtype=dtype, device=codes.device
        )
        self.codes, self.scales, self.zeros, self.order = codes, scales, zeros, order
        self.code, self.block_rows, self.group = code, block_rows, group
        return self

    def replaced(self, **changes: Any) -> "QuantizedTensor":
        names = (*_PARTS, "code", "block_rows", "group", "dtype")
        return QuantizedTensor(
            **{name: getattr(self, name) for name in names} | changes, columns=self.shape[1]
        )

    def parts(self) -> dict[str, Tensor]:
        return {name: part for name in _PARTS if (part := getattr(self, name)) is not None}

    def rows(self, indices: Tensor) -> "QuantizedTensor":
        blocks = indices // self.block_rows
        return self.replaced(
            codes=self.codes.index_select(0, indices), scales=self.scales.index_select(0, blocks),
            zeros=None if self.zeros is None else self.zeros.index_select(0, blocks), block_rows=1,
        )  # fmt: skip

    def check(self) -> None:
        """Check all that a kernel assumes about the parts."""
        (rows, columns), codes, scales, zeros = self.shape, self.codes, self.scales, self.zeros
        count = -(-(columns if self.order is None else len(self.order)) // RUN) * RUN
        if not (
            self.group > 0 and self.group % RUN == 0 and self.block_rows > 0
            and codes.dtype == torch.uint8 and codes.shape == (rows, count * BITS[self.code] // 8)
            and scales.shape == (-(-rows // self.block_rows), -(-count // self.group))
            and (zeros is None or (zeros.dtype == torch.int8 and zeros.shape == scales.shape))
            and all(
                type(x) is Tensor and x.is_contiguous() and x.device == self.device
                for x in self.parts().values()
            )
        ):  # fmt: skip
            found = ", ".join(f"{name} {x.dtype} {list(x.shape)}" for name, x in self.parts().items())
            raise ValueError(f"the parts of {self!r} do not fit together: {found}")

    def dequantize(self) -> Tensor:
        return expanded(self, torch.float32)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in self.parts().values())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.code}, {list(self.shape)}, group={self.group}, dtype={self.dtype})"

    def numpy(self, *, force: bool = False) -> Any:
        return expanded(self, self.dtype).as_subclass(_View).numpy(force=force)

    def tolist(self) -> list[Any]:
        return expanded(self, self.dtype).tolist()

    def share_memory_(self) -> Tensor:
        for part in self.parts().values():
            part.share_memory_()
        return self

    # A weight that is unfrozen or written to cannot stay small, so these make it a plain one in place.
    # So does every method in `_WRITERS`.

    def requires_grad_(self, mode: bool = True) -> Tensor:
        if mode and self._source is not None:  # a new leaf, which leaves its source as small as it is
            return self._become(torch_state.make_subclass(_View, expanded(self, self.dtype), True))
        return self._become_plain().requires_grad_() if mode else self

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        return self if other is self else self._become_plain().copy_(other, non_blocking)

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return self.detach()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name == "__dict__":  # and so not while it is built
            note_edit()
        if name == "data":
            self._become(value.replaced() if isinstance(value, QuantizedTensor) else value.detach())
        elif name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)
            if (
                name == torch_state.PARAMETER_FLAG
            ):  # `nn.Parameter` has detached it, to make a weight of its own
                self._source = None

    def _become_plain(self) -> Tensor:
        source = self._source
        if isinstance(source, QuantizedTensor):
            source._become_plain()
        return self._become(expanded(self, self.dtype) if source is None else source.detach())

    def _become(self, values: Tensor) -> Tensor:
        torch.utils.swap_tensors(
            self, nn.Parameter(values, False) if isinstance(self, nn.Parameter) else values
        )
        return self

    # PyTorch's protocol for tensors that consist of other tensors.

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return list(self.parts()), (self.code, self.block_rows, self.group, self.dtype)

    def cache_hash(self) -> str:
        parts = [(name, x.shape, x.stride(), x.dtype) for name, x in self.parts().items()]
        return repr((self.shape, self.device, self.requires_grad, self.__tensor_flatten__()[1], parts))

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], rest: Any, size: Any, _: Any) -> "QuantizedTensor":
        code, block_rows, group, dtype = rest
        codes, scales, zeros, order = parts["codes"], parts["scales"], parts.get("zeros"), parts.get("order")
        return QuantizedTensor(codes, scales, zeros, order, code, block_rows, group, size[1], dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # A detached one reads its source's values, once a write has made those plain.
        args, kwargs = tree_map_only(cls, _current, (args, kwargs or {}))
        self = args[0] if args else None
        if isinstance(self, cls):
            if func is _aten.detach.default:
                with _mode_of_views(self):
                    detached = self.replaced()
                detached._source = self if self._source is None else self._source
                return detached
            dtype = kwargs.get("dtype") or self.dtype
            if func in (_aten.clone.default, _aten._to_copy.default) and dtype.is_floating_point:
                device, copy = kwargs.get("device"), func is _aten.clone.default
                return self.replaced(
                    **{n: x.to(device, copy=copy) for n, x in self.parts().items()}, dtype=dtype
                )
            if func is _aten.embedding.default:
                return expanded(self.rows(args[1].flatten()), self.dtype).view(*args[1].shape, self.shape[1])
        if any(isinstance(x, cls) for x in torch_state.written_arguments(func, args, kwargs)):
            raise ValueError(
                f"{func.overloadpacket.__name__} cannot change a quantized weight; {_HOW_TO_WRITE}"
            )
        if func.is_view and isinstance(self, cls):
            with _mode_of_views(self):
                views = func(expanded(self, self.dtype), *args[1:], **kwargs)
                # A tracer's own tensors stay as they are.
                return tree_map_only(
                    Tensor, lambda x: x.as_subclass(_View) if type(x) is Tensor else x, views
                )
        args, kwargs = tree_map_only(cls, lambda x: expanded(x, x.dtype), (args, kwargs))
        return func(*args, **kwargs)


def _mode_of_views(weight: Tensor) -> AbstractContextManager[object]:
    """Allow an inference view only of an inference tensor, since the two share a version counter."""
    return nullcontext() if weight.is_inference() else outside_inference_mode()


def _current(weight: QuantizedTensor) -> Tensor:
    source = weight._source
    return weight if source is None or isinstance(source, QuantizedTensor) else source.detach()


def _writer(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self._become_plain(), name)(*args, **kwargs)


_WRITERS = re.compile(r"(?!detach_)[a-z]\w*_|__(setitem|i(add|sub|mul|truediv|floordiv|mod|pow))__")
for _name in filter(_WRITERS.fullmatch, set(dir(Tensor)) - set(vars(QuantizedTensor))):
    setattr(QuantizedTensor, _name, _writer(_name))

WEIGHT_TYPES = (*PLAIN_TYPES, QuantizedTensor)  # what our operators can read


def expanded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the weight's values as a plain tensor, rounded only to `dtype`."""
    if not isinstance(weight, QuantizedTensor):
        return weight if weight.dtype == dtype else weight.to(dtype)
    chunks = [expanded_rows(weight, dtype, start, stop) for start, stop in row_ranges(weight)]
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)


def row_ranges(weight: Tensor) -> list[tuple[int, int]]:
    """Split the rows into chunks that are small enough to expand, which takes several copies."""
    rows, step = weight.shape[0], max(1, _CHUNK // weight.shape[1])
    return [(start, min(rows, start + step)) for start in range(0, max(1, rows), step)]


def expanded_rows(weight: QuantizedTensor, dtype: torch.dtype, start: int, stop: int) -> Tensor:
    values = decode(weight.code, weight.codes[start:stop]).unflatten(1, (-1, RUN))
    blocks = torch.arange(start, stop, device=values.device) // weight.block_rows
    groups = torch.arange(values.shape[1], device=values.device) // (weight.group // RUN)

    def for_each_run(per_block: Tensor) -> Tensor:
        return per_block.index_select(0, blocks).index_select(1, groups)[:, :, None]

    if weight.zeros is not None:
        values = values - for_each_run(weight.zeros)
    values, columns = (
        (values * decode_scales(for_each_run(weight.scales))).flatten(1).to(dtype),
        weight.shape[1],
    )
    if weight.order is not None:
        values = values.new_empty(stop - start, columns + 1).index_copy(1, weight.order, values)
    return values[:, :columns].contiguous()


def is_reordered(weight: Tensor) -> bool:
    return isinstance(weight, QuantizedTensor) and weight.order is not None


def taken_apart(weights: list[Tensor]) -> tuple[list[Tensor], list[Tensor | None], list[int]]:
    """Flatten weights for a custom operator: each weight or its codes, the other parts, and integers."""
    data: list[Tensor] = []
    extras: list[Tensor | None] = []
    formats: list[int] = []
    for index, x in enumerate(weights):
        data.append(x.codes if isinstance(x, QuantizedTensor) else x)
        if isinstance(x, QuantizedTensor):
            extras += [x.scales, x.zeros, x.order]
            formats += [index, _CODES.index(x.code), x.block_rows, x.group, x.shape[1]]
    return data, extras, formats


def put_together(data: list[Tensor], extras: list[Any], formats: list[int]) -> list[Tensor]:
    weights = list(data)
    for i in range(len(extras) // 3):
        (scales, zeros, order), (index, code, *sizes) = (
            extras[3 * i : 3 * i + 3],
            formats[5 * i : 5 * i + 5],
        )
        weights[index] = QuantizedTensor(data[index], scales, zeros, order, _CODES[code], *sizes)  # type: ignore[arg-type]
    return weights
