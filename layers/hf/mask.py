"""This module describes transformers' mask by a few integers and rows, and builds a dense one on demand."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from layers._support.torch_state import outside_inference_mode, write_count
from layers.hf.mask_formula import Term, factors_of

_CUSTOM = "its mask has a custom function"
_SAME_NUMBER = "(#[b][q]==#[b][k])"


class MaskPattern:
    """This stands in for a `[B, 1, queries, slots]` mask. The queries are the last of the first `keys`.

    A model that computes with its mask, rather than pass it on, gets the `eager` implementation's values.
    """

    ndim = 4  # `generate` with a static cache takes this to mean that the mask is ready

    def __init__(self, request: dict[str, Any]) -> None:
        self.request = request  # the arguments of transformers' own mask builders
        self.refusal: str | None = None  # why the fields below cannot express the mask
        self.keys: int | None = None  # None if the order of the keys is of no account
        self.causal = False
        self.window: int | None = None
        self.key_mask: Tensor | None = None  # [B, keys]
        self.starts: Tensor | None = None  # [B, keys], true at the first key of a packed document
        self.chunk_size: int | None = None
        self.chunk_offsets: Tensor | None = None  # [B, keys], each key's distance from where chunks begin
        self.blocks: list[tuple[int, int, int]] = []  # row, first key and end of tokens that see each other
        self._built: dict[str, tuple[tuple[Any, ...], Any]] = {}

    def once(self, name: str, build: Callable[..., Any], *arguments: Any) -> Any:
        """Return `build(*arguments)`, computed once for all the layers that get this mask."""
        if torch.compiler.is_compiling():
            return build(*arguments)
        known = self._built.get(name)
        if known is None or any(old is not new for old, new in zip(known[0], arguments, strict=True)):
            known = self._built[name] = arguments, build(*arguments)
        return known[1]

    def dense(self, additive: bool) -> Any:
        """Build the mask of `eager` or else of `sdpa`. It may be None if every query sees every key."""
        build = masking_utils.eager_mask if additive else masking_utils.sdpa_mask
        return self.once(f"dense {additive}", lambda: build(**self.request))

    @property
    def dtype(self) -> torch.dtype:
        return self.request["dtype"]

    @property
    def device(self) -> torch.device:
        return self.request["device"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.request["batch_size"], 1, self.request["q_length"], self.request["kv_length"]

    def contiguous(self) -> "MaskPattern":
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Cast, but leave a move to each layer: accelerate moves all arguments of a multi-device model."""
        casts = any(isinstance(x, (torch.dtype, Tensor)) for x in (*args, *kwargs.values()))
        return self[...].to(*args, **kwargs) if casts else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self[...], name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.once("tensor", self._tensor)[index]

    def _tensor(self) -> Tensor:
        with outside_inference_mode():  # where it has a version, which shows a write
            return masking_utils.eager_mask(**{**self.request, "allow_is_bidirectional_skip": False}).clone()

    def as_edited(self) -> "MaskPattern | Tensor":
        """Return the dense mask if a hook has written to it, or else this pattern."""
        known = None if torch.compiler.is_compiling() else self._built.get("tensor")
        return self if known is None or write_count(known[1]) == 0 else known[1]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def real(x: Any) -> Any:
            if type(x) in (list, tuple):
                return type(x)(map(real, x))
            return x[...] if isinstance(x, cls) else x

        return function(*real(args), **{name: real(x) for name, x in (kwargs or {}).items()})


def _on_the_tensor(name: str) -> Callable[..., Any]:
    return lambda pattern, *others: getattr(pattern[...], name)(*others)


# Python looks for operators on the class, past `__getattr__`.
for _name in (
    "eq", "ne", "lt", "le", "gt", "ge", "neg", "setitem",
    *(side + name for name in ("add", "sub", "mul", "truediv") for side in ("", "r", "i")),
):  # fmt: skip
    setattr(MaskPattern, f"__{_name}__", _on_the_tensor(f"__{_name}__"))


def describe_mask(
    *, attention_mask: Tensor | MaskPattern | None, q_offset: int | Tensor = 0, **request: Any
) -> MaskPattern:
    if isinstance(attention_mask, MaskPattern):
        return attention_mask
    if isinstance(q_offset, Tensor):  # a static cache's own counter, which its first layer will advance
        q_offset = q_offset.clone() if torch.compiler.is_compiling() else int(q_offset)
    request.update(attention_mask=attention_mask, q_offset=q_offset, allow_is_causal_skip=False)
    pattern = MaskPattern(request)
    refusal = _read(pattern)
    plain = refusal is None and pattern.chunk_size is None
    if not plain and request["q_length"] == 1:
        # Whatever the rule, for one query it comes down to a row of keys.
        pattern = MaskPattern({**request, "allow_is_bidirectional_skip": False})
        pattern.key_mask = pattern.dense(additive=False)[:, 0, 0]
    else:
        pattern.refusal = refusal
    return pattern


