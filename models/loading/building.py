"""Checks the options that `load` and `from_config` share, and builds a decoder without memory."""

from typing import Any

import torch

from layers import AscendRotaryEmbedding, TorchairRotaryEmbedding, backends
from layers._support import checks
from layers.rotary.base import RotaryBase
from models.decoder import CausalLM, Options
from models.families import FAMILIES

ROTARIES: dict[str, type[RotaryBase]] = {"ascend": AscendRotaryEmbedding, "torchair": TorchairRotaryEmbedding}


def checked_options(rotary: str, backend: str | None, window: int | None, keep_first: int) -> Options:
    checks.one_of("rotary", rotary, ROTARIES)
    window = None if window is None else checks.integer("window", window)
    return Options(
        ROTARIES[rotary], backends.check_name(backend), window, checks.integer("keep_first", keep_first, 0)
    )


def build_on_meta(config: Any, options: Options) -> CausalLM:
    try:
        with torch.device("meta"):
            model = FAMILIES[config.model_type].build(config, options)
    except TypeError as error:  # transformers lets most settings be null
        unset = ", ".join(name for name, value in vars(config).items() if value is None and name[0] != "_")
        raise ValueError(f"config.json leaves a needed setting null, among {unset}: {error}") from error
    if options.keep_first and not any(model.model.windows):
        raise ValueError(
            f"keep_first={options.keep_first} needs a window, but no layer has one; pass window= too"
        )
    return model


def shapes_of(model: CausalLM) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}
