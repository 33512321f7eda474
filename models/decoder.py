"""What every decoder shares: the embedding, pre-norm residual layers, positions and the output head."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from layers._support import checks
from layers._support.fast_path import is_as_written, replay_safe
from layers._support.torch_state import readable
from layers.cache.manager import Step
from layers.cache.step_metadata import LayerCache
from layers.cache.storage import Needs
from layers.linear import Linear
from layers.norm import RMSNorm
from layers.rotary.angles import Angles
from layers.rotary.base import RotaryBase
from models.cache import DecoderCache
from models.replay.replayer import Shared


class Planned(NamedTuple):
    """A step of a `DecoderCache`, which whoever planned it will commit."""

    step: Step
    cache: DecoderCache

    @property
    def length(self) -> int:
        return self.cache.length


class Options(NamedTuple):
    """The choices of `load` that shape a decoder, beside its config."""

    rotary: type[RotaryBase]
    backend: str | None = None
    window: int | None = None
    keep_first: int = 0

    def window_within(self, own: int | None) -> int | None:
        """A layer that the config gives a shorter window keeps it."""
        return min((window for window in (own, self.window) if window is not None), default=None)

    def refuse_window(self, reason: str) -> None:
        for name, value in (("window", self.window), ("keep_first", self.keep_first)):
            if value:
                raise ValueError(f"{name}={value} has no meaning for this model: {reason}")

    def norm(self, config: Any) -> RMSNorm:
        """Of the hidden states."""
        return RMSNorm(config.hidden_size, config.rms_norm_eps, self.backend)


@replay_safe
class DecoderLayer(nn.Module):
    def __init__(self, config: Any, options: Options, self_attn: Any, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = options.norm(config)
        self.self_attn = self_attn
        self.post_attention_layernorm = options.norm(config)
        self.mlp = mlp
        self.window: int | None = self_attn.attention.window

    def forward(
        self, hidden: Tensor, angles: Angles, cache: LayerCache | None, mask: Tensor | None
    ) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), angles, cache, mask)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class Decoder(nn.Module):
    """Each layer has a `window`, and is called with the hidden states, its context, its cache and a mask.

    Args:
        takes_masks: If false, the layers never get one: padding is taken out before them.
        rotary_block: Which of the config's `rope_parameters`, where it has several.
    """

    def __init__(
        self, config: Any, options: Options, layers: Sequence[Any], norm: nn.Module | None, *,
        takes_masks: bool = True, rotary_block: str | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(layers)
        self.norm = norm
        self.rotary_emb = options.rotary.from_config(config, layer_type=rotary_block, backend=options.backend)
        self.windows: list[int | None] = [layer.window for layer in layers]
        self.keep_first, self.takes_masks = options.keep_first, takes_masks
        # Layers of one kind share a context. Only the angles for kept tokens depend on a layer's window.
        self.kinds = [window if self.keep_first else None for window in self.windows]
        self.streams: int | None = None  # if the residual is several, `[B, S, streams, hidden_size]`
        self.float32_on_cpu = False  # set for weights that were loaded as stored

    def forward(
        self, input_ids: Tensor, positions: Tensor, cache: Planned | None, mask: Tensor | None
    ) -> Tensor:
        """`[B, S]` token ids to normalized hidden states. A planned step has its mask in it already."""
        hidden = self.embed_tokens(input_ids)
        hidden = hidden.to(self.activation_dtype(hidden))
        if self.streams is not None:
            hidden = hidden[:, :, None].repeat(1, 1, self.streams, 1)
        kinds, step = list(dict.fromkeys(self.kinds)), None if cache is None else cache.step
        contexts = [self.context(kind, input_ids, positions, step) for kind in kinds]

        def run_layers(hidden: Tensor, contexts: list[Shared]) -> Tensor:
            for index, (layer, kind) in enumerate(zip(self.layers, self.kinds, strict=True)):
                own = None if step is None else step.layer(index)
                hidden = layer(hidden, contexts[kinds.index(kind)], own, mask)
            return hidden

        if cache is None or torch.compiler.is_compiling():
            return self.finish(run_layers(hidden, contexts))
        roots = [self.layers, *self.rotaries()]
        return self.finish(cache.cache.replayer.run(roots, cache.step, hidden, contexts, run_layers))

    def context(self, kind: int | None, token_ids: Tensor, positions: Tensor, step: Step | None) -> Shared:
        following = None if step is None else step.following
        return Angles.gather(self.rotary_emb, positions, kind, self.keep_first, following)

    def finish(self, hidden: Tensor) -> Tensor:
        return hidden if self.norm is None else self.norm(hidden)

    def rotaries(self) -> list[Any]:
        return [module for name, module in self.named_children() if name.endswith("rotary_emb")]

    def check_steady(self) -> None:
        """For a model that pools keys."""
        for rotary in self.rotaries():
            if rotary.scaling.steady_length is not None:
                raise ValueError(
                    f"the rope_type {rotary.scaling.rope_type!r} follows the length of each call, but this model "
                    "pools keys across calls; use a rule such as 'yarn'"
                )

    def activation_dtype(self, embeddings: Tensor) -> torch.dtype:
        widen = self.float32_on_cpu and embeddings.is_cpu
        return torch.promote_types(embeddings.dtype, torch.float32) if widen else embeddings.dtype


class CausalLM(nn.Module):
    """A decoder with its output head. Submodules and weights have their checkpoint names."""

    def __init__(self, config: Any, options: Options, model: Decoder) -> None:
        super().__init__()
        self.config, self.model = config, model
        self.lm_head = Linear(config.hidden_size, config.vocab_size, False, options.backend)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight
        self.stop_token_ids: tuple[int, ...] = ()
        self.cache_dtype: torch.dtype | None = None
        self.process_group: Any = None
        self.cache_forms = self.new_cache().manager.forms  # to know a cache of another family by

    def new_cache(
        self, *, rollback: int = 0, max_length: int | None = None, dtype: torch.dtype | None = None
    ) -> DecoderCache:
        """See `SlidingWindowAttention.new_cache`. `dtype` defaults to the `cache_dtype` given to `load`."""
        checks.one_of("dtype", dtype, (None, *checks.FLOAT_DTYPES))
        needs = [needs_of(layer, dtype or self.cache_dtype) for layer in self.model.layers]
        return DecoderCache(needs, rollback, max_length)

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
            if mask is not None:
                raise ValueError(
                    "this step of `stream` is planned without padding, and takes no attention_mask"
                )
            return self._logits(input_ids, cache, logits_to_keep)
        if cache is not None:
            check_cache(cache, self)
        if mask is not None and not self.model.takes_masks:
            if cache is None:
                return self._logits_padded_at_the_end(input_ids, mask, logits_to_keep)
            if not mask.all():
                return self._logits_unpadded(input_ids, mask, cache, logits_to_keep)
            mask = None
        if cache is None:
            hidden = self.model(input_ids.long(), _positions(input_ids, mask), None, mask)
            return self.lm_head(hidden[:, -logits_to_keep:])
        step = cache.manager.plan(input_ids, mask, positions=True)
        logits = self._logits(input_ids, Planned(step, cache), logits_to_keep)
        cache.manager.commit(step)
        return logits

    def _logits(self, input_ids: Tensor, planned: Planned, keep: int) -> Tensor:
        hidden = self.model(input_ids.long(), planned.step.positions, planned, None)
        return self._project(planned.step.last_tokens(hidden, keep), planned.cache)

    def _project(self, hidden: Tensor, cache: DecoderCache) -> Tensor:
        """The output head. Under `stream` a logit that overflowed becomes NaN, which the sampler refuses.

        An infinity is then left to the hooks, as their way to force a token. One from a head that has been
        hooked or replaced is taken as such, unless it is in float16.
        """
        logits = self.lm_head(hidden)
        if cache.in_stream and (logits.dtype == torch.float16 or is_as_written(self.lm_head)):
            return logits.where(logits != torch.inf, torch.nan)
        return logits

    def _logits_padded_at_the_end(self, input_ids: Tensor, mask: Tensor, keep: int) -> Tensor:
        """Padding that is moved behind a row's real tokens cannot reach them, and so needs no mask."""
        tokens = input_ids.long().gather(1, (~mask).byte().argsort(dim=1, stable=True))
        hidden = self.model(tokens, _positions(tokens, None), None, None)
        return self.lm_head(hidden.take_along_dim(_positions(tokens, mask)[:, -keep:, None], dim=1))

    def _logits_unpadded(self, input_ids: Tensor, mask: Tensor, cache: DecoderCache, keep: int) -> Tensor:
        """The real tokens alone make the step. Padding gets the logits of a zero hidden state."""
        tokens, step = cache.manager.plan_unpadded(input_ids.long(), mask)
        dtype = self.model.activation_dtype(next(self.model.embed_tokens.parameters()))
        hidden = mask.new_zeros((*mask.shape, self.config.hidden_size), dtype=dtype)
        if step.batches:
            hidden[mask] = (
                self.model(tokens, step.positions, Planned(step, cache), None).flatten(0, 1).to(dtype)
            )
        logits = self._project(hidden[:, -keep:], cache)
        cache.manager.commit(step)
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


