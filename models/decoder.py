"""What every decoder shares: the embedding, the loop over the layers, positions and the output head."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from layers._support import checks
from layers._support.fast_path import is_as_written
from layers._support.torch_state import readable
from layers.blocks.mixer import Mixer
from layers.blocks.moe import feed_forward
from layers.blocks.norm import RMSNorm
from layers.cache.planned_step import PlannedStep
from layers.cache.protocol import Cache, OpenStep, open_step
from layers.cached_layer import cache_spec_of, takes_masks
from layers.linear import Linear
from layers.rotary.angles import Angles
from layers.rotary.base import RotaryBase
from models.cache import DecoderCache


class Options(NamedTuple):
    """Holds the choices of `load` that shape a decoder, beside its config."""

    rotary: type[RotaryBase]
    backend: str | None = None
    window: int | None = None
    keep_first: int = 0

    def attention(self, rotary: RotaryBase, own_window: int | None = None) -> dict[str, Any]:
        """Collect the options of an attention block. A layer whose own window is shorter keeps it."""
        window = min((window for window in (own_window, self.window) if window is not None), default=None)
        return {"rotary": rotary, "window": window, "keep_first": self.keep_first, "backend": self.backend}

    def refuse_window(self, reason: str) -> None:
        for name, value in (("window", self.window), ("keep_first", self.keep_first)):
            if value:
                raise ValueError(f"{name}={value} has no meaning for this model: {reason}")

    def rotary_emb(self, config: Any, layer_type: str | None = None) -> RotaryBase:
        return self.rotary.from_config(config, layer_type=layer_type, backend=self.backend)

    def norm(self, config: Any) -> RMSNorm:
        """Build the RMS norm that is applied to the hidden states."""
        return RMSNorm.from_config(config, backend=self.backend)

    def mlp(self, config: Any, index: int) -> nn.Module:
        """Build a layer's `GatedMLP` or `MixtureOfExperts`."""
        return feed_forward(config, index, backend=self.backend)


class Decoder(nn.Module):
    """Embeds the tokens and runs the layers, each as `layer(hidden, angles, cache, token_ids)`.

    Each layer has one block that mixes tokens. `rotaries` names the rotary modules that those blocks share.
    """

    rotary_emb: RotaryBase

    def __init__(
        self, config: Any, layers: Sequence[nn.Module], norm: nn.Module | None, **rotaries: RotaryBase
    ) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        for name, rotary in rotaries.items():  # before the layers, so that `named_modules` gives these names
            self.add_module(name, rotary)
        self.layers = nn.ModuleList(layers)
        self.norm = norm
        mixers = [next(x for x in layer.modules() if isinstance(x, Mixer)) for layer in layers]
        self.windows: list[int | None] = [getattr(mixer, "window", None) for mixer in mixers]
        self.takes_masks, self._rotary_names = takes_masks(self.layers), list(rotaries)
        # Layers with equal keys share their angles. One that does not rotate gets those of the first module.
        names = {rotary: name for name, rotary in rotaries.items()}
        self._angle_keys = [
            (names.get(getattr(mixer, "rotary", None), self._rotary_names[0]), mixer.angle_spec())  # type: ignore[arg-type]
            for mixer in mixers
        ]
        self.streams: int | None = None  # if the residual is several, `[B, S, streams, hidden_size]`
        self.float32_on_cpu = False  # set for weights that were loaded as stored

    def __setattr__(self, name: str, value: Any) -> None:
        """Hand a new rotary module on to the blocks that shared the old one."""
        if name in vars(self).get("_rotary_names", ()):
            for block in [x for x in self.layers.modules() if isinstance(x, Mixer)]:
                if getattr(block, "rotary", None) is getattr(self, name):
                    block.rotary = value
        super().__setattr__(name, value)

    def forward(self, input_ids: Tensor, step: OpenStep) -> Tensor:
        """Map `[B, S]` token ids to normalized hidden states."""
        hidden = self.embed_tokens(input_ids)
        hidden = hidden.to(self.activation_dtype(hidden))
        if self.streams is not None:
            hidden = hidden[:, :, None].repeat(1, 1, self.streams, 1)
        keys = list(dict.fromkeys(self._angle_keys))
        angles = [Angles.gather(getattr(self, name), spec, input_ids, step) for name, spec in keys]

        def run_layers(hidden: Tensor, token_ids: Tensor, angles: list[Angles]) -> Tensor:
            for index, (layer, key) in enumerate(zip(self.layers, self._angle_keys, strict=True)):
                hidden = layer(hidden, angles[keys.index(key)], step[str(index)], token_ids)
            return hidden

        if torch.compiler.is_compiling() or not (
            isinstance(step, PlannedStep) and isinstance(step.owner, DecoderCache)
        ):
            return self.finish(run_layers(hidden, input_ids, angles))
        if not input_ids.is_cpu and input_ids.shape[1] == 1:
            self.prepare_decode(input_ids, step)
        roots = [self.layers, *self.rotaries()]
        return self.finish(step.owner.replayer.run(roots, step.plan, hidden, input_ids, angles, run_layers))

    def prepare_decode(self, input_ids: Tensor, step: PlannedStep) -> None:
        """Do any part of a decode step that needs the host, so that no layer and no graph waits for it."""

    def finish(self, hidden: Tensor) -> Tensor:
        return hidden if self.norm is None else self.norm(hidden)

    def rotaries(self) -> list[Any]:
        return [getattr(self, name) for name in self._rotary_names]

    def activation_dtype(self, embeddings: Tensor) -> torch.dtype:
        widen = self.float32_on_cpu and embeddings.is_cpu
        return torch.promote_types(embeddings.dtype, torch.float32) if widen else embeddings.dtype


