"""The Ascend rotary ladder on the stand-in: the right operator, and the right values, at every limit."""

import itertools
import sys
import types

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.fx_passes.post_grad import remove_noop_ops

from layers import AscendRotaryEmbedding, TorchairRotaryEmbedding
from tests.support import oracles
from tests.support.npu_stand_in import SOC_VERSIONS
from tests.support.oracles import assert_matches, frequencies, operator_slack, phase_slack

FUSED, ATB, MROPE, MUL = "npu_apply_rotary_pos_emb", "_npu_rotary_embedding", "npu_mrope", "npu_rotary_mul"
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
PREFILL = torch.arange(50)  # more tokens than vector cores, so the larger Unified Buffer bound applies


@pytest.fixture(autouse=True)
def _with_atb(monkeypatch):
    monkeypatch.setenv("ROPEWALK_ATB", "1")


def rotary(size=128, dtype=F16, **options):
    return AscendRotaryEmbedding(
        size, dtype=dtype, backend="npu", **{"max_position_embeddings": 64, **options}
    )


def operator_used(
    npu, module, heads=(2, 1), positions=PREFILL, *, dtype=None, gradients=False, spectrum=None
):
    """Runs strided views through the module, checks values and inputs, and names the operator that ran."""
    fused = torch.randn(len(positions), sum(heads), module.head_size).to(dtype or module.dtype)
    before, positions = fused.clone(), positions.cpu()  # ATB is not given positions that are on the device
    query, key = fused.requires_grad_(gradients).split(list(heads), dim=1)
    name = module.explain(positions, query, key).split("\n")[0].removeprefix("uses ")
    npu.last_call = "reference"
    spectrum = frequencies(module.rotary_dim, module.base) if spectrum is None else spectrum
    expected = oracles.rotate(
        fused, positions, spectrum, neox=module.is_neox_style, amplitude=module.amplitude
    )
    slack = operator_slack("npu", fused) * module.amplitude + phase_slack(fused, positions)
    assert_matches(torch.cat(module(positions, query, key), dim=1), expected, slack=slack)
    assert torch.equal(fused, before)
    assert npu.last_call == name
    return name


def test_qwen3_coder_heads_on_an_a3(install_npu):
    for heads, dtype, operator in (((96, 8), BF16, ATB), ((48, 4), BF16, FUSED), ((96, 8), F16, FUSED)):
        assert operator_used(install_npu("A3"), rotary(dtype=dtype), heads) == operator
    query, key = (torch.zeros(50, heads, 128, dtype=BF16) for heads in (96, 8))
    assert "104 heads in bfloat16 need 268,288 bytes of 196,608" in rotary(dtype=BF16).explain(
        PREFILL, query, key
    )


MOST_HEADS = {  # at head sizes 128 and 64
    ("A2", F16): (152, 255), ("A2", BF16): (76, 152), ("A2", F32): (76, 152),
    ("A3", F16): (152, 255), ("A3", BF16): (76, 152), ("A3", F32): (76, 152),
    ("310P", F16): (197, 255), ("310P", F32): (98, 197),
    ("950", F16): (197, 255), ("950", BF16): (98, 197), ("950", F32): (98, 197),
}  # fmt: skip


@pytest.mark.parametrize(("chip", "dtype"), MOST_HEADS)
def test_both_sides_of_the_unified_buffer_limit(install_npu, chip, dtype):
    for size, most in zip((128, 64), MOST_HEADS[chip, dtype], strict=True):
        assert operator_used(install_npu(chip), rotary(size, dtype), (most - 1, 1)) == FUSED
        assert operator_used(install_npu(chip), rotary(size, dtype), (most, 1)) != FUSED


