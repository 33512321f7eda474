"""These tests need the environment of `make test-vllm`. Elsewhere only test_switch.py is collected."""

import os
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

if find_spec("vllm") is None:
    collect_ignore = ["test_attention.py", "test_engine.py", "test_rotary.py"]
else:
    # Or vLLM would send usage statistics, and look for the machine's outward address.
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")


@pytest.fixture
def vllm_config(monkeypatch):
    """A current config without an engine, in a process that has loaded the plugin by its entry point."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers import rotary_embedding
    from vllm.plugins import load_general_plugins

    monkeypatch.setenv("ROPEWALK_VLLM", "1")
    monkeypatch.setattr(rotary_embedding, "_ROPE_DICT", {})
    load_general_plugins()
    config = VllmConfig()
    config.compilation_config.custom_ops = ["none"]
    with set_current_vllm_config(config), config.kernel_config.ir_op_priority.set_priority():
        config.model_config = SimpleNamespace(max_model_len=4096)
        yield config
