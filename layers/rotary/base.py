"""The eager and the graph rotary module share this base, which owns the cos/sin table."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from typing_extensions import Self

from layers import backends
from layers._support import checks
from layers._support.torch_state import member_dicts, outside_inference_mode
from layers._support.transfer import uploaded
from layers.backends.ops import FAR_POSITION, RotaryCall
from layers.rotary.arguments import (
    NOT_FOR_TRANSFORMERS,
    check_head_size,
    check_operands,
    check_rows,
    check_writable,
    has_axes,
    has_flat_axes,
    highest_position,
    is_batch,
    shifted_positions,
)
from layers.rotary.cos_sin_cache import assigned_rows, check_cache, is_cast_of
from layers.rotary.hf_config import model_layout, rotary_arguments
from layers.rotary.layout import Layout, consecutive_axes, interleaved_axes
from layers.rotary.readonly import read_only
from layers.rotary.scaling import Scaling
from layers.settings import Check, Configured, flag

MOST_ROWS = 2**24  # of any table that is built in full
_NO_FLOAT64 = ("mps", "npu")


def compute_rows(
    positions: Tensor, frequencies: Tensor, amplitude: float | Tensor, *, near: bool = False
) -> tuple[Tensor, Tensor]:
    """Compute float32 cos and sin, `[*positions.shape, R]`. `near` promises all below `FAR_POSITION`."""
    angles = positions[..., None].float() * frequencies
    if not near and positions.device.type not in _NO_FLOAT64:
        reduced = (positions[..., None].double() * frequencies.double()) % math.tau
        angles = torch.where(positions[..., None].abs() < FAR_POSITION, angles, reduced.float())
    cos, sin = angles.cos() * amplitude, angles.sin() * amplitude
    return torch.cat((cos, cos), dim=-1), torch.cat((sin, sin), dim=-1)


def _view_of(buffer: str) -> Any:
    return property(lambda module: read_only(getattr(module, buffer)))


class RotaryBase(Configured):
    """This class holds the float32 tables `cos` and `sin`, `[rows, rotary_dim]`, outside the state dict.

    The buffers have private names, under which wrappers may move and broadcast them.
    """

    cos: Tensor = _view_of("_cos")
    sin: Tensor = _view_of("_sin")
    inv_freq: Tensor = _view_of("_inv_freq")
    _fixed: ClassVar[tuple[str, ...]] = (
        "rotary_dim", "max_position_embeddings", "base", "dtype", "scaling", "fixed_length", "layout",
        "amplitude", "peak_amplitude", "cos", "sin", "inv_freq",
    )  # fmt: skip
    _checks: ClassVar[Mapping[str, Check]] = {
        "head_size": lambda name, size: checks.integer(name, size, most=2**16),
        "is_neox_style": flag,
    }

    def __init__(
        self,
        head_size: int,
        rotary_dim: int | None = None,
        max_position_embeddings: int = 2048,
        base: float | None = None,
        is_neox_style: bool = True,
        dtype: torch.dtype | None = None,
        init_cache: bool = True,
        *,
        scaling: Mapping[str, Any] | None = None,
        backend: str | None = None,
        fixed_length: int | None = None,
    ) -> None:
        super().__init__()
        self.head_size, self.is_neox_style, self.backend = head_size, is_neox_style, backend
        self.max_position_embeddings = checks.integer("max_position_embeddings", max_position_embeddings)
        checks.optional_dtype("dtype", dtype)
        self.scaling = Scaling(
            self.head_size, rotary_dim, self.max_position_embeddings, base, scaling, fixed_length
        )
        self.rotary_dim, self.base = self.scaling.rotary_dim, self.scaling.base
        self.fixed_length = self.scaling.fixed_length
        self.dtype = dtype or torch.get_default_dtype()
        self._frequencies, self.amplitude = self._spectrum_of(1)
        self.peak_amplitude = max(self.amplitude, self._spectrum_of(2**62)[1])
        sections, pairs = self.scaling.sections, self.rotary_dim // 2
        interleaved = self.scaling.parameters.get("mrope_interleaved")
        axis_of_pair = interleaved_axes(sections, pairs) if interleaved else consecutive_axes(sections)
        self.layout = Layout(len(sections), axis_of_pair)
        self._set_up(init_cache)

    def _set_up(self, init_cache: bool) -> None:
        self._full_cache: Tensor | None = None
        self._assigned: Tensor | None = None
        self._operators_read_the_table = True  # if not, every call gathers its rows first
        for name in ("_cos", "_sin", "_inv_freq"):
            self.register_buffer(name, None, persistent=False)
        self._build(self._initial_rows() if init_cache else 0, torch.get_default_device())

    @classmethod
    def from_config(cls, config: Any, *, layer_type: str | None = None, backend: str | None = None) -> Self:
        """Build from a transformers config. `layer_type` picks among per-layer settings, as in Gemma 3."""
        module = cls(**rotary_arguments(config, layer_type), backend=backend)
        vars(module).update(layout=model_layout(config, module.scaling.sections, module.layout))
        module._operators_read_the_table = not (module.layout.trailing or module.layout.backwards)
        module._place_axes(module.cos.device)
        return module

    def cos_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return float32 rows for `rotate`, each `[*positions.shape, rotary_dim]`, on the module's device.

        With sections, `[axes, B, S]` gives `[B, S, rotary_dim]`. Two dimensions are always `[B, S]` here.
        """
        checks.integer_tensor("positions", positions)
        rows = self._rows_at(positions.long())
        return self._merge_axes(*rows) if has_axes(positions, self.layout.axes) else rows

    def rotate(
        self, query: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor, *, inplace: bool = False
    ) -> tuple[Tensor, Any]:
        """Rotate `query` and `key` by rows from `cos_sin`. It keeps no state, so layers can share rows."""
        return self._run(self._rotation(query, key, cos, sin, None, inplace), self.backend)

    @property
    def cos_sin_cache(self) -> Tensor:
        """Return vLLM's form of the table: `[full length, rotary_dim]` in `dtype`, cosines then sines.

        Assigning a cast or moved copy changes only its form and the module's device. Assigning other values
        makes every call look its rows up in them, and only then can it be written to.
        """
        cache = self._full_cache
        if cache is None:
            cache = self._full_cache = self._cache_rows(self.full_length())
        return cache if cache is self._assigned else read_only(cache)

    @cos_sin_cache.setter
    def cos_sin_cache(self, cache: Tensor) -> None:
        check_cache(cache, self.rotary_dim)
        assigned = self._assigned is not None or not is_cast_of(cache, self._full_cache)
        if cache.device != self._table[0].device:
            self._build(self._table[0].shape[0], cache.device)
        if assigned:
            self._full_cache = self._assigned = cache
            self._operators_read_the_table = False
            vars(self).update(peak_amplitude=math.inf)  # its owner may write to it at any time
        elif cache is not self.cos_sin_cache:
            with outside_inference_mode():  # a copy, since no call would follow a write to the caller's
                self._full_cache = cache.clone()
        vars(self).update(dtype=cache.dtype)

    def get_cos_sin(self, seqlen: int) -> tuple[Tensor, Tensor]:
        """Return the halves of the first `seqlen` rows of `cos_sin_cache`, `[seqlen, rotary_dim / 2]`."""
        cache = self.cos_sin_cache
        checks.integer("seqlen", seqlen, 0, MOST_ROWS if self._assigned is None else len(cache))
        cos, sin = (cache[:seqlen] if seqlen <= len(cache) else self._cache_rows(seqlen)).chunk(2, dim=-1)
        return cos, sin

    def forward_native(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """Rotate in plain PyTorch, whatever the backend. The name is vLLM's."""
        rows = self._rows_for(shifted_positions(positions, offsets, self.layout.axes), query, key)
        return self._run(self._rotation(query, key, *rows, None, False), "reference")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "position_ids" in kwargs or "layer_type" in kwargs:
            raise TypeError(NOT_FOR_TRANSFORMERS)
        return nn.Module.__call__(self, *args, **kwargs)

    def forward_oot(self, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`. The name is vLLM's."""
        return self.forward(*args, **kwargs)

    def extra_repr(self) -> str:
        return (
            f"head_size={self.head_size}, rotary_dim={self.rotary_dim}, base={self.base:g}, "
            f"rope_type={self.scaling.rope_type!r}, is_neox_style={self.is_neox_style}"
        )

    def full_length(self) -> int:
        """Return how many rows `cos_sin_cache` is built with."""
        return max(self.max_position_embeddings, self.scaling.context_length)

    def _spectrum_of(self, length: int) -> tuple[Tensor, float]:
        frequencies, amplitude = self.scaling.spectrum(torch.tensor(length, device="cpu"))
        return frequencies, float(amplitude)

    def _initial_rows(self) -> int:
        raise NotImplementedError

    def _rows_wanted(self, rows: int, highest: int, tokens: int) -> int:
        """Return the size that a table of `rows` should have for a call that reaches past it."""
        return max(rows, self._initial_rows())

    def _merge_axes(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Take each channel of `[axes, *tokens, R]` from its own axis."""
        index = self._axis_of_channel.expand(1, *cos.shape[1:])
        return cos.gather(0, index)[0], sin.gather(0, index)[0]

    def _rows_for(self, positions: Tensor, query: Tensor, key: Tensor | None) -> tuple[Tensor, Tensor]:
        """Do what `cos_sin` does, and use the operands to tell `[axes, T]` from `[B, S]`."""
        if has_flat_axes(positions, query, key, self.head_size, self.layout.axes):
            return self._merge_axes(*self._rows_at(positions))
        return self.cos_sin(positions)

    def _rows_at(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        if self._assigned is not None:
            return assigned_rows(self._assigned, positions)
        highest = highest_position(positions)
        cos, sin = self._table_for(highest, positions.numel(), positions.device)
        if highest is None:
            return self._rows_at_unread(uploaded(positions, cos.device))
        steady = self.scaling.is_steady(highest)
        if steady and highest < cos.shape[0]:
            positions = positions if cos.is_cpu else uploaded(positions, cos.device)
            return torch.embedding(cos, positions), torch.embedding(sin, positions)
        spectrum = (self._frequencies, self.amplitude) if steady else self._spectrum_of(highest + 1)
        rows = compute_rows(positions, *spectrum, near=highest < FAR_POSITION)
        return uploaded(rows[0], cos.device), uploaded(rows[1], cos.device)

    def _rows_at_unread(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Compute rows for positions that cannot be read, any of which may be past the table."""
        if self.scaling.steady_length is not None and positions.numel() > 0:
            return compute_rows(positions, *self.scaling.spectrum(positions.max() + 1))
        return compute_rows(positions, self._table[2], self.amplitude)

    def _table_for(self, highest: int | None, tokens: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the table, grown if needed. Only a table left on `meta` moves to `device`."""
        cos, sin, _ = self._table
        # Loading with `assign=True`, DataParallel and casts through `.data` all go past `_apply`.
        home = member_dicts(self)[2]["_cos"].device
        home = device if home.type == "meta" else home
        if cos.device != home or not cos.dtype == sin.dtype == torch.float32:
            cos, sin = self._build(cos.shape[0], home)
        rows = cos.shape[0]
        if highest is not None and highest >= rows and self.scaling.is_steady(highest):
            wanted = self._rows_wanted(rows, highest, tokens)
            if wanted > rows:
                return self._build(wanted, cos.device)
        return cos, sin

    def _rotation(
        self, query: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor, neox: bool | None, inplace: bool
    ) -> RotaryCall:
        tokens = check_rows(cos, sin, self.rotary_dim)
        if len(tokens) == 1 and is_batch(query, self.head_size):
            tokens, cos, sin = (1, *tokens), cos[None], sin[None]
        check_operands(query, key, tokens, self.head_size, cos.device)
        interleaved = self._interleaved(neox)
        return RotaryCall(query, key, self.head_size, interleaved, inplace, cos, sin, None, self)

    def _run(self, call: RotaryCall, backend: str | None) -> tuple[Tensor, Any]:
        layout = self.layout
        check_head_size(call.head_size, call.cos.shape[-1])
        if call.inplace:
            check_writable(call.operands())
        if layout.trailing or layout.backwards:
            return layout.restore(call, backends.run(layout.arrange(call), backend))
        return backends.run(call, backend)

    def _explain(self, call: RotaryCall) -> str:
        return backends.explain(self.layout.arrange(call), self.backend)

    def _interleaved(self, neox_override: bool | None) -> bool:
        if neox_override is None:
            return not self.is_neox_style
        return not flag("is_neox_style_override", neox_override)

    def _leading_rows(
        self, rows: int, spectrum: tuple[Tensor, float], device: torch.device
    ) -> tuple[Tensor, Tensor]:
        # Computed on the host, so that the values are the same on every device.
        source = device if device.type == "meta" else "cpu"
        positions = torch.arange(checks.integer("the table's length", rows, 0, MOST_ROWS), device=source)
        cos, sin = compute_rows(positions, spectrum[0].to(source), spectrum[1], near=rows <= FAR_POSITION)
        return cos.to(device), sin.to(device)

    def _build(self, rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
        with outside_inference_mode():
            cos, sin = self._leading_rows(rows, (self._frequencies, self.amplitude), device)
            frequencies = self._frequencies.to(device, copy=True)
        self._place_axes(device)
        # Calls read this one tuple, so another thread never sees half of an old table.
        self._table = cos, sin, frequencies
        self._cos, self._sin, self._inv_freq = cos, sin, frequencies
        return cos, sin

    def _place_axes(self, device: torch.device) -> None:
        with outside_inference_mode():
            axes = self.layout.axis_of_pair * 2
            self._axis_of_channel = torch.tensor(axes, dtype=torch.long, device=device)

    def _cache_rows(self, rows: int) -> Tensor:
        """Build the first rows in the form of `cos_sin_cache`, with the frequencies of its full length."""
        with outside_inference_mode():
            halves = self._leading_rows(rows, self._spectrum_of(self.full_length()), self._table[0].device)
            return torch.cat([x[:, : self.rotary_dim // 2] for x in halves], dim=-1).to(self.dtype)

    def _forget_full_cache(self) -> None:
        self._full_cache = self._assigned

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a move to another device, and ignore a cast, which would ruin the angles."""
        cos = self._table[0]
        device = fn(cos.new_empty(0)).device
        if device != cos.device:
            self._build(cos.shape[0], device)
            if self._assigned is not None:
                self._assigned = self._assigned.to(device)
            self._forget_full_cache()
        return self