@pytest.mark.parametrize("chip", SOC_VERSIONS)
@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_every_size_is_legal_and_right(install_npu, chip, dtype):
    sizes = [
        (6, 6),
        (48, 48),
        (64, 64),
        (80, 80),
        (96, 96),
        (128, 128),
        (128, 96),
        (192, 64),
        (894, 894),
        (896, 896),
        (1024, 1024),
        (1026, 1026),
    ]
    used = set()
    for (size, rotary_dim), heads, neox, gradients in itertools.product(
        sizes, [(2, 1), (3, 2)], (True, False), (False, True)
    ):
        module = rotary(size, dtype, rotary_dim=rotary_dim, is_neox_style=neox)
        used.add(
            operator_used(install_npu(chip), module, heads, torch.tensor([0, 9, 63]), gradients=gradients)
        )
    offered = {
        "910": {MUL},
        "310P": {FUSED, ATB, MUL},
        "950": {FUSED, ATB, MUL},
        "310B": set(),
        "future": set(),
    }
    wanted = offered.get(chip, {FUSED, ATB, MROPE, MUL}) - ({ATB} if dtype == F32 else set())
    assert used - {"reference"} == (set() if dtype == BF16 and chip in ("910", "310P") else wanted)


@pytest.mark.parametrize(("heads", "operator"), [(999, MUL), (1000, "reference")])
def test_rotary_mul_head_limit(install_npu, heads, operator):
    assert operator_used(install_npu("A2"), rotary(6, F32), (heads, 1)) == operator


def test_rotary_mul_is_passed_over_for_an_amplitude_above_one(install_npu):
    module = rotary(6, F32, scaling={"rope_type": "yarn", "factor": 8.0})
    assert operator_used(install_npu("A2"), module, spectrum=module.inv_freq) == "reference"


def test_atb_serves_only_the_table_that_it_holds(install_npu):
    npu, first = install_npu("A2"), rotary(96)
    assert operator_used(npu, first) == ATB
    assert operator_used(npu, rotary(96, base=10_500.0)) == MROPE
    assert operator_used(npu, rotary(32)) == MROPE
    assert operator_used(npu, first, dtype=BF16) == MROPE
    assert operator_used(npu, first, positions=torch.tensor([64])) == MROPE
    longer = rotary(96, max_position_embeddings=4096)
    assert operator_used(npu, longer, positions=torch.tensor([63])) == ATB
    assert operator_used(npu, longer, positions=torch.tensor([64])) == MROPE
    assert operator_used(npu, first) == ATB


def test_atb_gets_the_full_length_table(install_npu):
    npu, module = install_npu("A2"), rotary(96, max_position_embeddings=5000)
    for position in (3, 4999):
        assert operator_used(npu, module, positions=torch.tensor([position])) == ATB


@pytest.mark.parametrize("foreign", [{"base": 500.0}, {"max_position_embeddings": 16}])
def test_atb_after_another_library_used_it(install_npu, foreign):
    npu, x = install_npu("A2"), torch.zeros(1, 96, dtype=F16)
    npu._npu_rotary_embedding(torch.tensor([0]), x, x, 96, rotary(96, **foreign).cos_sin_cache, True)
    assert operator_used(npu, rotary(96)) == MROPE


def test_atb_needs_the_users_consent(install_npu, monkeypatch):
    npu, x = install_npu("A2"), torch.randn(1, 96).half()
    monkeypatch.delenv("ROPEWALK_ATB")
    assert operator_used(npu, rotary(96)) == MROPE
    assert "ROPEWALK_ATB=1 admits it" in rotary(96).explain(torch.tensor([0]), x, x)
    assert npu.first_table is None


