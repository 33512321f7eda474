"""The CUDA backend, as far as it can be run without a GPU; with `--device cuda`, on one."""

import inspect
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from torch.nn.attention import flex_attention, varlen

from layers import AscendRotaryEmbedding, SlidingWindowAttention, backends
from layers.backends.cuda import devices, flex
from layers.backends.ops import AttentionCall, Keys, Paging, RotaryCall
from tests.support import oracles
from tests.support.attention import Case, cases, expected, feed, heads, qkv
from tests.support.oracles import assert_matches, exact, operator_slack, phase_slack
from tests.support.pages import Scene


@pytest.fixture(autouse=True)
def _not_on_an_npu(device):
    if device == "npu":
        pytest.skip("needs a CPU or a GPU")


def test_triton_computes_the_rows_that_the_table_lacks():
    pytest.importorskip("triton")
    module = AscendRotaryEmbedding(24, 20, 16, scaling={"rope_type": "yarn", "factor": 4.0})
    table = module.cos_sin(torch.arange(16))
    for positions in (torch.tensor([3, 15, 16, -2, 900]), torch.tensor([2**20, 9_999_999])):
        x = torch.randn(len(positions), 3, 24)
        # As the module calls it when the positions are on the device, unread.
        call = RotaryCall(x, x, 24, False, False, *table, positions, module, False)
        assert backends.explain(call, "cuda") == "uses triton rotary"
        truth = oracles.rotate(x, positions, module.inv_freq, amplitude=module.amplitude)
        assert_matches(backends.run(call, "cuda")[1], truth, slack=phase_slack(x, positions % 1000))


def test_triton_with_more_heads_than_one_program_takes():
    pytest.importorskip("triton")
    positions, x = torch.arange(2), torch.randn(2, 45, 128)
    results = AscendRotaryEmbedding(128, backend="cuda")(positions, x[:, :40], x[:, 40:])
    assert_matches(torch.cat(results, dim=1), oracles.rotate(x, positions, oracles.frequencies(128)))


def test_triton_kernels_compile_for_sm_90():
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, "-m", "tests.layers.backends.compile_for_sm_90"],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    names, shared, stack = zip(*map(str.split, result.stdout.splitlines()), strict=True)
    assert set(names) == {"rotate", "attend", "join", "project", "project_experts", "expand"}
    assert max(map(int, shared)) <= 99 * 1024  # what the smallest GPUs have
    # Registers spill to the stack. The rotation has 32 bytes there for the sine of a large angle.
    assert all(int(size) <= 32 * (name == "rotate") for name, size in zip(names, stack, strict=True))


def paged_operator(scene, packed):
    tensors, call = scene.arguments(packed)
    scene.check(scene.layer(*tensors, **call))
    return scene.layer.explain(*tensors, **call).split("\n")[0]


@pytest.mark.parametrize(
    ("counts", "sizes", "dtype", "page_size", "options", "rows"),
    [
        ((8, 2), (64, 64), torch.bfloat16, 256, {}, [(200, 1), (200, 1)]),
        ((3, 3), (5, 33), torch.float32, 3, {"window": 150, "softcap": 0.7}, [(300, 3), (0, 3)]),
        ((2, 1), (80, 80), torch.float32, 1, {"softcap": 50.0, "learned_sinks": True}, [(530, 1), (0, 1)]),
        ((20, 1), (576, 512), torch.bfloat16, 64, {}, [(140, 1), (9, 0), (0, 1)]),
        ((4, 2), (192, 128), torch.float16, 16, {"window": 9, "learned_sinks": True}, [(40, 4), (3, 1)]),
    ],
)
def test_triton_reads_any_pages(install_cuda, counts, sizes, dtype, page_size, options, rows):
    install_cuda()
    layer = SlidingWindowAttention(counts[0], sizes[0], num_kv_heads=counts[1], backend="cuda", **options)
    scene = Scene(layer, rows, page_size, dtype=dtype, value_size=sizes[1])
    packed = len({new for _, new in rows}) > 1
    assert paged_operator(scene, packed) == "uses triton paged attention"


