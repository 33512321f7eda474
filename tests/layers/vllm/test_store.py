"""The vLLM plugin's write into pages, over empty stand-ins for vLLM. `make test-vllm` has the real one."""

import runpy
import sys
from unittest import mock

import pytest
import torch

BASES = dict.fromkeys(("AttentionBackend", "AttentionImpl", "AttentionMetadataBuilder"), object)


def test_heads_that_are_wider_than_the_pages_are_refused_before_they_are_stored(monkeypatch):
    for name in ("platforms", "v1.attention.backend", "v1.kv_cache_interface"):
        monkeypatch.setitem(sys.modules, f"vllm.{name}", mock.Mock(**BASES))
    monkeypatch.setitem(sys.modules, "layers.vllm.default_backend", mock.Mock())
    plugin = runpy.run_module("layers.vllm.attention")
    step = plugin["AttentionMetadata"](4, torch.tensor([0, 4]), torch.tensor([[1]]), torch.tensor([4]), 4)
    query, key, pages = torch.ones(4, 4, 64), torch.ones(4, 2, 64), torch.zeros(3, 2, 4, 2 * 16)
    with pytest.raises(ValueError, match=r"query must have shape .* got \[1, 4, 4, 64\]"):
        plugin["Impl"](4, 16, 0.25, 2).forward(None, query, key, key, pages, step, torch.empty_like(query))
    assert not pages.any()