@pytest.mark.parametrize(("size", "dtype", "operator"), [(128, F16, FUSED), (96, F16, ATB), (96, F32, MROPE)])
def test_autograd_notices_a_rotation_in_place(install_npu, size, dtype, operator):
    npu, weight = install_npu("A2"), torch.ones(size, dtype=dtype, requires_grad=True)
    query, key = (torch.randn(50, 1, size).to(dtype) for _ in range(2))
    losses = [(x * weight).sum() for x in (query, key)]
    rotary(size, dtype)(PREFILL, query, key, inplace=True)
    assert npu.last_call == operator
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_compiler_that_drops_copies_leaves_the_inputs_unharmed(install_npu):
    def like_npugraph_ex(graph, inputs):
        remove_noop_ops(graph.graph)
        graph.recompile()
        return graph

    torch.compiler.reset()
    npu, (query, key) = install_npu("A2"), (torch.randn(50, heads, 128).half() for heads in (2, 1))
    before = torch.cat((query, key), dim=1)
    module = torch.compile(
        TorchairRotaryEmbedding(128, backend="npu"), backend=aot_autograd(fw_compiler=like_npugraph_ex)
    )
    results = torch.cat(module(PREFILL, query, key), dim=1)
    assert torch.equal(torch.cat((query, key), dim=1), before)
    assert_matches(
        results, oracles.rotate(before, PREFILL, frequencies(128)), slack=operator_slack("npu", before)
    )
    assert npu.last_call == MUL


def test_atb_is_left_to_vllm(install_npu, monkeypatch):
    npu, x = install_npu("A2"), torch.randn(1, 96).half()
    monkeypatch.setitem(sys.modules, "vllm", types.ModuleType("vllm"))
    assert operator_used(npu, rotary(96)) == MROPE
    assert "has loaded vLLM" in rotary(96).explain(torch.tensor([0]), x, x)
    # Not even the probe ran, so the table that vLLM brings is the one that the operator keeps.
    position, table = torch.tensor([40]), rotary(96, base=500.0).cos_sin_cache
    expected = oracles.rotate(x[:, None], position, frequencies(96, 500.0))[:, 0]
    npu._npu_rotary_embedding(position, x, x.clone(), 96, table, True)
    assert_matches(x, expected, slack=operator_slack("npu", x))


def test_rotary_mul_is_passed_over_for_a_long_amplitude_above_one(install_npu):
    rule = {"rope_type": "longrope", "short_factor": [1] * 3, "long_factor": [1] * 3, "long_mscale": 1.2}
    x = torch.ones(1, 6)
    install_npu("A2")
    assert rotary(6, F32, scaling=rule).explain(torch.tensor([99]), x, x).startswith("uses reference")


def test_atb_without_its_package(install_npu):
    assert operator_used(install_npu("A2", nnal=False), rotary(96)) == MROPE


def test_graphs_avoid_operators_without_a_converter(install_npu, graphs):
    npu, x = install_npu("A2"), torch.randn(5, 2, 96).half()
    module = torch.compile(TorchairRotaryEmbedding(96, backend="npu"), backend=graphs, fullgraph=True)
    expected = oracles.rotate(x, torch.arange(5), frequencies(96))
    assert_matches(module(torch.arange(5), x, x)[1], expected, slack=operator_slack("npu", x))
    assert npu.last_call == MUL


def test_without_torch_npu_the_reference_runs(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    x = torch.randn(3, 1, 128)
    assert "torch_npu cannot be imported" in rotary().explain(torch.arange(3), x, x)
    assert_matches(rotary()(torch.arange(3), x, x)[0], oracles.rotate(x, torch.arange(3), frequencies(128)))


def test_a_dynamic_graph_goes_down_the_ladder(install_npu, graphs):
    npu, x = install_npu("A3"), torch.randn(50, 104 * 128).bfloat16()
    module = torch.compile(
        TorchairRotaryEmbedding(128, backend="npu"), backend=graphs, fullgraph=True, dynamic=True
    )
    results = module(PREFILL, x[:, : 96 * 128], x[:, 96 * 128 :])
    expected = oracles.rotate(x.view(50, 104, 128), PREFILL, frequencies(128)).flatten(1)
    assert_matches(torch.cat(results, dim=1), expected, slack=operator_slack("npu", x))
    assert npu.last_call == MUL


def test_atb_is_not_given_a_huge_table(install_npu):
    assert operator_used(install_npu("A2"), rotary(96, max_position_embeddings=10**7)) == MROPE
