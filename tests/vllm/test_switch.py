"""What the plugin does without vLLM's help."""

import re
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest


@pytest.fixture
def register(monkeypatch):
    """The function that pyproject.toml gives vLLM, where importing more of the plugin fails."""
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    target = re.search(r'entry-points\."vllm\.general_plugins"\]\nropewalk = "(.*)"', project)[1]
    function = EntryPoint("ropewalk", target, "vllm.general_plugins").load()
    for name in ("rotary", "default_backend"):
        monkeypatch.delattr(f"layers.vllm.{name}", raising=False)
        monkeypatch.setitem(sys.modules, f"layers.vllm.{name}", None)
    return function


def test_only_the_switch_turns_it_on(register, monkeypatch):
    monkeypatch.delenv("ROPEWALK_VLLM", raising=False)
    register()
    for off in ("", "0"):
        monkeypatch.setenv("ROPEWALK_VLLM", off)
        register()
    monkeypatch.setenv("ROPEWALK_VLLM", "1")
    with pytest.raises(ImportError, match=r"layers\.vllm\.default_backend"):
        register()


def test_a_misspelt_switch_is_refused(register, monkeypatch):
    monkeypatch.setenv("ROPEWALK_VLLM", "true")
    with pytest.raises(ValueError, match=r"ROPEWALK_VLLM.*'true'"):
        register()