def test_triton_does_not_read_a_page_that_is_not_there(install_cuda):
    install_cuda()
    query, key, value = qkv(8, batch=2)
    paging = Paging(torch.tensor([[0], [2]], dtype=torch.int32), 8, torch.tensor([8, 8]))
    call = AttentionCall(
        query[:, -1:], Keys(key, value, None, paging), None, True, 0.25, None, 0, None, None, None
    )
    output = backends.run(call, "cuda")
    assert_matches(output[:1], oracles.attend(query[:1, -1:], key[:1], value[:1]))
    assert output[1].isnan().all()


def flex_case(length, queries, window=40, masked=False, offsets=None, **options):
    layer = SlidingWindowAttention(4, 16, window, num_kv_heads=2, backend="cuda", **options).requires_grad_(
        False
    )
    if layer.sinks is not None:
        layer.sinks.normal_()
    call = {"key_mask": (torch.rand(1, length) < 0.8) & (torch.arange(length) > 5)} if masked else {}
    if offsets:
        call["cu_seqlens"] = torch.tensor(offsets)
    case = Case(layer, [heads(1, queries, 4, 16), *qkv(length)[1:]], call)
    tensors, call = case.arguments()
    assert layer.explain(*tensors, **call).startswith("uses flex_attention")
    return case


@pytest.fixture
def flex_compiles(device):
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    if device == "cpu" and "avx" not in str(pick_vec_isa()):
        pytest.skip("on a CPU, FlexAttention compiles only where Inductor can use AVX")


def test_flex_attention_reuses_its_kernel_for_new_lengths_and_masks(flex_compiles):
    flex_case(300, 300).check()
    with torch.compiler.set_stance("fail_on_recompile"):
        flex_case(257, 257, None, masked=True).check()
        flex_case(512, 400, 200, causal=False).check()
        flex_case(411, 390, offsets=[0, 10, 10, 140, 411], masked=True).check()


@pytest.mark.parametrize("length", [128, 255])
def test_flex_attention_with_sinks_and_a_soft_cap(flex_compiles, length):
    flex_case(length, 100, None, masked=True, softcap=0.8, learned_sinks=True).check()


def test_flex_attention_skips_the_blocks_outside_the_window():
    positions = torch.arange(4096)
    mask = flex.block_mask(
        (positions - 199).clamp(min=0), positions, torch.ones(1, 4096, dtype=torch.bool), None
    )
    assert mask.kv_num_blocks.flatten().tolist() == [1, 2] + [3] * 30


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_real_flex_attention_gives_what_kept_tokens_need(monkeypatch, device):
    if device == "cpu":  # where only the uncompiled form has a log-sum-exp
        monkeypatch.setattr(devices, "capability", lambda device: (9, 0))
        monkeypatch.setattr(flex, "run_kernel", flex_attention.flex_attention)
    flex_case(20, 20, 4, masked=True, keep_first=2, softcap=0.8, learned_sinks=True).check()


def operator_of(case):
    tensors, call = case.arguments()
    return case.layer.explain(*tensors, **call).split("\n")[0].removeprefix("uses ")


def test_any_call_is_right_and_each_operator_gets_its_share(install_cuda):
    install_cuda()
    operators = []

    @settings(max_examples=150)
    @given(cases("cuda", sizes=(16, 64, 80), longest=23, rarely=3))
    def check(case):
        case.check()
        with torch.no_grad():
            operators.append(operator_of(case))

    check()
    assert min(map(operators.count, ("triton paged attention", "varlen_attn", "flex_attention"))) >= 10


@pytest.mark.parametrize(
    ("dtype", "options", "operator"),
    [
        (torch.float16, {}, "varlen_attn"),
        (torch.float16, {"keep_first": 2}, "flex_attention"),
        (torch.float32, {"learned_sinks": True, "softcap": 2.0}, "flex_attention"),
    ],
)
def test_gradients(install_cuda, dtype, options, operator):
    install_cuda()
    layer = SlidingWindowAttention(4, 16, 4, num_kv_heads=2, backend="cuda", **options)
    case = Case(layer, [x.requires_grad_() for x in qkv(11, dtype=dtype)], {})
    leaves, weights = [*case.tensors, *layer.parameters()], heads(1, 11, 4, 16, dtype)
    assert operator_of(case) == operator
    wanted = torch.autograd.grad(case.expected(), leaves, exact(weights))
    for gradient, truth in zip(torch.autograd.grad(case.run(), leaves, weights), wanted, strict=True):
        assert_matches(gradient, truth, slack=2 * operator_slack("cuda", truth))


