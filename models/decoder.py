"""What every decoder shares: the embedding, pre-norm residual layers, positions and the output head."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from layers import KVCache, checks
from layers.fusion import is_plain
from layers.linear import GatedMLP, Linear, project
from layers.norm import RMSNorm
from layers.rotary.angles import Angles
from layers.rotary.table import RotaryBase
from layers.tracing import readable
from models.cache import DecoderCache


class Options(NamedTuple):
    """The choices of `load` that shape a decoder, beside its config."""

    rotary: type[RotaryBase]
    backend: str | None = None
    window: int | None = None
    keep_first: int = 0

    def window_within(self, own: int | None) -> int | None:
        """A layer that the config gives a shorter window keeps it."""
        return min((window for window in (own, self.window) if window is not None), default=None)


class DecoderLayer(nn.Module):
    def __init__(self, config: Any, options: Options, self_attn: Any, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, options.backend)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, options.backend)
        self.mlp = mlp
        self.attention_type = type(self_attn)
        self.window: int | None = self_attn.attention.window

    def forward(self, hidden: Tensor, angles: Angles, cache: KVCache | None, mask: Tensor | None) -> Tensor:
        # An unhooked block takes the norm and the residual into its first and last kernels.
        attention, norm = self.self_attn, self.input_layernorm
        if is_plain(attention, self.attention_type):
            hidden = attention.forward(hidden, angles, cache, mask, norm=norm, residual=hidden)
        else:
            hidden = hidden + attention(norm(hidden), angles, cache, mask)
        mlp, norm = self.mlp, self.post_attention_layernorm
        if is_plain(mlp, GatedMLP):
            return mlp.forward(hidden, norm=norm, residual=hidden)
        return hidden + mlp(norm(hidden))


class Decoder(nn.Module):
    def __init__(self, config: Any, options: Options, layers: list[DecoderLayer]) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(layers)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps, options.backend)
        self.rotary_emb = options.rotary.from_config(config, backend=options.backend)
        self.windows = [layer.window for layer in layers]
        self.keep_first = options.keep_first
        self.float32_on_cpu = False  # set for weights that were loaded as stored

    def forward(
        self, input_ids: Tensor, positions: Tensor, cache: DecoderCache | None, mask: Tensor | None
    ) -> Tensor:
        """`[B, S]` token ids to normalized hidden states."""
        hidden = self.embed_tokens(input_ids)
        hidden = hidden.to(self.activation_dtype(hidden))
        # Only the angles for kept tokens depend on a layer's window.
        kinds = self.windows if self.keep_first else [None] * len(self.windows)
        angles = {
            kind: Angles.gather(self.rotary_emb, positions, kind, self.keep_first)
            for kind in dict.fromkeys(kinds)
        }
        caches: Sequence[KVCache | None] = [None] * len(kinds) if cache is None else cache._layers

        def run_layers() -> Tensor:
            output = hidden
            for layer, kind, layer_cache in zip(self.layers, kinds, caches, strict=True):
                output = layer(output, angles[kind], layer_cache, mask)
            return output

        if cache is None or mask is not None or hidden.shape[1] > 1 or not readable(hidden):
            return self.norm(run_layers())
        inputs = [hidden, *(rows for each in angles.values() for rows in each.tensors())]
        return self.norm(cache._replayer.decode(self, cache._layers, inputs, run_layers))

    def activation_dtype(self, embeddings: Tensor) -> torch.dtype:
        widen = self.float32_on_cpu and embeddings.is_cpu
        return torch.promote_types(embeddings.dtype, torch.float32) if widen else embeddings.dtype


class CausalLM(nn.Module):
    """A decoder with its output head. Submodules and weights have their checkpoint names."""

    def __init__(self, config: Any, options: Options, layers: list[DecoderLayer]) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config, options, layers)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, False, options.backend)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight
        self.stop_token_ids: tuple[int, ...] = ()
        self._process_group: Any = None

    def new_cache(self, *, rollback: int = 0, max_length: int | None = None) -> DecoderCache:
        """See `SlidingWindowAttention.new_cache`."""
        # The outermost module that makes a cache, since a user may have wrapped the attention block.
        makers: list[Any] = [
            next(m for m in layer.modules() if hasattr(m, "new_cache")) for layer in self.model.layers
        ]
        return DecoderCache([block.new_cache(rollback=rollback, max_length=max_length) for block in makers])

    def forward(
        self,
        input_ids: Tensor,
        *,
        attention_mask: Tensor | None = None,
        cache: DecoderCache | None = None,
        logits_to_keep: int = 0,
    ) -> Tensor:
        """`[B, S]` token ids to logits `[B, S, vocab]`, or to those of the last `logits_to_keep` tokens.

        `attention_mask` is `[B, S]`, true or 1 for a real token of this call. Padding takes no position.
        """
        self._check_tokens(input_ids)
        checks.integer("logits_to_keep", logits_to_keep, 0)
        mask = attention_mask
        if mask is not None:
            mask = checks.token_mask("attention_mask", mask, input_ids.shape, input_ids.device)
        if cache is None:
            return self._logits(input_ids, 0, None, mask, logits_to_keep)
        self._check_cache(cache, *input_ids.shape)
        length = None if torch.compiler.is_compiling() else cache.length
        try:
            logits = self._logits(input_ids, cache._next_position(), cache, mask, logits_to_keep)
        except BaseException:
            if length is not None:
                cache._abandon(length)
            raise
        cache._finish(mask)
        return logits

    def _logits(
        self,
        input_ids: Tensor,
        start: int | Tensor,
        cache: DecoderCache | None,
        mask: Tensor | None,
        keep: int,
    ) -> Tensor:
        if mask is not None:
            positions = (start + mask.cumsum(dim=1) - 1).clamp(min=0)
        else:
            # Positions that are known on the host stay there, where the rotary table can check them for free.
            device = input_ids.device if isinstance(start, Tensor) or input_ids.is_meta else "cpu"
            positions = start + torch.arange(input_ids.shape[1], device=device)[None]
        hidden = self.model(input_ids.long(), positions, cache, mask)
        return project(hidden[:, -keep:], self.lm_head)[0]

    def _check_tokens(self, input_ids: Tensor) -> None:
        checks.integer_tensor("input_ids", input_ids)
        if input_ids.dim() != 2 or input_ids.numel() == 0:
            raise ValueError(f"input_ids must be [B, S] with at least one token, got {list(input_ids.shape)}")
        if input_ids.device != self.device:
            raise ValueError(f"input_ids are on {input_ids.device}, but the model is on {self.device}")
        if readable(input_ids):
            for token in input_ids.aminmax():
                checks.integer("a token id", int(token), 0, self.config.vocab_size - 1)

    def _check_cache(self, cache: DecoderCache, batch: int, tokens: int) -> None:
        if not isinstance(cache, DecoderCache):
            raise ValueError(f"cache must come from this model's new_cache(), got {type(cache).__name__}")
        cache._check_step(batch, tokens, len(self.model.layers))

    @property
    def device(self) -> torch.device:
        return next(self.model.embed_tokens.parameters()).device
