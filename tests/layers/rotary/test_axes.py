"""Multi-axis positions against the closed form, on every backend."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layers import AscendRotaryEmbedding, TorchairRotaryEmbedding
from tests.support import oracles
from tests.support.oracles import assert_matches, frequencies, operator_slack, phase_slack

KINDS = [AscendRotaryEmbedding, TorchairRotaryEmbedding]
SECTIONS = {"mrope_section": [4, 3, 1]}
AXIS_OF_PAIR = {False: [0, 0, 0, 0, 1, 1, 1, 2], True: [0, 1, 2, 0, 1, 0, 0, 1]}


def by_axes(x, positions, interleaved=False, spectrum=None, **options):
    """Rotate by one axis at a time, and leave the other axes' pairs unrotated."""
    spectrum = frequencies(16) if spectrum is None else oracles.exact(spectrum)
    owner = torch.tensor(AXIS_OF_PAIR[interleaved], device="cpu")
    for axis, along in enumerate(positions):
        x = oracles.rotate(x, along, spectrum * (owner == axis), **options)
        options["amplitude"] = 1.0
    return x


@settings(max_examples=10)
@given(data=st.data())
@pytest.mark.parametrize("kind", KINDS)
def test_any_sections_shape_and_option(kind, backend, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    interleaved, neox, inplace = (draw(False, True) for _ in range(3))
    size, tokens = draw(16, 64), draw((5,), (1,), (3,), (2, 3), (3, 3), (3, 1))
    rule = draw({}, {"rope_type": "yarn", "factor": 4.0})
    scaling = {**rule, **SECTIONS, "mrope_interleaved": interleaved}
    module = kind(size, 16, 16, is_neox_style=neox, scaling=scaling, backend=backend)
    plain = AscendRotaryEmbedding(16, None, 16, scaling=rule)
    positions, offsets = torch.randint(0, draw(16, 90_000), (3, *tokens)), draw(None, torch.tensor([7]))
    dtype = draw(torch.float32, torch.bfloat16)
    heads = [torch.randn(*tokens, n, size).to(dtype) for n in (3, 1)]
    flat = draw(False, True)
    operands = [(x.flatten(-2) if flat else x).clone() for x in heads]

    results = module(positions, *operands, offsets, inplace=inplace)

    where = positions if offsets is None else positions + offsets
    for x, operand, result in zip(heads, operands, results, strict=True):
        expected = by_axes(x, where, interleaved, plain.inv_freq, neox=neox, amplitude=plain.amplitude)
        slack = phase_slack(x, where) + operator_slack(backend, x)
        assert_matches(result, expected.view(operand.shape), slack=slack)
        assert torch.equal(operand, result if inplace else x.view(operand.shape))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("tokens", "query"),
    [
        ((5,), (5, 32)),
        ((3, 5), (3, 5, 16)),
        ((3, 5), (3, 5, 2, 16)),
        ((3, 3), (3, 3, 16)),
        ((1, 3), (3, 3, 16)),
    ],
)
def test_plain_positions_keep_their_meaning(kind, tokens, query):
    positions, x = torch.randint(0, 99, tokens), torch.randn(query)
    module, plain = kind(16, scaling=SECTIONS), kind(16)
    assert torch.equal(module(positions, x, x)[1], plain(positions, x, x)[1])
    assert torch.equal(module.cos_sin(positions)[1], plain.cos_sin(positions)[1])


@pytest.mark.parametrize("kind", KINDS)
def test_gathered_rows_and_gradients(kind):
    module, positions = kind(16, scaling={"type": "mrope", **SECTIONS}), torch.randint(0, 99, (3, 1, 5))
    x, weights = torch.randn(2, 5, 2, 16, requires_grad=True), torch.randn(2, 5, 2, 16)
    result = module.rotate(x, None, *module.cos_sin(positions))[0]
    result.backward(weights)
    assert_matches(result, by_axes(x, positions), slack=phase_slack(x, positions))
    assert_matches(x.grad, by_axes(weights, -positions), slack=phase_slack(weights, positions))


@pytest.mark.parametrize("kind", KINDS)
def test_another_number_of_axes_is_refused(kind):
    with pytest.raises(ValueError, match=r"\[3, T\] or \[3, B, S\], got \[4, 1, 5\]"):
        kind(16, scaling=SECTIONS)(torch.zeros(4, 1, 5, dtype=torch.long), torch.ones(1, 5, 16))


def assert_serves_every_length(run, lengths):
    for length in lengths:
        positions, x = torch.randint(0, 40, (3, length)), torch.randn(length, 2, 16)
        assert_matches(run(positions, x)[0], by_axes(x, positions), slack=phase_slack(x, positions))


def test_one_graph_for_every_length(backend, graphs):
    module = TorchairRotaryEmbedding(16, None, 16, scaling=SECTIONS, backend=backend)
    compiled = torch.compile(module, backend=graphs, fullgraph=True, dynamic=True)
    assert_serves_every_length(compiled, [5])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_serves_every_length(compiled, [3, 9])


def test_export():
    tokens, arguments = torch.export.Dim("tokens"), (torch.zeros(3, 5).long(), torch.ones(5, 2, 16))
    module = TorchairRotaryEmbedding(16, None, 16, scaling=SECTIONS)
    program = torch.export.export(module, arguments, dynamic_shapes=[{1: tokens}, {0: tokens}])
    assert_serves_every_length(program.module(), (1, 3, 9))
