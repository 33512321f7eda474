"""Generation: a chunked prefill of a padded batch, then one token per row and step."""

import importlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from layers import checks
from models.cache import DecoderCache
from models.decoder import CausalLM
from models.parallel import agree_on
from models.sampling import Sampler

PREFILL_CHUNK = 512  # tokens per row; bounds the activations of a long prompt
_RESERVED_TOKENS = 1024  # of an answer, which may well end long before max_new_tokens


class Step(NamedTuple):
    """One new token of one row. A row's last step has a `finish_reason`, and includes the stop token."""

    row: int
    token: int
    finish_reason: Literal["stop", "length"] | None


def stream(
    model: CausalLM,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    stop_token_ids: Collection[int] | None = None,
    cache: DecoderCache | None = None,
    compile: bool = False,
) -> Iterator[Step]:
    """Yields new tokens as they are chosen; greedily unless `temperature` is above 0.

    Args:
        prompts: Lists of token ids, run as one left-padded batch.
        seed: Seeds every row alike, so that a row samples as it would alone.
        stop_token_ids: None takes the checkpoint's, and `()` none.
        cache: Continued by the prompts. It ends up holding all but each row's last new token.
        compile: Decodes as one graph. A cache that is passed in must then have a `max_length`.
    """
    rows = _checked_prompts(prompts, model.config.vocab_size)
    checks.integer("max_new_tokens", max_new_tokens, 0)
    sampler = Sampler(rows, temperature, top_k, top_p, repetition_penalty, seed)
    if stop_token_ids is not None and not isinstance(stop_token_ids, Collection):
        raise ValueError(f"stop_token_ids must be a list of token ids, got {stop_token_ids!r}")
    stop_ids = model.stop_token_ids if stop_token_ids is None else stop_token_ids
    stops = {checks.integer("a stop token id", token, 0) for token in stop_ids}
    if not rows or max_new_tokens == 0:
        return iter(())
    width = max(map(len, rows))
    if cache is None:
        # A power of two, so that prompts of similar lengths share a graph.
        cache = model.new_cache(max_length=1 << (width + max_new_tokens).bit_length() if compile else None)
    model._check_cache(cache, len(rows), width)
    if compile and cache._layers[0]._max_length is None:
        raise ValueError("compile=True needs a cache of fixed size: make it with new_cache(max_length=...)")
    return _steps(
        model, rows, cache, sampler, stops, max_new_tokens, _compiled(model) if compile else _decode
    )


def generate(
    model: CausalLM,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    stop_token_ids: Collection[int] | None = None,
    cache: DecoderCache | None = None,
    compile: bool = False,
) -> list[list[int]]:
    """Each row's new tokens. See `stream`."""
    steps = stream(
        model,
        prompts,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop_token_ids=stop_token_ids,
        cache=cache,
        compile=compile,
    )
    tokens: list[list[int]] = [[] for _ in prompts]
    for step in steps:
        tokens[step.row].append(step.token)
    return tokens


def _checked_prompts(prompts: Sequence[Sequence[int]], vocab_size: int) -> list[list[int]]:
    if not isinstance(prompts, list | tuple):
        raise ValueError(f"prompts must be a list of token-id lists, got {checks.describe(prompts)}")
    for row, prompt in enumerate(prompts):
        if not isinstance(prompt, list | tuple) or not prompt:
            raise ValueError(f"prompt {row} must be a list of at least one token id, got {prompt!r:.60}")
    return [
        [checks.integer("a token id", token, 0, vocab_size - 1) for token in prompt] for prompt in prompts
    ]


Decode = Callable[[CausalLM, Tensor, Tensor | None, DecoderCache], Tensor]


def _last_logits(model: CausalLM, tokens: Tensor, mask: Tensor | None, cache: DecoderCache) -> Tensor:
    return model(tokens, attention_mask=mask, cache=cache, logits_to_keep=1)[:, 0]


_decode: Decode = torch.inference_mode()(_last_logits)


def _compiled(model: CausalLM) -> Decode:
    backend = "inductor"
    if model.device.type == "npu":
        importlib.import_module("torch_npu")  # it ships TorchAir
        torchair = importlib.import_module("torchair")
        backend = torchair.get_npu_backend(compiler_config=torchair.CompilerConfig())
    # Every model, batch size and cache size in the process adds graphs to this one function.
    graph = torch.compile(_last_logits, backend=backend, fullgraph=True, recompile_limit=256)  # type: ignore[call-overload]
    return torch.no_grad()(graph)


def _prefill(model: CausalLM, rows: list[list[int]], cache: DecoderCache) -> Tensor:
    width, shortest = max(map(len, rows)), min(map(len, rows))
    tokens = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=model.device)
    starts = torch.tensor([[width - len(row)] for row in rows], device=model.device)
    real = torch.arange(width, device=model.device) >= starts
    # A rule that follows the length has to see the whole prompt at once.
    whole = not model.model.rotary_emb.scaling.is_steady(cache.length + width - 1)
    chunk = width if whole else PREFILL_CHUNK
    for start in range(0, width, chunk):
        mask = real[:, start : start + chunk] if start < width - shortest else None
        logits = _decode(model, tokens[:, start : start + chunk], mask, cache)
    return logits


def _steps(
    model: CausalLM,
    rows: list[list[int]],
    cache: DecoderCache,
    sampler: Sampler,
    stops: set[int],
    max_new_tokens: int,
    decode: Decode,
) -> Iterator[Step]:
    running, device = [True] * len(rows), model.device
    cache._expect(max(map(len, rows)) + min(max_new_tokens, _RESERVED_TOKENS))
    logits = _prefill(model, rows, cache)
    for count in range(1, max_new_tokens + 1):
        tokens = agree_on(sampler.choose(logits), model).tolist()
        sampler.record(tokens)
        for row, token in enumerate(tokens):
            if running[row]:
                running[row] = token not in stops and count < max_new_tokens
                yield Step(row, token, None if running[row] else "stop" if token in stops else "length")
        if not any(running):
            return
        mask = None if all(running) else torch.tensor(running, device=device)[:, None]
        logits = decode(model, torch.tensor(tokens, device=device)[:, None], mask, cache)
