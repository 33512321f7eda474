"""The record in which a family tells the loader all that is particular to it."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from models.decoder import CausalLM, Options
from models.parallel import Splitter

Rescale = Callable[
    [Mapping[str, Any]], dict[str, Any]
]  # from a rotary rule to the one that the user asks for


def _rescale_only_rule(config: Any, rescale: Rescale) -> None:
    config.rope_parameters = rescale(config.rope_parameters)
    config.standardize_rope_params()


class Family(NamedTuple):
    """Describes one family. Only the first two fields have no default.

    Attributes:
        model_types: The `model_type` values of its configs. One that ends in `_text` is the language model of
            a multimodal checkpoint, whose own type lacks that ending.
        build: Builds the decoder from a config.
        min_transformers: The first release of transformers that has its config.
        sizes: The config keys of its own that must be positive integers, if they are given.
        respell_config: Mends the values of `config.json` in place, before transformers reads them.
        partial_rotary: Whether it may rotate only a part of each head.
        rescale_rotary: Applies `load(rope_scaling=)` to a config.
        renames: Regular expressions with their replacements, in order, from its makers' tensor names to ours.
        saved_renames: The same from our names to its makers', where transformers reads only theirs.
        prediction_layers: The model types that may store layers for multi-token prediction after the last.
        transposed_experts: The model types whose stacks of experts may be stored transposed.
        stacked_experts: The model types whose experts transformers reads only as stacks.
        keep_dtype: The endings of the tensor names that `load(dtype=)` leaves as they are stored.
        never_quantize: The endings of the names of the linear layers that `load(quantize=)` leaves.
        splitters: Says for each of its own classes of block how to split one over ranks.
        chat_template: The Jinja template for checkpoints whose tokenizer has none.
    """

    model_types: tuple[str, ...]
    build: Callable[[Any, Options], CausalLM]
    min_transformers: str = "5.5.4"
    sizes: tuple[str, ...] = ()
    respell_config: Callable[[dict[str, Any]], None] = lambda values: None
    partial_rotary: bool = False
    rescale_rotary: Callable[[Any, Rescale], None] = _rescale_only_rule
    renames: tuple[tuple[str, str], ...] = ()
    saved_renames: tuple[tuple[str, str], ...] = ()
    prediction_layers: tuple[str, ...] = ()
    transposed_experts: tuple[str, ...] = ()
    stacked_experts: tuple[str, ...] = ()
    keep_dtype: tuple[str, ...] = ()
    never_quantize: tuple[str, ...] = ()
    splitters: Mapping[type, Splitter] = MappingProxyType({})
    chat_template: str | None = None
