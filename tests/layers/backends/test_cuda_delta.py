"""The delta rule on `fla-core`: with `--device cuda` the real one, and otherwise a stand-in with its trap."""

from types import SimpleNamespace

import pytest
import torch

from layers import GatedDeltaNet, backends
from layers.backends.cuda import delta
from layers.backends.ops import PlainDeltaRuleCall
from tests.support.oracles import assert_matches, delta_rule, exact


def stand_in(q, k, v, *, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel):
    assert output_final_state and g.isfinite().all()  # it subtracts running sums of `g`
    output, state = delta_rule(
        q.float(), k.float(), v.float(), beta, g, initial_state, scale, use_qk_l2norm_in_kernel
    )
    return output.to(v.dtype), state


@pytest.fixture(autouse=True)
def _fla(install_cuda, monkeypatch, device):
    pytest.importorskip("triton" if device == "cpu" else "fla")
    if install_cuda() is not None:
        library = SimpleNamespace(chunk_gated_delta_rule=stand_in, fused_recurrent_gated_delta_rule=stand_in)
        monkeypatch.setattr(delta, "library", lambda: library)


def assert_close_in_float16(found, truth):
    """Its chunks pass through a few products, each with inputs in float16."""
    assert_matches(found, truth, slack=4 * torch.finfo(torch.float16).eps * truth.abs().max().item())


@torch.no_grad()
def test_a_state_that_is_cleared_and_a_cache():
    query, key, value = (torch.randn(2, 70, heads, 64).half() for heads in (2, 2, 4))
    strength, log_decay, state = torch.rand(2, 70, 4), -torch.rand(2, 70, 4) / 8, torch.randn(2, 4, 64, 64)
    log_decay[1, 30] = -torch.inf
    call = PlainDeltaRuleCall(query, key, value, strength, log_decay, state, 0.125, True)
    assert backends.explain(call, "cuda") == "uses fla-core"
    truths = delta_rule(*map(exact, call[:6]), 0.125, True)
    for found, truth in zip(backends.run(call, "cuda"), truths, strict=True):
        assert_close_in_float16(found, truth)

    block = GatedDeltaNet(256, 4, head_size=64, backend="cuda", dtype=torch.float16)
    wide = GatedDeltaNet(256, 4, head_size=64, backend="reference", dtype=torch.float64)
    wide.load_state_dict(block.state_dict())
    x, cache = torch.randn(2, 73, 256).half(), block.new_cache()
    assert "delta rule: uses fla-core" in block.explain(x, cache=cache)
    found = torch.cat([block(part, cache=cache) for part in x.split([70, 1, 1, 1], dim=1)], dim=1)
    assert_close_in_float16(found, wide(x.double()))


@pytest.mark.parametrize(("version", "operator"), [("3.6.0", "reference"), ("3.7.1", "fla-core")])
def test_training_on_hopper_needs_a_triton_that_gets_it_right(monkeypatch, device, version, operator):
    if device != "cpu":
        pytest.skip("needs the stand-in")
    monkeypatch.setattr("triton.__version__", version)
    block = GatedDeltaNet(32, 2, backend="cuda", dtype=torch.bfloat16)
    assert f"delta rule: uses {operator}" in block.explain(torch.randn(1, 3, 32).bfloat16())
