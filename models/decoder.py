"""What every decoder shares: the embedding, pre-norm residual layers, positions and the output head."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from layers import checks
from layers.cache.batch import LayerCache
from layers.cache.ledger import Step
from layers.fusion import transparent
from layers.linear import Linear
from layers.norm import RMSNorm
from layers.rotary.angles import Angles
from layers.rotary.table import RotaryBase
from layers.tracing import readable
from models.cache import DecoderCache
from models.replay import Replayer


class Planned(NamedTuple):
    """A step of a `DecoderCache`, which whoever planned it will commit."""

    step: Step
    replayer: Replayer


class Options(NamedTuple):
    """The choices of `load` that shape a decoder, beside its config."""

    rotary: type[RotaryBase]
    backend: str | None = None
    window: int | None = None
    keep_first: int = 0

    def window_within(self, own: int | None) -> int | None:
        """A layer that the config gives a shorter window keeps it."""
        return min((window for window in (own, self.window) if window is not None), default=None)


@transparent
class DecoderLayer(nn.Module):
    def __init__(self, config: Any, options: Options, self_attn: Any, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, options.backend)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, options.backend)
        self.mlp = mlp
        self.window: int | None = self_attn.attention.window

    def forward(
        self, hidden: Tensor, angles: Angles, cache: LayerCache | None, mask: Tensor | None
    ) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), angles, cache, mask)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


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
        self, input_ids: Tensor, positions: Tensor, cache: Planned | None, mask: Tensor | None
    ) -> Tensor:
        """`[B, S]` token ids to normalized hidden states. A planned step has its mask in it already."""
        hidden = self.embed_tokens(input_ids)
        hidden = hidden.to(self.activation_dtype(hidden))
        # Only the angles for kept tokens depend on a layer's window.
        kinds: list[int | None] = list(dict.fromkeys(self.windows)) if self.keep_first else [None]
        angles = [Angles.gather(self.rotary_emb, positions, kind, self.keep_first) for kind in kinds]

        def run_layers(hidden: Tensor, angles: list[Angles]) -> Tensor:
            for index, (layer, window) in enumerate(zip(self.layers, self.windows, strict=True)):
                own = angles[kinds.index(window) if self.keep_first else 0]
                hidden = layer(hidden, own, None if cache is None else cache.step.layer(index), mask)
            return hidden

        if cache is None or torch.compiler.is_compiling():
            return self.norm(run_layers(hidden, angles))
        return self.norm(
            cache.replayer.run([self.layers, self.rotary_emb], cache.step, hidden, angles, run_layers)
        )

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
        self.cache_dtype: torch.dtype | None = None
        self.process_group: Any = None

    def new_cache(
        self, *, rollback: int = 0, max_length: int | None = None, dtype: torch.dtype | None = None
    ) -> DecoderCache:
        """See `SlidingWindowAttention.new_cache`. `dtype` defaults to the `cache_dtype` given to `load`."""
        options = {"rollback": rollback, "max_length": max_length}
        if (dtype := dtype or self.cache_dtype) is not None:  # a user's own layer may not know the argument
            options["dtype"] = dtype  # type: ignore[assignment]
        # The outermost module that makes a cache, since a user may have wrapped the attention block.
        makers: list[Any] = [
            next(m for m in layer.modules() if hasattr(m, "new_cache")) for layer in self.model.layers
        ]
        return DecoderCache([block.new_cache(**options) for block in makers])

    def forward(
        self,
        input_ids: Tensor,
        *,
        attention_mask: Tensor | None = None,
        cache: DecoderCache | Planned | None = None,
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
        if isinstance(cache, Planned):
            return self._logits(input_ids, cache, logits_to_keep)
        if cache is None:
            hidden = self.model(input_ids.long(), _positions(input_ids, mask), None, mask)
            return self.lm_head(hidden[:, -logits_to_keep:])
        check_cache(cache, self)
        step = cache.ledger.plan(input_ids, mask, positions=True)
        logits = self._logits(input_ids, Planned(step, cache.replayer), logits_to_keep)
        cache.ledger.commit(step)
        return logits

    def _logits(self, input_ids: Tensor, planned: Planned, keep: int) -> Tensor:
        hidden = self.model(input_ids.long(), planned.step.positions, planned, None)
        return self.lm_head(planned.step.last_tokens(hidden, keep))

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


def check_cache(cache: DecoderCache, model: CausalLM) -> None:
    if not isinstance(cache, DecoderCache):
        raise ValueError(f"cache must come from this model's new_cache(), got {type(cache).__name__}")
    held, needed = len(cache.ledger.layers), len(model.model.layers)
    if held != needed:
        raise ValueError(f"the cache has {held} layers, but the model has {needed}")


def _positions(input_ids: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None:
        return (mask.cumsum(dim=1) - 1).clamp(min=0)
    # Positions that are known on the host stay there, where the rotary table can check them for free.
    return torch.arange(input_ids.shape[1], device="meta" if input_ids.is_meta else "cpu")[None]
