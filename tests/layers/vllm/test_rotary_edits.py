"""An edit of one of vLLM's rotary modules takes effect under the plugin. vLLM itself is a stand-in here."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import layers
from tests.support import oracles


def table_of(base):
    angles = torch.arange(16)[:, None] * oracles.frequencies(8, base)
    return torch.cat((angles.cos(), angles.sin()), dim=1).float()


class Theirs(nn.Module):
    def __init__(self):
        super().__init__()
        self.head_size, self.rotary_dim, self.max_position_embeddings = 8, 8, 16
        self.base, self.is_neox_style = 100.0, True
        self.register_buffer("cos_sin_cache", table_of(100.0), persistent=False)

    def forward(self, positions, query, key=None):
        return "vLLM's own result"


@pytest.fixture
def module(monkeypatch):
    vllm = mock.MagicMock()
    vllm.rotary_embedding.RotaryEmbedding = Theirs
    vllm.rotary_embedding.Phi3LongRoPEScaledRotaryEmbedding = nn.Identity
    for name in ("", ".logger", ".model_executor", ".model_executor.custom_op", ".model_executor.layers"):
        monkeypatch.setitem(sys.modules, f"vllm{name}", vllm)
    plugin = runpy.run_path(str(Path(layers.__file__).parent / "vllm" / "rotary.py"))
    return type("Combined", (plugin["ThroughOurs"], Theirs), {"original": Theirs})()


@pytest.mark.parametrize(
    ("name", "value"), [("is_neox_style", False), ("head_size", 16), ("cos_sin_cache", table_of(50.0))]
)
def test_an_edit_gives_the_calls_back_to_vllm(module, name, value):
    setattr(module, name, value)
    assert module(torch.arange(3), torch.ones(3, 16)) == "vLLM's own result"


def test_a_cast_of_the_table_does_not(module):
    module.cos_sin_cache, module.is_neox_style = module.cos_sin_cache.bfloat16(), True
    positions, x = torch.arange(3), torch.randn(3, 2, 8)
    expected = oracles.rotate(x, positions, oracles.frequencies(8, 100.0))
    oracles.assert_matches(module(positions, x.clone())[0], expected)
