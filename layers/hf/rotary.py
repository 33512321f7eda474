"""Stands in for a transformers model's `rotary_emb`, once a trial has shown that both give the same rows."""

import copy
import importlib.util
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_MAPPING, PreTrainedConfig

from layers.rotary.eager import AscendRotaryEmbedding

Form = Callable[[Tensor, Tensor], Any]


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


class RotaryAdapter(nn.Module):
    """Keeps the original as a child, so that it follows the model's moves until `unpatch`."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        # Some models read settings, such as the config or the layer types, off their rotary module.
        vars(self).update((name, x) for name, x in vars(original).items() if not name.startswith("_"))
        self.original = original
        with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
            # A plain dict hides the growing tables from wrappers that broadcast or cast a model's buffers.
            self.tables = {
                layer_type: AscendRotaryEmbedding.from_config(original.config, layer_type=layer_type).eval()
                for layer_type in _layer_types(original)
            }
            self.form, self.follows_dtype = _matching_form(_trial_copy(original), copy.deepcopy(self.tables))
        for table in self.tables.values():
            table.to_empty(device=next(original.buffers()).device)

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        """cos and sin for `position_ids`, in the form that the model's layers take. `x` gives the dtype."""
        try:
            table = self.tables[layer_type]
            if table.cos.device != x.device:
                table.to_empty(device=x.device)
            cos, sin = table.cos_sin(position_ids)
        except (KeyError, ValueError):
            # transformers also takes fractions, and the -1 that `mask.cumsum(-1) - 1` gives to left padding.
            return _call(self.original.to(x.device), x, position_ids, layer_type)
        if self.follows_dtype and cos.dtype != x.dtype:
            cos, sin = cos.to(x.dtype), sin.to(x.dtype)
        return self.form(cos, sin)


class RotaryEmbedding(RotaryAdapter):
    """Our float32 table behind the call of transformers' own module, for `model.model.rotary_emb = ...`.

    It is a ValueError if the model of `config` has no rotary module whose values the table gives.
    """

    def __init__(self, config: PreTrainedConfig) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise ValueError(f"expected a transformers config, got {type(config).__name__}")
        config, reason = config.get_text_config(), "transformers has no rotary module for it"
        for index, kind in enumerate(_rotary_classes(config)):
            try:
                super().__init__(kind(config))
                return
            except Exception as error:  # the class may be another part's, such as a vision tower's
                reason = reason if index else str(error)
        raise ValueError(f"cannot make the rotary embedding of a {config.model_type!r} config: {reason}")


def replacements(model: nn.Module, config_types: Collection[type]) -> list[tuple[nn.Module, str, nn.Module]]:
    """The parent, name and stand-in of each rotary module that can do with one. The others stay."""
    adapters: dict[nn.Module, nn.Module | None] = {}
    found = []
    for parent in model.modules():
        for name, child in () if isinstance(parent, RotaryAdapter) else parent.named_children():
            if type(vars(child).get("config")) in config_types and _is_plain_rotary(child):
                if child not in adapters:
                    try:
                        adapters[child] = RotaryAdapter(child)
                    except Exception:  # the trial runs the model's code, and any failure is a difference
                        adapters[child] = None
                if (adapter := adapters[child]) is not None:
                    found.append((parent, name, adapter))
    return found


def _layer_types(module: nn.Module) -> list[str | None]:
    """transformers names the frequencies `inv_freq`, or `<layer type>_inv_freq`."""
    names = [name for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)]
    return [
        name.removesuffix("inv_freq").removesuffix("_") or None
        for name in names
        if name.endswith("inv_freq") and not name.endswith("original_inv_freq")
    ]


def _is_plain_rotary(module: nn.Module) -> bool:
    """Whether nothing would be lost with it: no weights, and no hook of a user's."""
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return bool(_layer_types(module)) and not hooked and not module.state_dict()


def _rotary_classes(config: PreTrainedConfig) -> list[type]:
    """Those in the file of the config's model, the ones that are declared to take such a config first."""
    for base in type(config).__mro__:
        if base.__module__.startswith("transformers.models."):
            file = base.__module__.replace(".configuration_", ".modeling_")
            if importlib.util.find_spec(file) is None and base in MODEL_MAPPING:  # it runs another's code
                file = MODEL_MAPPING[base].__module__
            code = importlib.import_module(file)
            kinds = [x for name, x in vars(code).items() if isinstance(x, type) and "RotaryEmbedding" in name]
            declared = [x for x in kinds if getattr(x.__init__, "__annotations__", {}).get("config") is base]  # type: ignore[misc]
            return declared or [x for x in kinds if "Vision" not in x.__name__]
    return []


def _trial_copy(original: Any) -> nn.Module:
    """The module as it is now, but on the CPU, and without the rounding of a cast to 16 bits."""
    trial = copy.deepcopy(original)
    for name, buffer in original.named_buffers(recurse=False, remove_duplicate=False):
        if buffer.is_meta or buffer.dtype != torch.float32:
            exact = type(original)(original.config).get_buffer(name)
            buffer = exact if buffer.is_meta or torch.equal(exact.to(buffer), buffer) else buffer
        setattr(trial, name, buffer.to("cpu", copy=True))
    return trial.cpu()


def _call(module: nn.Module, x: Tensor, positions: Tensor, layer_type: str | None) -> Any:
    return module(x, positions) if layer_type is None else module(x, positions, layer_type)


def _trials(original: Any, tables: dict[str | None, Any]) -> Iterator[tuple[Tensor, Any, Any]]:
    """Positions, the original's rows and ours, on both sides of each length where a rule may switch."""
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
    """The form of the original's rows, and whether they take the hidden states' dtype."""
    trials = list(_trials(original, tables))
    for form in _FORMS:
        if trials and all(_same(form(*ours), theirs, positions) for positions, theirs, ours in trials):
            rows = _call(original, torch.zeros(1, 1, 1).bfloat16(), trials[0][0], next(iter(tables)))
            return form, rows[0].dtype == torch.bfloat16
    raise ValueError(f"{type(original).__name__} gives other values than its config describes")


def _same(ours: Any, theirs: Any, positions: Tensor) -> bool:
    """At position 1 a sine shows its frequency to every digit. Further on, rounding grows with the angle."""
    if isinstance(ours, Tensor) != isinstance(theirs, Tensor):
        return False
    if isinstance(ours, Tensor):
        ours, theirs = (ours.real, ours.imag), (theirs.real, theirs.imag)
    slack = 1e-6 * (positions[..., None] - 1).clamp(min=0)
    return len(ours) == len(theirs) and all(
        a.shape == b.shape and bool(((a - b).abs() <= 1e-5 * b.abs() + slack).all())
        for a, b in zip(ours, theirs, strict=True)
    )