@pytest.mark.parametrize(
    ("version", "kv_heads", "line"),
    [
        ("2.10", 4, "before torch 2.11"),
        ("2.11", 2, "uses varlen_attn"),
        ("2.13", 2, "uses varlen_attn"),
    ],
)
def test_each_version_of_torch_gets_only_the_arguments_that_it_takes(install_cuda, version, kv_heads, line):
    if install_cuda(version=version) is None:
        pytest.skip("needs the stand-in")
    layer = SlidingWindowAttention(4, 16, 4, num_kv_heads=kv_heads, backend="cuda")
    tensors = [heads(1, 20, count, 16, torch.float16) for count in (4, kv_heads, kv_heads)]
    assert line in layer.explain(*tensors, cache=layer.new_cache())
    output = feed(layer, layer.new_cache(), tensors, [17, 1, 2])
    assert_matches(output, expected(layer, *tensors), slack=operator_slack("cuda", tensors[2]))


def test_triton_decodes_over_keys_that_are_not_in_pages(install_cuda):
    install_cuda()
    layer = SlidingWindowAttention(4, 16, 200, num_kv_heads=2, keep_first=1, backend="cuda")
    (query, key, value), mask = qkv(300, dtype=torch.float16, batch=2), torch.rand(2, 300) < 0.8
    slack = operator_slack("cuda", value)
    key[~mask] = value[~mask] = torch.nan
    case = Case(layer, [query[:, -1:], key, value], {"key_mask": mask})
    assert operator_of(case) == "triton paged attention"
    assert_matches(case.run(), case.expected(), slack=slack)


@pytest.mark.parametrize(
    ("rows", "window", "operator"),
    [
        ([(40, 20), (0, 0), (3, 1), (0, 33)], None, "varlen_attn"),
        ([(40, 20), (9, 20)], 7, "varlen_attn"),
        ([(300, 1), (200, 1), (5, 20)], None, "these operators on one batch of rows at a time"),
    ],
)
def test_deepseeks_prefill_over_any_pages_stays_fused(install_cuda, rows, window, operator):
    install_cuda()
    layer = SlidingWindowAttention(4, 192, window, num_kv_heads=2, backend="cuda")
    scene = Scene(layer, rows, 3, "head-major", torch.bfloat16, value_size=128)
    assert paged_operator(scene, packed=window is None) == f"uses {operator}"


@pytest.mark.parametrize("window", [None, 1, 6])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("queries", "offsets"), [(30, None), (4, None), (30, [0, 0, 9, 30]), (12, [0, 3, 20, 30])]
)
def test_varlen_attention(install_cuda, window, causal, queries, offsets):
    install_cuda()
    layer = SlidingWindowAttention(4, 64, window, num_kv_heads=2, causal=causal, backend="cuda")
    query, key, value = qkv(30, 64, torch.bfloat16, batch=1 if offsets else 2)
    case = Case(
        layer, [query[:, -queries:], key, value], {"cu_seqlens": torch.tensor(offsets)} if offsets else {}
    )
    tensors, call = case.arguments()
    assert layer.explain(*tensors, **call).startswith("uses varlen_attn")
    assert_matches(case.run(), case.expected(), slack=operator_slack("cuda", value))


@pytest.mark.skipif(
    "window_size" not in inspect.signature(varlen.varlen_attn).parameters, reason="torch < 2.11"
)
@pytest.mark.parametrize("paged", [False, True])
def test_the_real_varlen_attn_takes_our_arguments(monkeypatch, paged):
    monkeypatch.setattr(devices, "has_flash", lambda device: True)
    layer = SlidingWindowAttention(4, 64, 6, num_kv_heads=2, keep_first=2, backend="cuda")
    tensors = [x.to("meta") for x in qkv(30, 64, torch.float16, batch=2)]
    call = {"cache": layer.new_cache()} if paged else {}
    assert layer.explain(*tensors, **call).startswith("uses varlen_attn")
    assert layer(*tensors, **call).shape == (2, 30, 4, 64)
