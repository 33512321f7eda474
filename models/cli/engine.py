"""Holds the loaded model and tokenizer, with the settings that the flags give them."""

import argparse
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

import models
from models.cli.output import notes
from models.cli.sampling_flags import sampling_settings
from models.cli.tokenization import Encoder, load_tokenizer
from models.decoder import CausalLM
from models.generation.sampler import Sampler
from models.generation.speculative.drafter import LOOKUP
from models.loading.config import read_generation_config
from models.loading.lora import find_origin
from models.loading.source import Source


class Engine:
    def __init__(self, arguments: argparse.Namespace, mesh: DeviceMesh | None) -> None:
        self.arguments = arguments
        options: dict[str, Any] = {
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
        self._options = {**options, "revision": arguments.revision, "adapter": arguments.adapter}
        self.model = models.load(arguments.model, device_mesh=mesh, **self._options)
        self.origin = find_origin(Source(arguments.model, arguments.revision), arguments.adapter)
        self.tokenizer = load_tokenizer(self.origin.sources())
        self.draft = arguments.draft if arguments.draft in (None, LOOKUP) else self._load_draft(options)
        self.stop_tokens = {*self.model.stop_token_ids, self.tokenizer.eos_token_id} - {None}
        context = self.model.model.rotary_emb.scaling.context_length
        endless = arguments.window and arguments.window + arguments.keep_first <= context
        self.context = None if endless else context
        self.note = notes()
        self.encoder = Encoder(arguments, self.tokenizer, self.context, self.stop_tokens, self.note)
        stored = read_generation_config(*self.origin.sources()) if arguments.sample else {}
        self.sampler = Sampler(**sampling_settings(arguments, stored, self.note))

    def load_whole(self, **changes: Any) -> CausalLM:
        """Load the model once more, unsharded, with `changes` to the arguments of `load`."""
        return models.load(self.arguments.model, **{**self._options, **changes})

    def _load_draft(self, options: dict[str, Any]) -> CausalLM:
        """Load it whole on each rank: a small model gains little from shards, and may not divide."""
        name, keep_first = self.arguments.draft, options["keep_first"] if options["window"] else 0
        try:
            draft = models.load(name, **{**options, "device": self.model.device, "keep_first": keep_first})
            tokenizer = load_tokenizer(find_origin(Source(name, None)).sources())
        except (ValueError, OSError) as error:
            raise ValueError(f"--draft {name}: {error}") from error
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

    def budget(self, prompt_tokens: int) -> int:
        """Count the tokens that an answer may have before it would outrun the context."""
        wanted = self.arguments.max_new_tokens
        return wanted if self.context is None else min(wanted, self.context - prompt_tokens + 1)
