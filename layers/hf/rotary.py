"""A transformers model's `rotary_emb` gets our tables, once a comparison shows that the rows agree."""

import contextlib
import copy
import importlib.util
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_MAPPING, PreTrainedConfig

from layers._support.torch_state import assert_async, readable, tree_map
from layers.hf.classes import allocate, combined, own_class, swap_class
from layers.rotary.ascend import AscendRotaryEmbedding

Form = Callable[[Tensor, Tensor], Any]

_EDITED_IN_A_GRAPH = (
    "a graph cannot follow edited rotary frequencies under dynamic or longrope scaling; "
    "unpatch the model and patch it again after the edit"
)


def full_width(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return cos, sin


def half_width(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return cos.chunk(2, dim=-1)[0], sin.chunk(2, dim=-1)[0]


def each_twice(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = half_width(cos, sin)
    return cos.repeat_interleave(2, dim=-1), sin.repeat_interleave(2, dim=-1)


def complex_numbers(cos: Tensor, sin: Tensor) -> Tensor:
    return torch.complex(*half_width(cos, sin))


_FORMS: tuple[Form, ...] = full_width, half_width, each_twice, complex_numbers  # in which layers take rows


class _Tables:
    """This holds our tables for a transformers module, and the state in which the two agreed."""

    def __init__(self, module: Any) -> None:
        with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
            # A plain dict hides the growing tables from wrappers that broadcast or cast a model's buffers.
            self.by_layer_type = {
                layer_type: AscendRotaryEmbedding.from_config(module.config, layer_type=layer_type).eval()
                for layer_type in _layer_types(module)
            }
            self.frequencies = _exact_frequencies(module)
            scratch = _scratch_copy(module, self.frequencies)
            self.form, self.follows_dtype = _matching_form(scratch, copy.deepcopy(self.by_layer_type))
        self.names = [
            name
            for name, x in vars(module).items()
            if not (name.startswith("_") or callable(x) or isinstance(x, (Tensor, PreTrainedConfig)))
            and name != "training"
        ]
        self.settings = copy.deepcopy(self._settings_of(module))
        for table in self.by_layer_type.values():
            table.to_empty(device=next(module.buffers()).device)
        self.follows_length = not all(x.scaling.is_steady(None) for x in self.by_layer_type.values())

    def _settings_of(self, module: Any) -> list[Any]:
        read = [getattr(module.config, name, None) for name in ("rope_parameters", "max_position_embeddings")]
        return read + [getattr(module, name, None) for name in self.names]

    def fits(self, module: Any) -> Tensor | bool:
        """Tell whether the module is unchanged but for moves and casts, as a tensor if values decide it."""
        if self._settings_of(module) != self.settings:
            return False
        same: Tensor | bool = True
        for name, before in self.frequencies.items():
            now = getattr(module, name, None)
            if not isinstance(now, Tensor) or now.shape != before.shape or now.requires_grad:
                return False
            if not now.is_meta:
                if before.device != now.device:  # once, since a CUDA graph cannot capture the copy
                    before = self.frequencies[name] = before.to(now.device)
                same = (now == before.to(now.dtype)).all() & same
        return same

    def rows(self, x: Tensor, positions: Tensor, layer_type: str | None) -> Any:
        """Return the rows in the module's form, or None for a call that only transformers takes."""
        try:
            table = self.by_layer_type[layer_type]
            if table.cos.device != x.device:
                table.to_empty(device=x.device)
            cos, sin = table.cos_sin(positions)
        except (KeyError, ValueError):  # fractions, or the -1 of left padding in `mask.cumsum(-1) - 1`
            return None
        if self.follows_dtype and cos.dtype != x.dtype:
            cos, sin = cos.to(x.dtype), sin.to(x.dtype)
        return self.form(cos, sin)


class RotaryAdapter(nn.Module):
    """This is the first base of a patched rotary module, which keeps its identity and members.

    Its rows come from our tables for as long as nobody edits it, and otherwise from its own `forward`.
    """

    ropewalk_tables: _Tables | None = None

    def forward(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Return cos and sin in the form that the model's layers take. `x` gives the dtype."""
        # A wrapper may still hold this method after `unpatch`, so nothing here may need our class.
        own, tables = own_class(self).forward, getattr(self, "ropewalk_tables", None)
        plain = len(args) + len(kwargs) == 0 or [*kwargs, *("layer_type" for _ in args)] == ["layer_type"]
        same = tables.fits(self) if plain and tables is not None else False
        if tables is None or same is False:
            return own(self, x, position_ids, *args, **kwargs)
        # Under a rule that follows the length, its own `forward` waits for the device as well.
        if same is not True and (
            readable(same) or (tables.follows_length and not torch.compiler.is_compiling())
        ):
            if not same:
                return own(self, x, position_ids, *args, **kwargs)
            same = True
        rows = tables.rows(x, position_ids, args[0] if args else kwargs.get("layer_type"))
        if rows is None:  # on a copy, since what `dynamic` writes to its module would pass for an edit
            frequencies = {name: getattr(self, name) for name in tables.frequencies}
            return own(_scratch_copy(self, frequencies), x, position_ids, *args, **kwargs)
        if same is True:
            return rows
        if tables.follows_length:
            assert_async(torch.as_tensor(same), _EDITED_IN_A_GRAPH)
            return rows
        theirs = own(self, x, position_ids, *args, **kwargs)
        return tree_map(lambda ours, other: ours.where(same, other), rows, theirs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return allocate, (type(self).__bases__,), vars(self)


class RotaryEmbedding(RotaryAdapter):
    """This replaces a model's `rotary_emb`: transformers' module for `config`, with our float32 table.

    It is a ValueError if the model of `config` has no rotary module whose values the table gives.
    """

    def __new__(cls, config: PreTrainedConfig) -> "RotaryEmbedding":
        if not isinstance(config, PreTrainedConfig):
            raise ValueError(f"expected a transformers config, got {type(config).__name__}")
        config, reason = config.get_text_config(), "transformers has no rotary module for it"
        for index, base_class in enumerate(_rotary_classes(config)):
            try:
                module = base_class(config)
                module.ropewalk_tables = _Tables(module)
            except Exception as error:  # the class may be another part's, such as a vision tower's
                reason = reason if index else str(error)
            else:
                swap_class(module, combined(RotaryEmbedding, base_class))
                return module
        raise ValueError(f"cannot make the rotary embedding of a {config.model_type!r} config: {reason}")

    def __init__(self, config: PreTrainedConfig) -> None:
        """`__new__` has done everything, since the class depends on the config."""


def patch_rotaries(model: nn.Module, config_types: Collection[type]) -> None:
    """Give our tables to each rotary module whose values they have. The others stay as they are."""
    modules: list[Any] = list(model.modules())
    for module in modules:
        if isinstance(module, RotaryAdapter) or type(vars(module).get("config")) not in config_types:
            continue
        if _layer_types(module) and not module.state_dict():
            # The comparison runs the model's code, and any failure is a difference.
            with contextlib.suppress(Exception):
                module.ropewalk_tables = _Tables(module)
                swap_class(module, combined(RotaryAdapter, own_class(module)))


def unpatch_rotary(module: nn.Module) -> None:
    """Restore a patched rotary module. A `RotaryEmbedding` is the user's own choice, and stays."""
    if type(module).__base__ is RotaryAdapter:
        vars(module).pop("ropewalk_tables", None)
        swap_class(module, own_class(module))


def _layer_types(module: nn.Module) -> list[str | None]:
    """List the layer types by the buffers, which are named `inv_freq` or `<layer type>_inv_freq`."""
    names = [name for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)]
    return [
        name.removesuffix("inv_freq").removesuffix("_") or None
        for name in names
        if name.endswith("inv_freq") and not name.endswith("original_inv_freq")
    ]


def _rotary_classes(config: PreTrainedConfig) -> list[type]:
    """List the rotary classes in the model's file, preferring those declared to take such a config."""
    for base in type(config).__mro__:
        if base.__module__.startswith("transformers.models."):
            file = base.__module__.replace(".configuration_", ".modeling_")
            if importlib.util.find_spec(file) is None and base in MODEL_MAPPING:  # it runs another's code
                file = MODEL_MAPPING[base].__module__
            code = importlib.import_module(file)
            own = [x for name, x in vars(code).items() if isinstance(x, type) and "RotaryEmbedding" in name]
            declared = [x for x in own if getattr(x.__init__, "__annotations__", {}).get("config") is base]  # type: ignore[misc]
            return declared or [x for x in own if "Vision" not in x.__name__]
    return []


def _exact_frequencies(module: Any) -> dict[str, Tensor]:
    """Copy the module's tensors to the CPU, without the rounding of a cast to 16 bits."""
    tensors = {name: x for name, x in vars(module).items() if isinstance(x, Tensor) and not x.is_meta}
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        if buffer.is_meta or buffer.dtype != torch.float32:
            exact = type(module)(module.config).get_buffer(name)
            buffer = exact if buffer.is_meta or torch.equal(exact.to(buffer), buffer) else buffer
        tensors[name] = buffer
    return {name: x.detach().to("cpu", copy=True) for name, x in tensors.items()}


def _scratch_copy(module: nn.Module, tensors: dict[str, Tensor]) -> nn.Module:
    """Copy the module in its own class, with clones of `tensors`, for a `forward` that writes to it."""
    scratch = object.__new__(own_class(module))
    vars(scratch).update(
        {name: copy.copy(x) if isinstance(x, dict | set) else x for name, x in vars(module).items()}
    )
    for name, tensor in tensors.items():
        setattr(scratch, name, tensor.clone())
    return scratch


def _call(module: nn.Module, x: Tensor, positions: Tensor, layer_type: str | None) -> Any:
    """Call `forward` past the hooks and wrappers, which will stay around our rows too."""
    return type(module).forward(module, x, positions, *(() if layer_type is None else (layer_type,)))


def _samples(original: Any, tables: dict[str | None, Any]) -> Iterator[tuple[Tensor, Any, Any]]:
    """Yield positions, the original's rows and ours, around each length where a rule may switch."""
    x = torch.zeros(1, 1, 1)
    for layer_type, table in tables.items():
        limits = table.max_position_embeddings, table.scaling.steady_length or 2
        # Rising, since transformers' `dynamic` remembers the longest call.
        for last in sorted({1, *(end for limit in limits for end in (limit - 1, limit, 2 * limit))}):
            positions = torch.tensor([[0, 1, last]])
            yield positions, _call(original, x, positions, layer_type), table.cos_sin(positions)
        for axes in (2, 3, 4):
            positions = torch.eye(axes, 5, dtype=torch.long)[:, None]
            try:
                theirs = _call(original, x, positions, layer_type)
            except (RuntimeError, ValueError, IndexError):
                continue
            if theirs[0].shape[:-1] == (1, 5):  # it merges this many axes
                yield positions[0], theirs, table.cos_sin(positions)


def _matching_form(original: Any, tables: dict[str | None, Any]) -> tuple[Form, bool]:
    """Return the form of the original's rows, and whether they take the hidden states' dtype."""
    samples = list(_samples(original, tables))
    for form in _FORMS:
        if samples and all(_same(form(*ours), theirs, positions) for positions, theirs, ours in samples):
            rows = _call(original, torch.zeros(1, 1, 1).bfloat16(), samples[0][0], next(iter(tables)))
            return form, rows[0].dtype == torch.bfloat16
    raise ValueError(f"{type(original).__name__} gives other values than its config describes")


def _same(ours: Any, theirs: Any, positions: Tensor) -> bool:
    """Compare rows. Position 1 shows a frequency to every digit; later, rounding grows with the angle."""
    if isinstance(ours, Tensor) != isinstance(theirs, Tensor):
        return False
    if isinstance(ours, Tensor):
        ours, theirs = (ours.real, ours.imag), (theirs.real, theirs.imag)
    slack = 1e-6 * (positions[..., None] - 1).clamp(min=0)
    return len(ours) == len(theirs) and all(
        a.shape == b.shape and bool(((a - b).abs() <= 1e-5 * b.abs() + slack).all())
        for a, b in zip(ours, theirs, strict=True)
    )