def needs_of(module: nn.Module, dtype: torch.dtype | None) -> Needs:
    """Asks the outermost module that knows, since a user may have wrapped a block."""
    block: Any = next(m for m in module.modules() if hasattr(m, "needs") or hasattr(m, "new_cache"))
    if hasattr(block, "needs"):
        return block.needs(dtype)
    # A user's own layer may not know of a dtype.
    cache = block.new_cache(rollback=0, max_length=None, **({} if dtype is None else {"dtype": dtype}))
    return cache.manager.layers[0]


def check_cache(cache: DecoderCache, model: CausalLM) -> None:
    if not isinstance(cache, DecoderCache):
        raise ValueError(f"cache must come from this model's new_cache(), got {type(cache).__name__}")
    held, needed = len(cache.manager.forms), len(model.model.layers)
    if held != needed:
        raise ValueError(f"the cache has {held} layers, but the model has {needed}")
    if needed == len(model.cache_forms) and cache.manager.forms != model.cache_forms:
        raise ValueError(
            "the cache was made for other kinds of layers; take it from this model's new_cache()"
        )


def _positions(input_ids: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None:
        return (mask.cumsum(dim=1) - 1).clamp(min=0)
    # Positions that are known on the host stay there, where the rotary table can check them for free.
    return torch.arange(input_ids.shape[1], device="meta" if input_ids.is_meta else "cpu")[None]
