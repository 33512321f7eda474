"""This module sends the calls of vLLM's rotary classes through `AscendRotaryEmbedding`.

vLLM's registry of replacements cannot serve. It takes one class for each name, vllm-ascend claims the
names after plugins have loaded, and the LongRoPE class never looks there. So whichever class vLLM is about
to build gets `ThroughOurs` as a further base, and keeps its constructor and tables for the code that reads
them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from vllm.logger import init_logger
from vllm.model_executor.custom_op import maybe_get_oot_by_class
from vllm.model_executor.layers import rotary_embedding as theirs

from layers.rotary.ascend import AscendRotaryEmbedding
from layers.rotary.cos_sin_cache import is_cast_of

logger = init_logger("vllm.ropewalk")  # vLLM prints the loggers under its own name

Settings = dict[str, Any]  # keyword arguments of AscendRotaryEmbedding


def _default(module: Any) -> Settings:
    return {}


def _linear(module: Any) -> Settings:
    if len(module.scaling_factors) != 1:
        raise ValueError(f"linear scaling takes one factor, got {module.scaling_factors}")
    return {"scaling": {"rope_type": "linear", "factor": module.scaling_factors[0]}}


def _dynamic(module: Any) -> Settings:
    return {
        "scaling": {"rope_type": "dynamic", "factor": module.scaling_factor},
        "max_position_embeddings": module.max_trained_positions,
        "fixed_length": module.max_position_embeddings,
    }


def _dynamic_alpha(module: Any) -> Settings:
    return {"scaling": {"rope_type": "dynamic", "alpha": module.scaling_alpha}}


def _yarn(module: Any) -> Settings:
    scaling = {
        "rope_type": "yarn",
        "factor": module.scaling_factor,
        "beta_fast": module.beta_fast,
        "beta_slow": module.beta_slow,
        "attention_factor": module.mscale,
        "truncate": getattr(module, "truncate", True),  # the DeepSeek class always does
    }
    return {"scaling": scaling}


def _llama3(module: Any) -> Settings:
    scaling = {
        "rope_type": "llama3",
        "factor": module.scaling_factor,
        "low_freq_factor": module.low_freq_factor,
        "high_freq_factor": module.high_freq_factor,
        "original_max_position_embeddings": module.orig_max_position,
    }
    return {"scaling": scaling}


def _longrope(module: Any) -> Settings:
    original, is_long = module.original_max_position_embeddings, module.use_long_rope
    scaling = {
        "rope_type": "longrope",
        "short_factor": module.short_factor,
        "long_factor": module.long_factor,
        "original_max_position_embeddings": original,
        "attention_factor": module.long_mscale if is_long else module.short_mscale,
    }
    return {"scaling": scaling, "fixed_length": original + is_long, "is_neox_style": True}


def _multi_axis(module: Any) -> Settings:
    scaling = {} if module.scaling_factor is None else _yarn(module)["scaling"]
    sections = {"mrope_section": module.mrope_section, "mrope_interleaved": module.mrope_interleaved}
    return {"scaling": scaling | sections}


SETTINGS: dict[type, Callable[[Any], Settings]] = {
    theirs.RotaryEmbedding: _default,
    theirs.LinearScalingRotaryEmbedding: _linear,
    theirs.DynamicNTKScalingRotaryEmbedding: _dynamic,
    theirs.DynamicNTKAlphaRotaryEmbedding: _dynamic_alpha,
    theirs.YaRNScalingRotaryEmbedding: _yarn,
    theirs.DeepseekScalingRotaryEmbedding: _yarn,  # not our DeepSeek class, which regroups the channels
    theirs.Llama3RotaryEmbedding: _llama3,
    theirs.Phi3LongRoPEScaledRotaryEmbedding: _longrope,
    theirs.MRotaryEmbedding: _multi_axis,
}


_READ_IN_EACH_CALL = (
    "head_size", "rotary_dim", "is_neox_style", "cos_sin_cache", "long_short_cos_sin_cache", "use_long_rope",
    "original_max_position_embeddings", "mrope_section", "mrope_interleaved",
)  # fmt: skip


def _is_unchanged(before: Any, value: Any) -> bool:
    """Tell whether the value is unchanged. vLLM itself moves, casts and materializes its table."""
    if isinstance(before, Tensor) and isinstance(value, Tensor):
        return value is before or before.is_meta or is_cast_of(value, before)
    return type(before) is type(value) and before == value


class ThroughOurs(nn.Module):
    """This first base of a vLLM rotary class takes its calls. `ours` is None where it cannot."""

    original: type
    ours: AscendRotaryEmbedding | None
    rope_is_inplace = False  # tells vLLM to use the results, since a compiled call writes no operand

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if self.original is theirs.YaRNScalingRotaryEmbedding:
            kwargs.setdefault("truncate", True)  # vLLM's default, which vllm-ascend's class reverses
        super().__init__(*args, **kwargs)
        try:
            self.ours = _counterpart(self, SETTINGS[self.original](self))
            logger.info_once("ropewalk runs %s", self.original.__name__)
        except ValueError as reason:
            self.ours = None
            logger.warning_once("ropewalk leaves %s to vLLM: %s", self.original.__name__, str(reason))

    def __setattr__(self, name: str, value: Any) -> None:
        """Hand the calls back to vLLM's `forward` when something that it reads is edited."""
        # A graph cannot compare tables, and there only vLLM assigns one, to cast it.
        watched = name in _READ_IN_EACH_CALL and not torch.compiler.is_compiling()
        ours = getattr(self, "ours", None) if watched else None
        before = None if ours is None else getattr(self, name, None)
        super().__setattr__(name, value)
        if ours is not None and not _is_unchanged(before, value):
            self.ours = None
            logger.warning_once(
                "ropewalk leaves %s to vLLM: its %s was assigned", self.original.__name__, name
            )

    def forward(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Rotate by `positions`, `[T]` or `[axes, T]`. An eager call writes the operands in place.

        Calls with further arguments, such as vllm-ascend's `out_dtype`, are left to the class that has them.
        """
        ours = self.ours
        if ours is None or args or kwargs:
            return super().forward(positions, query, key, *args, **kwargs)
        # As a batch of one row, since `[axes, T]` could also be read as `[B, S]`.
        has_axes = bool(ours.scaling.sections) and positions.dim() == 2
        positions = positions[:, None] if has_axes else positions.reshape(1, -1)
        by_head = (1, positions.shape[-1], -1, ours.head_size)
        rotated_query, rotated_key = ours(
            positions,
            query.reshape(by_head),
            None if key is None else key.reshape(by_head),
            inplace=not torch.compiler.is_compiling(),
        )
        return rotated_query.reshape(query.shape), None if key is None else rotated_key.reshape(key.shape)


def _counterpart(module: Any, settings: Settings) -> AscendRotaryEmbedding:
    if getattr(module, "use_mtp", False):
        raise ValueError("with multi-token prediction, vllm-ascend's class gathers positions across ranks")
    table = _table_of(module)
    names = "head_size", "rotary_dim", "max_position_embeddings", "base", "is_neox_style"
    shared = {name: getattr(module, name) for name in names if name not in settings}
    ours = AscendRotaryEmbedding(**shared, **settings, dtype=table.dtype)
    if not table.is_meta:
        _check_same_angles(ours, table)
    return ours


def _table_of(module: Any) -> Tensor:
    """Return vLLM's table, `[positions, rotary_dim]`, cosines and then sines."""
    if not isinstance(module, theirs.Phi3LongRoPEScaledRotaryEmbedding):
        return module.cos_sin_cache
    both, boundary = module.long_short_cos_sin_cache, module.original_max_position_embeddings
    return both[boundary:] if module.use_long_rope else both[:boundary]


def _check_same_angles(ours: AscendRotaryEmbedding, table: Tensor) -> None:
    """Guard against an option that a release of vLLM has and `SETTINGS` does not read."""
    positions = 2 ** torch.arange(len(table).bit_length(), device="cpu") - 1
    positions = positions.to(table.device)
    rows = torch.cat([row[:, : ours.rotary_dim // 2] for row in ours.cos_sin(positions)], dim=-1)
    # The table's own rounding, and that of a float32 frequency, which the position multiplies.
    allowed = 2 * torch.finfo(table.dtype).eps + 1e-6 * (positions[:, None] + 1)
    if ((rows - table[positions]).abs() > allowed).any():
        raise ValueError(f"its table differs from that of {ours}")


@cache
def _combined(original: type, chosen: type) -> type:
    name = f"Ropewalk{chosen.__name__}"
    combined = type(name, (ThroughOurs, chosen), {"original": original, "__module__": __name__})
    globals()[name] = combined  # where pickle looks, when vLLM saves a compiled model
    return combined


def _intercept(original: Any) -> None:
    allocate = original.__new__

    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        # A subclass has rules of its own, so only the class itself is taken.
        return allocate(_combined(cls, maybe_get_oot_by_class(cls)) if cls is original else cls)

    original.__new__ = staticmethod(__new__)


@cache
def install() -> None:
    for original in SETTINGS:
        _intercept(original)
