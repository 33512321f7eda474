"""Hands out the stored tensors of one quantized matrix, each checked against the model's shape."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from layers._support import checks
from layers.quantization.tensor import QuantizedTensor

Block = tuple[int, int]  # the rows and columns that share a scale
Unpack = Callable[[], QuantizedTensor]
ALL = 2**62  # as a side of a block
FP8 = torch.float8_e4m3fn
_Choice = TypeVar("_Choice")


class Parts:
    """Holds one matrix's tensors, each named as within its module, such as `qweight` or `weight_scale`."""

    def __init__(self, tensors: dict[str, Tensor], name: str, shape: Sequence[int]) -> None:
        self._tensors, self._name = tensors, name
        self.rows, self.columns = shape

    def name(self, part: str) -> str:
        module, _, attribute = self._name.rpartition(".")
        return f"{module}.{part.replace('weight', attribute)}"

    def dtype(self, part: str) -> torch.dtype | None:
        """Return a part's dtype, or None if it is not stored."""
        tensor = self._tensors.get(self.name(part))
        return None if tensor is None else tensor.dtype

    def take(self, part: str, dtypes: Collection[torch.dtype], shape: Sequence[int]) -> Tensor:
        return self.choose(part, dtypes, {None: shape})[0]

    def choose(
        self, part: str, dtypes: Collection[torch.dtype], shapes: Mapping[_Choice, Sequence[int]]
    ) -> tuple[Tensor, _Choice]:
        """Take a part, with that one of the config's settings which gives its shape."""
        name = self.name(part)
        tensor = self._tensors.pop(name, None)
        found = None if tensor is None else [1, 1] if tensor.numel() == 1 else list(tensor.shape)
        fits = [choice for choice, shape in shapes.items() if list(shape) == found]
        if tensor is None or not fits or tensor.dtype not in dtypes:
            needed = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes.values()))
            allowed = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            got = "no such tensor" if tensor is None else f"{tensor.dtype} of shape {list(tensor.shape)}"
            raise ValueError(f"{name} must have shape {needed} and dtype {allowed}, got {got}")
        if len(fits) > 1:
            raise ValueError(f"{name} fits several of the config's settings alike: {fits}")
        return tensor.view(shapes[fits[0]]), fits[0]

    def clipped(self, block: Block) -> Block:
        return min(block[0], self.rows), min(block[1], self.columns)

    def grids(self, blocks: Iterable[Block]) -> dict[Block, tuple[int, int]]:
        """Return the shape of the scales for each block."""
        return {
            block: (-(-self.rows // block[0]), -(-self.columns // block[1]))
            for block in map(self.clipped, blocks)
        }

    def check_unscaled(self, scales: str) -> None:
        """Refuse a float weight with scales, since nothing says whether they are applied."""
        if self.dtype("weight") in checks.FLOAT_DTYPES and self.dtype(scales):
            raise ValueError(
                f"{self._name} is stored as {self.dtype('weight')}, yet has the scales {self.name(scales)}; "
                "if they are applied already, remove quantization_config from config.json"
            )


class Reader(Protocol):
    """Reads one format. Its constructor refuses settings that it cannot honour."""

    def take(self, parts: Parts) -> Unpack | None:
        """Take the parts without reading the codes. Return None for a matrix that is not in this format."""


SCALE_DTYPES = (*checks.FLOAT_DTYPES, FP8)
EXPONENT_DTYPES = (torch.float8_e8m0fnu, torch.uint8)  # the second from writers that lack the first


def as_scales(stored: Tensor) -> Tensor:
    """Convert scales to a dtype that the kernels read."""
    if stored.dtype in EXPONENT_DTYPES:
        return stored.view(torch.uint8)
    return stored if stored.dtype in (torch.float16, torch.bfloat16) else stored.float()


def block_of(name: str, sides: object) -> Block:
    if not isinstance(sides, list) or len(sides) != 2:
        raise ValueError(f"{name} must be a list of two integers, got {sides!r}")
    return checks.integer(name, sides[0]), checks.integer(name, sides[1])


def group_of(size: object) -> Block:
    return 1, ALL if size == -1 else checks.integer("group_size, unless it is -1,", size)


def refuse_any(settings: Mapping[str, object], *names: str) -> None:
    """Refuse the settings in `names`, each of which changes what the stored tensors mean."""
    for name in names:
        if settings.get(name):
            raise ValueError(f"the checkpoint is quantized with {name}, which is not supported")
