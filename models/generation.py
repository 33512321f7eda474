"""`stream` and `generate`: checks their arguments, and hands the prompts to a `Scheduler`."""

from collections.abc import Collection, Iterator, Sequence

from layers import checks
from models.cache import DecoderCache
from models.compilation import compiled_decode
from models.decoder import CausalLM, check_cache
from models.sampling import Sampler
from models.scheduler import Request, Scheduler, Step, last_logits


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
    batch_size: int | None = None,
) -> Iterator[Step]:
    """Yields new tokens as they are chosen; greedily unless `temperature` is above 0.

    Args:
        prompts: Lists of token ids, of any lengths.
        seed: Seeds every row alike, so that a row samples as it would alone.
        stop_token_ids: None takes the checkpoint's, and `()` none.
        cache: Continued by the prompts. It ends up holding all but each row's last new token.
        compile: Decodes as one graph. A cache that is passed in must then have a `max_length`.
        batch_size: The most prompts that run at once; the next takes a finished one's place. None is all.
    """
    rows = _checked_prompts(prompts, model.config.vocab_size)
    checks.integer("max_new_tokens", max_new_tokens, 0)
    sampler = Sampler(temperature, top_k, top_p, repetition_penalty, seed)
    if stop_token_ids is not None and not isinstance(stop_token_ids, Collection):
        raise ValueError(f"stop_token_ids must be a list of token ids, got {stop_token_ids!r}")
    stop_ids = model.stop_token_ids if stop_token_ids is None else stop_token_ids
    stops = {checks.integer("a stop token id", token, 0) for token in stop_ids}
    batch_size = len(rows) if batch_size is None else min(checks.integer("batch_size", batch_size), len(rows))
    if not rows or max_new_tokens == 0:
        return iter(())
    if cache is not None:
        check_cache(cache, model)
        cache.ledger.check_step(list(map(len, rows)))
    longest = max(map(len, rows)) + max_new_tokens
    scheduler = scheduler_for(
        model, sampler, stops, cache, len(rows), batch_size, longest if compile else None
    )
    return scheduler.steps(Request(prompt, max_new_tokens) for prompt in rows)


def scheduler_for(
    model: CausalLM, sampler: Sampler, stops: Collection[int], cache: DecoderCache | None, prompts: int,
    batch_size: int, compiled_length: int | None,
) -> Scheduler:  # fmt: skip
    """With a `compiled_length`, which no prompt with its answer exceeds, it decodes as one graph."""
    recycled = cache is None
    if cache is None:
        # A power of two, so that prompts of similar lengths share a graph.
        cache = model.new_cache(max_length=compiled_length and 1 << compiled_length.bit_length())
    if compiled_length and cache.ledger.max_length is None:
        raise ValueError("compile=True needs a cache of fixed size: make it with new_cache(max_length=...)")
    decode = compiled_decode(model.device) if compiled_length else last_logits
    rows = batch_size if recycled else prompts
    return Scheduler(
        model, cache, sampler, stops, rows=rows, batch_size=batch_size, recycled=recycled, decode=decode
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
    batch_size: int | None = None,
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
        batch_size=batch_size,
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