class CausalLM(nn.Module):
    """Joins a decoder to its output head. Submodules and weights have their checkpoint names."""

    def __init__(self, config: Any, options: Options, model: Decoder) -> None:
        super().__init__()
        self.config, self.model = config, model
        self.lm_head = Linear(config.hidden_size, config.vocab_size, False, options.backend)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight
        self.stop_token_ids: tuple[int, ...] = ()
        self.cache_dtype: torch.dtype | None = None
        self.process_group: Any = None
        self.writer: Callable[[CausalLM, str | os.PathLike[str]], None] | None = None  # set by the loaders
        self._storage_names = self.new_cache().manager.names  # to know a cache of another family by

    def new_cache(
        self, *, rollback: int = 0, max_length: int | None = None, dtype: torch.dtype | None = None
    ) -> DecoderCache:
        """Build an empty cache for all layers. `dtype` defaults to the `cache_dtype` given to `load`."""
        spec = {str(index): cache_spec_of(layer) for index, layer in enumerate(self.model.layers)}
        return DecoderCache(spec, rollback, max_length, self.cache_dtype if dtype is None else dtype)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a checkpoint that `load` and transformers both open, in place of any that `folder` holds."""
        if self.writer is None:
            raise ValueError("only a model from models.load or models.from_config can be saved")
        self.writer(self, folder)

    def check_cache(self, cache: object) -> None:
        if not isinstance(cache, DecoderCache):
            raise ValueError(f"cache must come from this model's new_cache(), got {type(cache).__name__}")
        names, needed = cache.manager.names, len(self.model.layers)
        if len(names) != needed:
            raise ValueError(f"the cache has {len(names)} layers, but the model has {needed}")
        if needed == len(self._storage_names) and names != self._storage_names:
            raise ValueError("the cache was made for other layers; take it from this model's new_cache()")

    def forward(
        self,
        input_ids: Tensor,
        *,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        logits_to_keep: int = 0,
    ) -> Tensor:
        """Map `[B, S]` token ids to logits `[B, S, vocab]`, or to those of the last `logits_to_keep` tokens.

        `attention_mask` is `[B, S]`, true or 1 for a real token of this call. Padding takes no position.
        """
        self._check_tokens(input_ids)
        checks.integer("logits_to_keep", logits_to_keep, 0)
        owner = cache.owner if isinstance(cache, OpenStep) else cache
        if owner is not None:
            self.check_cache(owner)
        unpad = not self.model.takes_masks
        with open_step(cache, input_ids, attention_mask, unpad=unpad, mask_name="attention_mask") as step:
            tokens = step.padding.remove(input_ids.long())
            hidden = step.padding.restore(self.model(tokens, step))
            logits = self.lm_head(step.last_tokens(hidden, logits_to_keep))
            return (
                self._overflow_as_nan(logits)
                if isinstance(owner, DecoderCache) and owner.in_stream
                else logits
            )

    def _overflow_as_nan(self, logits: Tensor) -> Tensor:
        """Turn a logit that overflowed into NaN, which the sampler refuses.

        An infinity is then left to the hooks, as their way to force a token. One from a head that has been
        hooked or replaced is taken as such, unless it is in float16.
        """
        # Elementwise operators would wake torch's threads, and on a busy machine each waking stalls the step.
        if readable(logits) and (logits.max(dim=-1).values < torch.inf).all():
            return logits
        if logits.dtype == torch.float16 or is_as_written(self.lm_head):
            return logits.where(logits != torch.inf, torch.nan)
        return logits

    def _check_tokens(self, input_ids: Tensor) -> None:
        checks.integer_tensor("input_ids", input_ids)
        if input_ids.dim() != 2 or input_ids.numel() == 0:
            raise ValueError(f"input_ids must be [B, S] with at least one token, got {list(input_ids.shape)}")
        if input_ids.device != self.device:
            raise ValueError(f"input_ids are on {input_ids.device}, but the model is on {self.device}")
        if readable(input_ids):
            for token in input_ids.aminmax():
                checks.integer("a token id", int(token), 0, self.config.vocab_size - 1)

    @property
    def device(self) -> torch.device:
        return next(self.model.embed_tokens.parameters()).device
