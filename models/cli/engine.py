"""Holds the model and its tokenizer, with the settings that the flags give them."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

import models
from models.cli.chat_template import read_template
from models.cli.output import notes
from models.cli.prompts import Prompt
from models.cli.sampling_flags import sampling_settings
from models.cli.tokenization import Encoder, load_tokenizer
from models.decoder import CausalLM
from models.families import FAMILIES
from models.generation.sampler import Sampler
from models.generation.speculative.drafter import LOOKUP
from models.loading.config import read_generation_config
from models.loading.loader import check_files
from models.loading.lora import find_origin
from models.loading.source import Source

_WITHOUT_WEIGHTS: dict[str, Any] = {"device": "meta", "quantize": None}


class Engine:
    """Until `read_weights`, the model is on the meta device, so that no refusal waits for a download."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.note = arguments, notes()
        self._options: dict[str, Any] = {
            "dtype": arguments.dtype and getattr(torch, arguments.dtype),
            "device": arguments.device,
            "backend": arguments.backend,
            "rotary": arguments.rotary,
            "rope_scaling": arguments.rope_scaling,
            "window": arguments.window,
            "keep_first": arguments.keep_first,
            "cache_dtype": arguments.cache_dtype and getattr(torch, arguments.cache_dtype),
            "quantize": arguments.quantize,
        }
        template = arguments.chat_template and read_template(arguments.chat_template)
        self.model = self.load(**_WITHOUT_WEIGHTS)
        self.origin = find_origin(Source(arguments.model, arguments.revision), arguments.adapter)
        self.tokenizer = load_tokenizer(self.origin.sources())
        self.tokenizer.chat_template = (
            template or self.tokenizer.chat_template or FAMILIES[self.model.config.model_type].chat_template
        )
        self.draft = arguments.draft if arguments.draft in (None, LOOKUP) else self._checked_draft()
        self.stop_tokens = {*self.model.stop_token_ids, self.tokenizer.eos_token_id} - {None}
        context = self.model.model.rotary_emb.scaling.context_length
        endless = arguments.window and arguments.window + arguments.keep_first <= context
        self.context = None if endless else context
        self.encoder = Encoder(
            arguments, self.tokenizer, self.context, self.model.config.vocab_size, self.stop_tokens, self.note
        )
        if arguments.chat:  # its turns arrive only after the weights
            self.encoder.check(Prompt("a", "the shortest turn"))
        stored = read_generation_config(*self.origin.sources()) if arguments.sample else {}
        self.sampler = Sampler(**sampling_settings(arguments, stored, self.note))

    def read_weights(self, mesh: DeviceMesh | None = None) -> None:
        """Read a draft first: it is small, and a fault in its weights then does not wait for the model's."""
        if isinstance(self.draft, CausalLM):
            if mesh is not None:  # the model may not divide
                self.load(**_WITHOUT_WEIGHTS, device_mesh=mesh)
            check_files(self.origin.base, self.model.config)
            self.draft = self._load_draft()
        self.model = self.load(device_mesh=mesh)

    def load(self, **changes: Any) -> CausalLM:
        """Load the model as the flags say, with `changes` to the arguments of `models.load`."""
        arguments, options = self.arguments, {**self._options, **changes}
        return models.load(arguments.model, revision=arguments.revision, adapter=arguments.adapter, **options)

    def _load_draft(self, **changes: Any) -> CausalLM:
        """Load it whole on each rank: a small model gains little from shards, and may not divide."""
        keep_first = self.arguments.keep_first if self.arguments.window else 0
        with self._naming_the_draft():
            return models.load(self.arguments.draft, **{**self._options, "keep_first": keep_first, **changes})

    def _checked_draft(self) -> CausalLM:
        name, draft = self.arguments.draft, self._load_draft(**_WITHOUT_WEIGHTS)
        with self._naming_the_draft():
            tokenizer = load_tokenizer(find_origin(Source(name, None)).sources())
        # Sister models differ in their added tokens, which at worst costs a few draft tokens.
        own, needed = (
            each.backend_tokenizer.get_vocab(with_added_tokens=False) for each in (tokenizer, self.tokenizer)
        )
        if own != needed:
            other = len(needed.items() - own.items())
            raise ValueError(
                f"--draft {name} has another vocabulary: {len(own):,} tokens, among which {other:,} of the "
                f"model's {len(needed):,} are missing or have other numbers"
            )
        return draft

    @contextlib.contextmanager
    def _naming_the_draft(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError) as error:
            raise ValueError(f"--draft {self.arguments.draft}: {error}") from error

    def budget(self, prompt_tokens: int) -> int:
        """Count the tokens that an answer may have before it would outrun the context."""
        wanted = self.arguments.max_new_tokens
        return wanted if self.context is None else min(wanted, self.context - prompt_tokens + 1)

    def seed(self, number: int) -> int | None:
        """Return the seed of the prompt with this number, counted from 0."""
        seeds = self.arguments.seed or [None]
        return seeds[number if len(seeds) > 1 else 0]
