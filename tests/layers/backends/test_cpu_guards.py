"""A native kernel raises for a tensor that is not as it declares, before it touches any memory."""

import pytest
import torch

from layers.backends.cpu import native
from layers.backends.cpu.native import kernels
from tests.support.kernels import unrounded_inputs  # noqa: F401
from tests.support.oracles import assert_matches


def attention():
    return {
        "query": torch.randn(2, 1, 4, 8), "key": torch.randn(3, 5, 2, 8), "value": torch.randn(3, 5, 2, 8),
        "cu_seqlens": None, "block_table": torch.tensor([[0, 1], [2, 0]], dtype=torch.int32),
        "lengths": torch.tensor([7, 3]), "first_keys": torch.tensor([2, 0]),
        "mask": torch.ones(3, 5, dtype=torch.bool), "output": torch.empty(2, 1, 4, 8),
        "alibi_slopes": torch.ones(2, 4), "causal": True, "scale": 1.0, "threads": 1,
    }  # fmt: skip


def linear(weight):
    return {
        "input": torch.ones(1, 32), "gated": False, "weights": [weight], "biases": [None],
        "outputs": [torch.empty(1, 2)], "round_floats": False, "threads": 1,
    }  # fmt: skip


def quantized(**changes):
    parts = {
        "code": "int8", "codes": torch.ones(2, 32, dtype=torch.uint8), "scales": torch.full((2, 1), 0.5),
        "zeros": None, "block_rows": 1, "group": 32,
    }  # fmt: skip
    return tuple((parts | changes).values())


def rotation():
    return {
        "token_axes": 1, "head_size": 8, "query": torch.randn(3, 2, 8), "query_output": None, "key": None,
        "first_row": 0, "cos": torch.ones(3, 8), "sin": torch.zeros(3, 8), "interleaved": False, "threads": 1,
    }  # fmt: skip


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def test_the_sound_arguments_of_these_tests_are_accepted(unrounded_inputs):
    arguments = attention()
    arguments["value"].fill_(3)
    native.run(kernels.attend(**arguments))
    assert_matches(arguments["output"], torch.full((2, 1, 4, 8), 3.0))
    arguments = linear(quantized())
    native.run(kernels.project(**arguments))
    assert arguments["outputs"][0].tolist() == [[16, 16]]
    arguments = rotation()
    before = arguments["query"].clone()
    native.run(kernels.rotate(**arguments))
    assert torch.equal(arguments["query"], before)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("mask", torch.Tensor.long, "mask must be bool, got torch.int64"),
        ("block_table", torch.Tensor.long, "block_table must be int32"),
        ("lengths", torch.Tensor.int, "lengths must be int64"),
        ("query", torch.Tensor.double, "query must be float32 or bfloat16 or float16"),
        ("value", torch.Tensor.half, "value must be float32"),
        ("output", torch.Tensor.bfloat16, "output must be float32"),
        ("key", lambda x: x.to("meta"), "key must be a CPU tensor"),
        ("key", torch.Tensor.to_sparse, "key must be a CPU tensor"),
        ("key", torch.Tensor.data_ptr, "key must be a CPU tensor"),
        ("key", lambda x: None, "key must be a CPU tensor"),
        ("key", freed, "key.* memory"),
        ("key", lambda x: x[0], "four axes"),
        ("key", lambda x: x.repeat(1, 1, 1, 2)[..., ::2], "adjacent channels"),
        ("block_table", torch.Tensor.t, "block_table must be contiguous"),
        ("key", lambda x: x[..., :4], "key must be at least 8 along axis 3"),
        ("value", lambda x: x[:2], "value must be at least 3 along axis 0"),
        ("mask", lambda x: x[:2], "mask must have at least 15 elements"),
        ("output", lambda x: x[:1], "output must have at least 64 elements"),
        ("block_table", lambda x: x[:1], "a row of the block table"),
        ("lengths", lambda x: None, "lengths must be a CPU tensor"),
        ("query", lambda x: x[:, :, :3], "must divide the query heads"),
        ("first_keys", lambda x: x[:1], "first_keys must have at least 2 elements"),
        ("alibi_slopes", lambda x: x.view(4, 2), "each head needs a slope"),
        ("scale", str, "scale must be a number"),
    ],
)
def test_a_spoiled_argument_of_attention(name, spoil, message):
    arguments = attention()
    arguments[name] = spoil(arguments[name])
    with pytest.raises(ValueError, match=message):
        kernels.attend(**arguments)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (quantized(code="fp6"), "must have a known code, got fp6"),
        (quantized(code=4), "must have a known code, got 4"),
        (quantized(code="int4"), "codes must fill 32 columns"),
        (quantized(scales=torch.ones(1, 1)), "scales must have at least 2 elements"),
        (quantized(zeros=torch.zeros(2, 1)), "zeros must be int8"),
        (quantized(group=0), "whole runs"),
        (torch.ones(2, 31), "must have 32 columns"),
        (torch.ones(32, 2).T, "must be contiguous"),
        (torch.ones(3, 32), "outputs must have at least 3 elements"),
    ],
)
def test_a_spoiled_weight(weight, message):
    with pytest.raises(ValueError, match=message):
        kernels.project(**linear(weight))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"first_row": 1}, "a row for each token"),
        ({"first_row": -1}, "a row for each token"),
        ({"sin": torch.zeros(2, 8)}, "sin must have at least 24 elements"),
        ({"key": torch.randn(2, 3, 8)}, "the query's tokens"),
        ({"query": torch.randn(3, 12)}, "whole heads"),
    ],
)
def test_a_spoiled_rotation(changes, message):
    with pytest.raises(ValueError, match=message):
        kernels.rotate(**rotation() | changes)


def test_unknown_and_missing_names():
    x = torch.ones(1, 1, 1, 4)
    with pytest.raises(ValueError, match=r"operation must be .*got divide"):
        kernels.combine(operation="divide", output=x, first=x, second=x)
    with pytest.raises(ValueError, match="the next argument must be second"):
        kernels.combine(operation="add", output=x, first=x)
    with pytest.raises(ValueError, match="unexpected argument third"):
        kernels.combine(operation="add", output=x, first=x, second=x, threads=1, third=x)


def test_only_strided_channels_are_copied():
    x = torch.randn(4, 6)
    rows, columns = x[::2], x[:, ::2]
    assert kernels.adjacent_channels(rows) is rows
    assert kernels.adjacent_channels(None) is None
    copy = kernels.adjacent_channels(columns)
    assert copy.is_contiguous()
    assert torch.equal(copy, columns)
