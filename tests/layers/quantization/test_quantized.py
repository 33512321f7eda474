"""Quantized weights: their values, every operator over them, and their manners as tensors."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from layers import backends
from layers.backends.ops import HeadMatrices, HeadProductCall, LinearCall, MoECall
from layers.linear import Linear
from layers.quantization.quantize import from_groups, rounded, selected
from layers.quantization.tensor import QuantizedTensor
from tests.support.attention import DTYPES
from tests.support.input_rounding import assert_within, gated, product
from tests.support.kernels import (
    THREADS,
    every_instruction_set,  # noqa: F401
    instruction_set,  # noqa: F401
)
from tests.support.oracles import assert_matches, exact
from tests.support.weights import FORMATS, VALUES, random_weight

WIDTHS = st.sampled_from([1, 3, 16, 67])


def on_both(call):
    assert backends.explain(call, "cpu").startswith("uses native")
    return backends.run(call, "cpu"), backends.run(call, "reference")


def assert_products(results, expected, truth):
    """In 16 bits the reference rounds each weight too, so there only the native kernel is compared."""
    assert_within(results[0], *expected)
    if results[1].dtype == torch.float32:
        assert_matches(results[1], truth)


@pytest.mark.parametrize("code", VALUES)
@pytest.mark.parametrize("rows", [1, 3, 32])
def test_every_code_has_its_value(instruction_set, code, rows):
    table = VALUES[code].float()
    codes = torch.arange(len(table))[:, None].expand(-1, 32).byte()
    weight = from_groups(code, codes, torch.ones(len(table), 1), None, torch.zeros(32).long())
    (native,), (reference,) = on_both(LinearCall(torch.eye(32)[:rows], [weight], [None]))
    torch.testing.assert_close(reference, table.expand(rows, -1), rtol=0, atol=0, equal_nan=True)
    step = 32**0.5 / 46000 if code == "fp8" and rows > 16 else 2**-22  # of int16, or of a unit's last bits
    torch.testing.assert_close(native, reference, rtol=step, atol=0, equal_nan=True)


@settings(max_examples=40)
@given(
    rows=st.sampled_from([1, 1, 2, 3, 4, 5, 7, 16, 17, 23, 67]),
    depth=st.sampled_from([1, 32, 50, 192, 1120, 1043]),
    parts=st.lists(st.tuples(WIDTHS, FORMATS, st.booleans()), min_size=1, max_size=3),
    dtype=st.sampled_from(DTYPES), is_gated=st.booleans(), threads=THREADS,
)  # fmt: skip
def test_projections(every_instruction_set, rows, depth, parts, dtype, is_gated, threads):
    torch.set_num_threads(threads)
    parts = [(parts[0][0], *part[1:]) for part in (parts[0], parts[-1])] if is_gated else parts
    shuffles = dtype == torch.float32 or not is_gated  # outputs are rounded before such a gate
    pairs = [random_weight(width, depth, *form, shuffled and shuffles) for width, form, shuffled in parts]
    pairs += [] if is_gated else [(plain := torch.randn(5, depth).half() / depth**0.5, exact(plain))]
    x, biases = torch.randn(rows, depth).to(dtype), [torch.randn(len(truth)).half() for _, truth in pairs]
    truths = [exact(x) @ truth.T + bias for (_, truth), bias in zip(pairs, biases, strict=True)]
    truth = F.silu(truths[0]) * truths[1] if is_gated else torch.cat(truths, dim=1)
    products = [product(x, *pair) for pair in pairs]
    products = [(values + bias, error) for (values, error), bias in zip(products, biases, strict=True)]
    expected = (
        gated(*products) if is_gated else [torch.cat(each, dim=1) for each in zip(*products, strict=True)]
    )
    results = on_both(LinearCall(x, [weight for weight, _ in pairs], biases, is_gated))
    assert_products([torch.cat(outputs, dim=1) for outputs in results], expected, truth)


@settings(max_examples=15)
@given(form=st.none() | FORMATS, depth=st.sampled_from([50, 192, 1120]), dtype=st.sampled_from(DTYPES))
def test_a_row_has_the_same_bits_among_up_to_sixteen(instruction_set, form, depth, dtype):
    """So that drafted tokens are the plain ones, also in 16 bits."""
    weight = torch.randn(67, depth).bfloat16() if form is None else random_weight(67, depth, *form)[0]
    x = torch.randn(16, depth).to(dtype)

    def times(rows):
        return backends.run(LinearCall(rows, [weight], [None]), "cpu")[0]

    alone = torch.cat([times(row) for row in x.split(1)])
    assert all(torch.equal(times(x[:count]), alone[:count]) for count in range(2, 17))


@settings(max_examples=25)
@given(
    tokens=st.sampled_from([1, 2, 19]), rows=WIDTHS, columns=st.sampled_from([7, 64, 130]),
    form=FORMATS, shuffled=st.booleans(), transposed=st.booleans(), threads=THREADS,
)  # fmt: skip
def test_head_products(instruction_set, tokens, rows, columns, form, shuffled, transposed, threads):
    torch.set_num_threads(threads)
    weight, truth = random_weight(3 * (rows + 3), columns, *form, shuffled)
    x, matrices = (
        torch.randn(1, tokens, 3, columns if transposed else rows),
        truth.view(3, -1, columns)[:, 2:-1],
    )
    truth = torch.einsum("bsnk,nkm->bsnm", exact(x), matrices.mT if transposed else matrices)
    expected = truth, 0
    if transposed:
        expected = [each.transpose(1, 2) for each in product(x.transpose(1, 2), weight, matrices, many=False)]
    assert_products(on_both(HeadProductCall(x, HeadMatrices(weight, 2, rows, transposed))), expected, truth)


@settings(max_examples=10)
@given(tokens=st.sampled_from([1, 3, 40]), form=FORMATS)
def test_experts(instruction_set, tokens, form):
    pairs = [random_weight(*shape, *form) for _ in range(3) for shape in ((40, 64), (40, 64), (64, 40))]
    x, shares, chosen = torch.randn(tokens, 64), torch.rand(tokens, 2), torch.randint(3, (tokens, 2))
    truth, expected = 0, torch.zeros(tokens, 64).double()
    for number in range(3):
        gate, up, down = (values for _, values in pairs[3 * number : 3 * number + 3])
        share = (shares * (chosen == number)).sum(dim=1, keepdim=True)
        truth = truth + share * ((F.silu(exact(x) @ gate.T) * (exact(x) @ up.T)) @ down.T)
        # Each expert's rows give what they give as linear layers, whose rounding `test_projections` checks.
        (own, places), weights = (
            torch.where(chosen == number),
            [w for w, _ in pairs[3 * number : 3 * number + 3]],
        )
        inner = backends.run(LinearCall(x[own], weights[:2], [None] * 2, True), "cpu")[0]
        output = backends.run(LinearCall(inner, weights[2:], [None]), "cpu")[0]
        expected.index_add_(0, own, exact(output * shares[own, places, None]))
    results = on_both(MoECall(x, shares, chosen, [0, 1, 2], [weight for weight, _ in pairs]))
    assert_products(results, (expected, 0), truth)


@settings(max_examples=60)
@given(
    form=FORMATS, group=st.sampled_from([8, 32, 64, 128]), shuffled=st.booleans(), axis=st.integers(0, 1),
    start=st.sampled_from([0, 5, 32, 64]), count=st.sampled_from([1, 33, 96]),
)  # fmt: skip
def test_a_part_keeps_its_values(form, group, shuffled, axis, start, count):
    weight, truth = random_weight(160, 192, *form[:3], group, form[4], shuffled)
    part = selected(weight, axis, torch.arange(start, start + count))
    part.check()
    assert torch.equal(part.dequantize(), truth.narrow(axis, start, count).float())
    if not shuffled and group % 32 == start % 32 == 0:
        assert part.order is None


@pytest.mark.parametrize(
    ("code", "group", "bits", "error"), [("int8", 64, 8.25, 0.0062), ("int4", 32, 4.75, 0.08)]
)
def test_rounding(code, group, bits, error):
    """The bounds are those of even steps over a normal group's expected range: step / sqrt(12)."""
    sizes = 10.0 ** torch.randint(-12, 12, (300, 1024 // group, 1))
    values = torch.randn(300, 1024 // group, group)
    weight = rounded((values * sizes).flatten(1), code)
    assert weight.nbytes * 8 == bits * values.numel()
    assert (weight.dequantize().view_as(values) / sizes - values).square().mean().sqrt() < error
    odd = torch.stack([torch.zeros(45), torch.full((45,), -3.0), torch.linspace(1, 2, 45)])
    half_step = 3 / (127 if code == "int8" else 15) / 2
    torch.testing.assert_close(rounded(odd, code).dequantize(), odd, rtol=0, atol=half_step)
    for bad in (torch.nan, torch.inf):
        with pytest.raises(ValueError, match="not finite"):
            rounded(torch.tensor([[1, bad]]), code)


def test_rounding_spares_important_columns_and_those_with_outliers():
    values, importance = torch.randn(2000, 77), torch.ones(77)
    importance[3], values[0, 40], values[:, 70] = 1000, 100, 0
    errors = (rounded(values, "int4", importance=importance).dequantize() - values)[1:].square().mean(dim=0)
    assert errors[[3, 40]].max() < 0.4 * errors.median() and errors[70] == 0
    assert errors.mean().sqrt() < 0.1


def test_the_reference_expands_a_large_weight_in_pieces(monkeypatch, graphs):
    monkeypatch.setattr("layers.quantization.tensor._CHUNK", 500)
    (weight, truth), linear = (
        random_weight(30, 70, "int4", block_rows=5, zeros=True),
        Linear(70, 30, True, "reference"),
    )
    linear.weight, x = nn.Parameter(weight, requires_grad=False), torch.randn(2, 70)
    assert torch.equal(weight.dequantize(), truth.float())
    assert_matches(torch.compile(linear, backend=graphs, fullgraph=True)(x), exact(x) @ truth.T + linear.bias)
    assert graphs.seen[0].code.count("nn.linear(") == 5


def quantized_linear():
    linear, (weight, truth) = Linear(70, 9), random_weight(9, 70, "int4", zeros=True)
    linear.weight = nn.Parameter(weight, requires_grad=False)
    return linear, truth.float()


def test_other_operators_see_the_values():
    linear, truth = quantized_linear()
    x, tokens = torch.randn(2, 70), torch.tensor([[8, 0, 8]])
    assert_matches(F.linear(x, linear.weight), exact(x) @ exact(truth).T)
    assert torch.equal(F.embedding(tokens, linear.weight), truth[tokens])
    assert torch.equal(linear.weight.T[3], truth[:, 3])
    with pytest.raises(ValueError, match="mul cannot change a quantized weight"):
        torch.mul(truth, 2, out=linear.weight)
    assert linear.share_memory().weight.tolist() == linear.weight.numpy().tolist() == truth.tolist()
    linear(x.requires_grad_()).sum().backward()
    assert_matches(x.grad, exact(truth).sum(dim=0).expand(2, -1))


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight.data.copy_(torch.ones(9, 70)),
        lambda weight: weight.__setitem__(slice(4), 0),
        lambda weight: setattr(weight, "data", weight.data.__iadd__(1)),  # as PEFT merges
        lambda weight: setattr(weight, "data", torch.ones(9, 70)),
        lambda weight: setattr(weight, "requires_grad", True),
        nn.init.zeros_,
        lambda weight: weight.detach().zero_(),
        lambda weight: weight.detach().data.mul_(3),
        lambda weight: weight.data.__setitem__((0, 1), 5),
        lambda weight: nn.init.constant_(weight.data, 2),
    ],
)
def test_a_write_makes_it_plain_and_takes_effect(write):
    linear, truth = quantized_linear()
    write(linear.weight)
    write(truth)
    assert type(linear.weight) is nn.Parameter and linear.weight.requires_grad == truth.requires_grad
    assert_matches(linear(torch.eye(70)), exact(truth).T)


WRITES_TO_COPIES = """
w[0].zero_(); w[0][1] = 3; w.T.mul_(2); w.view(-1)[3] = 1; w.flatten().zero_(); w[...].zero_()
w.detach()[1].add_(1); w.chunk(2)[0].zero_(); next(iter(w)).zero_(); w.diagonal().fill_(1); w.numpy()[0] = 1
w.narrow(0, 1, 2).copy_(w[:2]); nn.init.zeros_(w[1:]); torch.add(w[0], 1, out=w[1]); torch.relu_(w)
torch._foreach_zero_([w]); torch._foreach_zero_([w[0]]); F.dropout(w[0], inplace=True); w[0].data.zero_()
w.data[:2].zero_(); torch.ops.aten.mul_.Tensor(w[0], w[1]); torch.sort(w, out=(w, torch.empty(9, 70).long()))
"""


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_write_that_would_be_lost_raises(mode):
    linear, truth = quantized_linear()
    for write in WRITES_TO_COPIES.strip().replace("\n", "; ").split("; "):
        with mode(), pytest.raises(ValueError, match=r"quantized weight|read-only"):
            exec(write, {**globals(), "w": linear.weight})
            pytest.fail(f"{write} went unnoticed")
    assert torch.equal(linear.weight.dequantize(), truth)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_reads_in_any_mode(mode):
    (linear, truth), x = quantized_linear(), torch.randn(2, 70)
    with mode():
        assert torch.equal(linear.weight.data[1], truth[1])
        assert_matches(F.linear(x, linear.weight), exact(x) @ exact(truth).T)
        assert type(linear.weight.float().contiguous().T @ x[:, :9].T) is torch.Tensor


def test_no_read_changes_it():
    linear, truth = quantized_linear()
    weight = linear.weight
    weight.data = weight.data.to("cpu")  # as offloading does
    leaf = weight.detach().requires_grad_()
    for values in (weight.data, weight.detach(), weight.data[:], weight.T.T.clone().add_(0), leaf):
        assert torch.equal(values, truth)
    assert torch.equal(torch.autograd.grad(leaf.square().sum(), leaf)[0], 2 * truth)
    weight.clone().zero_()
    nn.Parameter(weight.clone(), False).zero_()
    assert (
        linear.weight is weight and isinstance(weight, QuantizedTensor) and isinstance(weight, nn.Parameter)
    )
    assert torch.equal(weight.dequantize(), truth)


def test_its_data_follows_a_later_write():
    linear, truth = quantized_linear()
    data = linear.weight.data
    linear.weight.mul_(2)
    assert torch.equal(data, 2 * truth)
    data.add_(1)
    assert torch.equal(linear.weight, 2 * truth + 1)


def test_it_stays_small_when_moved_or_copied():
    linear, truth = quantized_linear()
    torch.save(linear, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (copy.deepcopy(linear), unpickled, linear.bfloat16()):
        assert isinstance(other.weight, QuantizedTensor) and isinstance(other.weight, nn.Parameter)
        assert torch.equal(other.weight.dequantize(), truth)
    assert linear.weight.dtype == torch.bfloat16
    assert linear.to("meta")(torch.empty(3, 70, device="meta")).shape == (3, 9)


def test_it_becomes_plain_when_unfrozen_or_overwritten():
    linear, truth = quantized_linear()
    optimizer = torch.optim.SGD(linear.requires_grad_().parameters(), lr=1)
    linear(torch.ones(1, 70)).sum().backward()
    optimizer.step()
    assert torch.equal(linear.weight, truth - 1)
    linear, _ = quantized_linear()
    linear.load_state_dict({"weight": truth})
    assert type(linear.weight) is nn.Parameter and torch.equal(linear.weight, truth)


@pytest.mark.parametrize("part", ["codes", "scales", "zeros"])
def test_swapped_parts_are_checked_before_the_kernel_reads_them(part):
    linear, _ = quantized_linear()
    setattr(linear.weight, part, getattr(linear.weight, part)[:4])
    with pytest.raises(ValueError, match="do not fit together"):
        linear(torch.ones(1, 70))
