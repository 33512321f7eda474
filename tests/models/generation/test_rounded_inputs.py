"""Whole models run on the CPU's integer products."""

import torch

import models

MANY = 70  # rows, for which every set that can rounds to int16


def test_a_replayed_step_follows_the_precision(saved):
    model, ids = models.load(saved("llama")[1]), torch.randint(20, (MANY, 1))
    cache = model.new_cache()

    def step(precision):
        torch.set_float32_matmul_precision(precision)
        logits = model(ids, cache=cache)
        cache.rewind(1)
        return logits

    model(ids, cache=cache)
    unrounded, rounded = step("highest"), step("high")
    for precision, expected in (("high", rounded), ("highest", unrounded), ("high", rounded)):
        replays = cache.replayer.replays
        assert all(torch.equal(step(precision), expected) for _ in range(5))
        assert cache.replayer.replays > replays
