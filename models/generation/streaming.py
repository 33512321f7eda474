"""`stream` and `generate` check their arguments, and set up a `Scheduler` with its parts."""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from layers._support import checks
from models.cache import DecoderCache
from models.decoder import CausalLM
from models.generation.model_runner import ModelRunner, new_cache
from models.generation.sampler import Sampler
from models.generation.scheduler import Request, Scheduler, Step, expected_length
from models.generation.speculative.drafter import MAX_DRAFT_TOKENS, Drafter, check_draft
from models.generation.speculative.proposers import DraftModel, Lookup

Draft = CausalLM | Literal["lookup"] | None

_MAX_SEED = 2**64 - 1


def stream(
    model: CausalLM,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | Sequence[int] | None = None,
    stop_token_ids: Collection[int] | None = None,
    cache: DecoderCache | None = None,
    compile: bool = False,
    batch_size: int | None = None,
    draft: Draft = None,
) -> Iterator[Step]:
    """Yield new tokens as they are chosen; greedily unless `temperature` is above 0.

    Args:
        prompts: Each is a list of token ids, of any length.
        min_p: Leaves out the tokens whose probability is below this share of the likeliest one's.
        seed: One for each prompt, or one for all, which gives equal prompts equal samples. Either way
            a row samples as it would alone.
        stop_token_ids: None takes the checkpoint's, and `()` none.
        cache: The prompts continue it. It ends up holding all but each row's last new token.
        compile: Decodes as one graph. A cache that is passed in must then have a `max_length`.
        batch_size: Limits how many prompts run at once; the next takes a finished one's place. None is all.
        draft: Proposes tokens, which `model` verifies several to a step, so the same tokens come sooner.
            It is a smaller model with the same vocabulary, or "lookup" to search the text so far.
    """
    rows = _checked_prompts(prompts, model.config.vocab_size)
    checks.integer("max_new_tokens", max_new_tokens, 0)
    sampler = Sampler(temperature, top_k, top_p, min_p, repetition_penalty)
    seeds = _checked_seeds(seed, len(rows))
    if stop_token_ids is not None and not isinstance(stop_token_ids, Collection):
        raise ValueError(f"stop_token_ids must be a list of token ids, got {stop_token_ids!r}")
    stop_ids = model.stop_token_ids if stop_token_ids is None else stop_token_ids
    stops = {checks.integer("a stop token id", token, 0) for token in stop_ids}
    batch_size = len(rows) if batch_size is None else min(checks.integer("batch_size", batch_size), len(rows))
    if draft is not None:
        check_draft(draft, model)
    if not rows or max_new_tokens == 0:
        return iter(())
    if cache is not None:
        model.check_cache(cache)
    length = expected_length(max(map(len, rows)), max_new_tokens) if compile else None
    count = batch_size if cache is None else len(rows)
    drafter = drafter_for(model, draft, sampler, count, length)
    runner = ModelRunner(
        model, cache or new_cache(model, length, MAX_DRAFT_TOKENS if drafter else 0), count, compile
    )
    if cache is not None:
        runner.check_prompts(rows)
    scheduler = Scheduler(
        runner, sampler, stops, batch_size=batch_size, recycled=cache is None, drafter=drafter
    )
    return scheduler.steps(
        Request(row, max_new_tokens, seed=own) for row, own in zip(rows, seeds, strict=True)
    )


def drafter_for(
    model: CausalLM, draft: Draft, sampler: Sampler, rows: int, compiled_length: int | None
) -> Drafter | None:
    if not isinstance(draft, CausalLM):
        return None if draft is None else Drafter(model, Lookup())
    cache = new_cache(draft, compiled_length, MAX_DRAFT_TOKENS, MAX_DRAFT_TOKENS)
    runner = ModelRunner(draft, cache, rows, compiled_length is not None)
    own, whole = (sum(x.numel() for x in each.parameters()) for each in (draft, model))
    return Drafter(model, DraftModel(runner, sampler, model.config.vocab_size, own / whole))


def generate(
    model: CausalLM,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | Sequence[int] | None = None,
    stop_token_ids: Collection[int] | None = None,
    cache: DecoderCache | None = None,
    compile: bool = False,
    batch_size: int | None = None,
    draft: Draft = None,
) -> list[list[int]]:
    """Return each row's new tokens. See `stream`."""
    steps = stream(
        model,
        prompts,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop_token_ids=stop_token_ids,
        cache=cache,
        compile=compile,
        batch_size=batch_size,
        draft=draft,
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


def _checked_seeds(seed: int | Sequence[int] | None, count: int) -> Sequence[int | None]:
    if seed is None:
        return [None] * count
    if not isinstance(seed, list | tuple | range):
        return [checks.integer("seed", seed, 0, _MAX_SEED)] * count
    if len(seed) != count:
        raise ValueError(f"seed must be an integer, or one for each of the {count} prompts, got {len(seed)}")
    return [checks.integer(f"seed {row}", own, 0, _MAX_SEED) for row, own in enumerate(seed)]
