"""The loaded model and tokenizer, with the settings that the flags give them."""

import argparse

import torch
from torch.distributed.device_mesh import DeviceMesh

import models
from models.adapter import find_adapter
from models.cli.encoder import Encoder, load_tokenizer
from models.cli.output import notes
from models.cli.sampling import sampling_settings
from models.config import read_generation_config
from models.sampling import Sampler
from models.source import Source


class Engine:
    def __init__(self, arguments: argparse.Namespace, mesh: DeviceMesh | None) -> None:
        self.arguments = arguments
        self.model = models.load(
            arguments.model,
            dtype=arguments.dtype and getattr(torch, arguments.dtype),
            device=arguments.device,
            backend=arguments.backend,
            rotary=arguments.rotary,
            rope_scaling=arguments.rope_scaling,
            window=arguments.window,
            keep_first=arguments.keep_first,
            revision=arguments.revision,
            device_mesh=mesh,
            cache_dtype=arguments.cache_dtype and getattr(torch, arguments.cache_dtype),
        )
        self.source = Source(arguments.model, arguments.revision)
        self.adapter = find_adapter(self.source)
        base = self.source if self.adapter is None else self.adapter.base
        self.tokenizer = load_tokenizer(self.source, base, self.model.config)
        self.stop_tokens = {*self.model.stop_token_ids, self.tokenizer.eos_token_id} - {None}
        context = self.model.model.rotary_emb.scaling.context_length
        endless = arguments.window and arguments.window + arguments.keep_first <= context
        self.context = None if endless else context
        self.note = notes()
        self.encoder = Encoder(arguments, self.tokenizer, self.context, self.stop_tokens, self.note)
        stored = read_generation_config(self.source, base) if arguments.sample else {}
        self.sampler = Sampler(**sampling_settings(arguments, stored, self.note))

    def budget(self, prompt_tokens: int) -> int:
        """How many tokens an answer may have before it would outrun the context."""
        wanted = self.arguments.max_new_tokens
        return wanted if self.context is None else min(wanted, self.context - prompt_tokens + 1)