def _read(pattern: MaskPattern) -> str | None:
    """Fill in the pattern, or say why it cannot."""
    request = pattern.request
    if isinstance(request["q_offset"], Tensor):
        return "a graph cannot read a static cache's length"
    # transformers sets `use_vmap` when a model or a user has added a function of their own.
    custom = request.get("use_vmap", False)
    if custom and torch.compiler.is_compiling():
        return _CUSTOM
    first, end = request.get("kv_offset", 0), request["q_offset"] + request["q_length"]
    factors, numbers = _without_blocks(factors_of(request["mask_function"]))
    if not _read_factors(pattern, factors, first, end, custom):
        return _CUSTOM

    mask = request["attention_mask"]
    ordered = pattern.window is not None or pattern.starts is not None or pattern.chunk_size is not None
    if pattern.causal:
        pattern.keys = end - first  # a static cache has unused slots after these
    elif not ordered:
        end = first + request["kv_length"]
        mask = masking_utils.prepare_padding_mask(mask, request["kv_length"], first)
    elif end - first == request["kv_length"]:
        pattern.keys = end - first
    else:
        return "its queries look ahead to keys that come after the last of them"
    if mask is not None:
        if mask.dim() != 2 or mask.shape[1] < end:
            raise ValueError(
                f"attention_mask must be [B, {end}], cached tokens included, got {list(mask.shape)}"
            )
        real = mask[:, first:end].expand(request["batch_size"], -1)
        pattern.key_mask = real if torch.compiler.is_compiling() or not real.all() else None
    return None if numbers is None else _read_blocks(pattern, numbers, first, end)


def _without_blocks(factors: list[Term]) -> tuple[list[Term], Tensor | None]:
    """Take "or both tokens have the same block number" out of a rule. Gemma's images are such blocks."""
    for index, term in enumerate(factors):
        if term.text != "or":
            continue
        rule, blocks = term.values[0].factors, term.values[1].factors
        others = factors[:index] + factors[index + 1 :]
        if (
            [part.text for part in blocks] == [_SAME_NUMBER, "(#[b][q]>=#)"]
            and blocks[0].values[0] is blocks[0].values[1] is blocks[1].values[0]
            and _is_number(blocks[1].values[1], 0, 0)
            and all(other.text in ("(k>(q-#))", _SAME_NUMBER) for other in others)
        ):
            return rule + others, blocks[0].values[0]
    return factors, None


def _is_number(value: object, least: int, most: int = 2**62) -> bool:
    return isinstance(value, int) and least <= value <= most


def _read_factors(pattern: MaskPattern, factors: list[Term], first: int, end: int, custom: bool) -> bool:
    """Tell whether all factors are known. Only transformers' rules keep documents and chunks whole."""
    windows, one_sided = [], False
    for term in factors:
        text, values, positions = term.text, term.values, None
        if not custom and text != _SAME_NUMBER and "#[b][q]" in text:
            # In a packed row the rule takes positions for indices. Within a document, distances are the same.
            text = text.replace("#[b][q]", "q").replace("#[b][k]", "k")
            positions = values[0]
            values = tuple(x for x in values if not (isinstance(x, Tensor) and x.dim() == 2))
        if text == "(k<=q)":
            pattern.causal = True
        elif text == "(k>(q-#))" and _is_number(values[0], 1):
            windows.append(values[0])
            one_sided = True
        elif text == "(abs(q-k)<=#)" and _is_number(values[0], 0):
            windows.append(values[0] + 1)
        elif text == _SAME_NUMBER and not custom:
            pattern.starts = changes(values[0])
        elif text == "(((k-#[b])//#)==((q-#[b])//#))" and not custom:
            left_padding, pattern.chunk_size = values[:2]
            if positions is None:
                positions = torch.arange(first, end, device=left_padding.device)
            pattern.chunk_offsets = positions - left_padding[:, None]
        elif text != "(q>=#)" or not _is_number(values[0], 0, 0):
            return False
    pattern.window = min(windows) if windows else None
    return pattern.causal or not one_sided


def changes(numbers: Tensor) -> Tensor:
    """Mark each row's start in `[B, S]`, and wherever a number differs from the one before it."""
    return numbers.diff(dim=1, prepend=numbers[:, :1] - 1) != 0


def _read_blocks(pattern: MaskPattern, numbers: Tensor, first: int, end: int) -> str | None:
    """Read `numbers`, `[B, tokens]`, which holds each token's block or -1, or say why not."""
    if torch.compiler.is_compiling():
        return "a graph cannot read which of its tokens are images"
    first_query = pattern.request["q_offset"] - first
    for row, tokens in enumerate(numbers[:, first:end].expand(pattern.request["batch_size"], -1)):
        block_numbers, sizes = tokens.unique_consecutive(return_counts=True)
        stop, seen = 0, set()
        for number, size in zip(block_numbers.tolist(), sizes.tolist(), strict=True):
            stop += size
            if number < 0:
                continue
            if number in seen or not pattern.causal or pattern.chunk_size is not None:
                return _CUSTOM
            seen.add(number)
            if stop <= first_query:
                continue
            if pattern.window is not None and size > pattern.window:
                return f"an image of {size} tokens is longer than the window of {pattern.window}"
            pattern.blocks.append((row, max(first_query, stop - size), stop))
    return None
