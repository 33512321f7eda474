"""The graph module under `torch.compile` and `torch.export`."""

import threading

import pytest
import torch

from layers import AscendRotaryEmbedding, TorchairRotaryEmbedding
from tests.support import oracles
from tests.support.oracles import assert_matches, frequencies, phase_slack

SCALINGS = [
    None,
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": [3.0] * 32},
]


def inputs(tokens, start=0):
    return torch.arange(start, start + tokens), torch.randn(tokens, 4 * 64), torch.randn(tokens, 2, 64)


def assert_like_eager(results, arguments, **options):
    expected = AscendRotaryEmbedding(64, None, 16, backend="reference", **options)(*arguments)
    for result, truth in zip(results, expected, strict=True):
        assert_matches(result, truth, slack=phase_slack(truth, arguments[0]))


class TwoLayers(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.rotary = TorchairRotaryEmbedding(64, None, 16, **options)

    def forward(self, positions, query, key):
        return self.rotary(positions, query)[0], self.rotary(
            None, key, is_prefill=False, is_qwen_torchair=True
        )[0]


def assert_one_graph_serves_every_length(backend, graphs, **options):
    module = torch.compile(
        TorchairRotaryEmbedding(64, None, 16, backend=backend, **options),
        backend=graphs,
        fullgraph=True,
        dynamic=True,
    )
    for tokens, start in ((5, 0), (16, 0), (17, 0), (3, 900), (9, 2)):
        arguments = inputs(tokens, start)
        before = arguments[1].clone()
        with torch.compiler.set_stance("fail_on_recompile" if graphs.seen else "default"):
            assert_like_eager(module(*arguments), arguments, **options)
        assert torch.equal(arguments[1], before)


# A rule decides the rows alone, and a layout the operator alone, so not every pair of them is compiled.
@pytest.mark.parametrize(("scaling", "neox"), [(None, False), (SCALINGS[1], True)])
def test_one_graph_for_every_length(backend, graphs, scaling, neox):
    assert_one_graph_serves_every_length(backend, graphs, scaling=scaling, is_neox_style=neox)


def test_one_graph_on_both_sides_of_longropes_switch(device, graphs):
    assert_one_graph_serves_every_length(None, graphs, scaling=SCALINGS[2])


def test_inductor_in_place_with_positions_outside_the_table(device):
    if device == "npu":
        pytest.skip("Inductor does not compile for an NPU")
    module = torch.compile(TorchairRotaryEmbedding(64, None, 16), fullgraph=True)
    positions, x = torch.tensor([-1, -20, 15, 16, 1000]), torch.randn(5, 2, 64)
    expected = oracles.rotate(x, positions, frequencies(64))
    module(positions, x, inplace=True)
    assert_matches(x, expected, slack=phase_slack(x, positions))


def test_compiled_gradients(backend, graphs):
    module, x = TorchairRotaryEmbedding(64, backend=backend), torch.randn(5, 2, 64, requires_grad=True)
    weights = torch.randn(5, 2, 64)
    torch.compile(module, backend=graphs, fullgraph=True)(torch.arange(5), x)[0].backward(weights)
    assert_matches(x.grad, oracles.rotate(weights, -torch.arange(5), frequencies(64)))


@pytest.mark.parametrize("init_cache", [True, False])
def test_compiled_reuse_under_a_rising_max_seq_len(graphs, init_cache):
    module = TorchairRotaryEmbedding(64, None, 16, init_cache=init_cache)
    compiled = torch.compile(module, backend=graphs, fullgraph=True)
    for start in range(12):
        arguments = inputs(20, start)
        assert_like_eager(compiled(*arguments, max_seq_len=20 + start), arguments)
        assert_like_eager(compiled(None, *arguments[1:]), arguments)
    assert len(graphs.seen) <= 3


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_export_with_a_dynamic_token_count(scaling, strict):
    tokens = {0: torch.export.Dim("tokens")}
    model = TwoLayers(scaling=scaling)
    program = torch.export.export(model, inputs(5), dynamic_shapes=[tokens] * 3, strict=strict)
    assert "ropewalk" not in program.graph_module.code
    for arguments in (inputs(1), inputs(16), inputs(17), inputs(7, 5000)):
        assert_like_eager(program.module()(*arguments), arguments, scaling=scaling)
        assert_like_eager(model(*arguments), arguments, scaling=scaling)


@pytest.mark.parametrize("strict", [False, True])
def test_export_refuses_rows_of_an_earlier_call(strict):
    module, arguments = TorchairRotaryEmbedding(64), inputs(5)
    module(*arguments)
    torch.export.export(module, arguments, strict=strict)
    with pytest.raises(Exception, match="same forward"):
        torch.export.export(module, (None, *arguments[1:]), strict=strict)


def test_each_thread_reuses_its_own_rows():
    module, ours = TorchairRotaryEmbedding(64), inputs(3)
    with pytest.raises(ValueError, match="there was none"):
        module(None, ours[1])
    module(*ours)
    other = threading.Thread(target=module, args=inputs(3, 50))
    other.start()
    other.join()
    assert_like_eager(module(None, *ours[1:]), ours)
    with pytest.raises(ValueError, match="offsets need positions"):
        module(None, ours[1], offsets=ours[0])
