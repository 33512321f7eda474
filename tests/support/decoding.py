"""Plain ways to run a decoder, which the generation tests compare with."""

import torch


def in_chunks(model, ids, sizes, mask=None, cache=None):
    cache = cache or model.new_cache()
    masks = [None] * len(sizes) if mask is None else mask.split(sizes, dim=1)
    chunks = zip(ids.split(sizes, dim=1), masks, strict=True)
    return torch.cat([model(chunk, attention_mask=real, cache=cache) for chunk, real in chunks], dim=1)


def greedy(peer, prompt, count, **options):
    return peer.generate(torch.tensor([prompt]), max_new_tokens=count, **options)[0, len(prompt) :].tolist()


def solo(model, text, count, stops):
    """With no cache at all."""
    new = []
    while len(new) < count and not stops & set(new):
        new.append(int(model(torch.tensor([text + new]))[0, -1].argmax()))
    return new


def decode(model, ids, cache):
    return torch.cat([model(token, cache=cache) for token in ids.split(1, dim=1)], dim=1)


def assert_greedy(oracle, prompts, answers, slack):
    """Each token is the oracle's best, but for what rounding can move a logit by."""
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = oracle(torch.tensor([prompt + answer[:-1]]))[0, len(prompt) - 1 :]
        assert (logits.amax(dim=1) - logits[range(len(answer)), answer]).max() <= slack
