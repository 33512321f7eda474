"""The vendors' operators over pages where they lie, on their stand-ins."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layers import PagedKV, SlidingWindowAttention
from layers.backends.common.page_format import page_format
from layers.backends.cuda import kernels
from layers.backends.npu import devices
from layers.cache.kv_cache import KVCache
from layers.cache.spec import KVSpec, Retention
from tests.support.attention import expected, feed, heads, qkv
from tests.support.oracles import assert_matches, operator_slack
from tests.support.pages import LAYOUTS, Scene

TABLE = {"npu": "npu_fused_infer_attention_score with a block table", "cuda": "varlen_attn"}
DECODE = {**TABLE, "cuda": "triton paged attention"}
IN_RUNS = "these operators on one batch of rows at a time"

pytestmark = pytest.mark.usefixtures("on_stand_ins")


@pytest.fixture(params=["npu", "cuda"])
def vendor(request, install_npu, install_cuda):
    """The backend's name, and its stand-in."""
    return request.param, install_npu("A3") if request.param == "npu" else install_cuda()


def first_line(explanation):
    return explanation.split("\n")[0].removeprefix("uses ")


def check_steps(layer, cache, tensors, sizes, used, mask=None):
    """Feeds chunks, compares the end of each with brute force, and gives the operators that each used."""
    end, operators = 0, []
    for size in sizes:
        own, end = slice(end, end + size), end + size
        masks = (None, None) if mask is None else (mask[:, own], mask[:, :end])
        used.clear()
        output = layer(*(x[:, own] for x in tensors), cache=cache, key_mask=masks[0])[:, -2:]
        operators.append(set(used))
        query, key, value = (x[:, :end] for x in tensors)
        truth = expected(layer, query[:, -output.shape[1] :], key, value, key_mask=masks[1])
        assert_matches(output, truth, slack=operator_slack(layer.backend, value))
    return operators


@pytest.mark.parametrize(
    ("pages", "options"),
    [(None, {}), (0.1, {"keep_first": 2}), (1, {}), (1.5, {"learned_sinks": True}), (2, {"keep_first": 3})],
)
def test_decode_goes_round_a_ring_without_a_copy(vendor, pages, options):
    name, stand_in = vendor
    page = page_format(name, torch.device("cpu")).size
    layer = SlidingWindowAttention(
        4, 16, pages and int(pages * page), num_kv_heads=2, backend=name, **options
    )
    sizes = [page - 7, 5, 1, 1, 1, 1, page - 4, 1, 1, 1, 1, 20, 1, page // 2, 1]
    tensors = qkv(sum(sizes), dtype=torch.float16, batch=2)
    operators = check_steps(layer, layer.new_cache(), tensors, sizes, stand_in.used)
    assert all(DECODE[name] in used for size, used in zip(sizes, operators, strict=True) if size <= 5)


@pytest.mark.parametrize("window", [None, 100])
def test_padded_decode_on_an_npu(install_npu, window):
    npu, layer = install_npu("A3"), SlidingWindowAttention(4, 16, window, num_kv_heads=2, backend="npu")
    mask = (torch.rand(2, 140) < 0.8) & (torch.arange(140) > torch.tensor([[127], [0]]))
    tensors, sizes = qkv(140, dtype=torch.float16, batch=2), [126] + [1] * 14
    operators = check_steps(layer, layer.new_cache(), tensors, sizes, npu.used, mask)
    assert "npu_fused_infer_attention_score" in operators[0]
    assert all(TABLE["npu"] in used for used in operators[1:])


def latent_attention(count, window, tokens):
    """Return a layer over DeepSeek's latents, its cache, and its queries, keys and values."""
    layer = SlidingWindowAttention(count, 576, window, num_kv_heads=1, backend="npu")
    query, latent = (heads(2, tokens, n, 576, torch.float16) for n in (count, 1))
    cache = KVCache({"kv": KVSpec("npu", Retention(window), values_in_keys=True)})
    return layer, cache, (query, latent, latent[..., :512])


@pytest.mark.parametrize(
    ("chip", "count", "window", "padded", "operator"),
    [
        ("A3", 3, None, False, TABLE["npu"]),
        ("950", 3, 5, False, "npu_sparse_flash_attention"),
        ("A2", 1, None, True, "npu_sparse_flash_attention"),
    ],
)
def test_latents_on_an_npu(install_npu, chip, count, window, padded, operator):
    npu, (layer, cache, tensors) = install_npu(chip), latent_attention(count, window, 260)
    mask = (torch.rand(2, 260) < 0.8) & (torch.arange(260) > torch.tensor([[256], [0]])) if padded else None
    operators = check_steps(layer, cache, tensors, [254, 4, 1, 1], npu.used, mask)
    assert operators[-3:] == [{"npu_scatter_pa_kv_cache", operator}] * 3


def test_a_decode_step_gives_an_npu_the_latents_where_they_lie(install_npu, monkeypatch):
    npu, (layer, cache, tensors), read = install_npu("A3"), latent_attention(2, None, 6), []
    operator = devices.library().npu_fused_infer_attention_score

    def infer(query, key, value, **options):
        read.append([x.data_ptr() for x in (options["key_rope"], key)])
        return operator(query, key, value, **options)

    monkeypatch.setattr(devices.library(), "npu_fused_infer_attention_score", infer)
    check_steps(layer, cache, tensors, [5, 1], npu.used)
    assert read[-1] == [x.data_ptr() for x in cache.manager.state().storages[0].stored]


@pytest.mark.parametrize(("chip", "backend_then"), [("310P", "npu"), ("A3", "reference"), ("A3", "cpu")])
def test_split_latents_serve_any_operator(install_npu, chip, backend_then):
    npu, (layer, cache, tensors) = install_npu(chip), latent_attention(2, None, 9)
    layer(*(x[:, :5] for x in tensors), cache=cache)
    cache.select([1, 0])
    layer.backend, tensors = backend_then, [x.flip(0) for x in tensors]
    output = feed(layer, cache, [x[:, 5:] for x in tensors], [3, 1])
    assert_matches(output, expected(layer, *tensors)[:, 5:])
    assert (TABLE["npu"] in npu.used) == (chip == "A3")


@pytest.mark.parametrize(
    ("chip", "layout", "operator"),
    [
        ("A3", None, "npu_scatter_pa_kv_cache"),
        ("310P", None, "npu_scatter_nd_update_"),
        ("A2", "token-major", "npu_scatter_pa_kv_cache"),
        ("A2", "head-major", "npu_scatter_nd_update_"),
    ],
)
def test_an_npu_never_assigns_by_index(install_npu, chip, layout, operator):
    npu, layer = install_npu(chip), SlidingWindowAttention(4, 16, 4, num_kv_heads=2, backend="npu")
    scene = Scene(layer, [(9, 1), (0, 6)], 16, layout or "token-major", torch.float16)
    tensors, call = scene.arguments()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        if layout is None:
            tensors = qkv(7, dtype=torch.float16)
            output = feed(layer, layer.new_cache(), tensors, [5, 1, 1])
        else:
            output = layer(*tensors, **call)
    assert operator in npu.used
    assert not [event.name for event in profile.events() if "index_put" in event.name]
    if layout is None:
        assert_matches(output, expected(layer, *tensors), slack=operator_slack("npu", tensors[2]))
    else:
        scene.check(output)


@pytest.mark.parametrize(
    ("rows", "window", "on_npu", "on_cuda"),
    [
        ([(300, 1), (0, 17), (21, 3)], None, "table", IN_RUNS),
        ([(300, 1), (4, 1)], None, IN_RUNS, DECODE["cuda"]),
        ([(300, 17), (9, 0), (4, 1)], None, IN_RUNS, "table"),
        ([(263, 17), (3, 2)], 8, "table", "table"),  # its window starts with a page
        ([(264, 17), (3, 2)], 8, IN_RUNS, "table"),  # there is a NaN before it
    ],
)
def test_a_callers_packed_rows(vendor, rows, window, on_npu, on_cuda):
    name, stand_in = vendor
    scene = Scene(
        SlidingWindowAttention(4, 128, window, num_kv_heads=2, backend=name), rows, 256, dtype=torch.half
    )
    tensors, call = scene.arguments()
    wanted = on_npu if name == "npu" else on_cuda
    assert first_line(scene.layer.explain(*tensors, **call)) == (TABLE[name] if wanted == "table" else wanted)
    scene.check(scene.layer(*tensors, **call))
    assert {TABLE[name], DECODE[name]} & stand_in.used


@pytest.mark.parametrize("rows", [[(200, 1), (200, 1)], [(200, 1)], [(200, 20), (150, 3)]])
@pytest.mark.parametrize("triton", [True, False])
def test_cuda_takes_a_callers_pages_with_or_without_triton(install_cuda, monkeypatch, rows, triton):
    card, layer = install_cuda(), SlidingWindowAttention(4, 16, num_kv_heads=2, backend="cuda")
    if not triton:
        monkeypatch.setattr(kernels, "_is_interpreted", lambda: None)
    scene = Scene(layer, rows, 256, dtype=torch.float16)
    tensors, call = scene.arguments()
    scene.check(layer(*tensors, **call))
    assert card.used == {(DECODE if triton and rows[0][1] == 1 else TABLE)["cuda"]}


def test_rows_that_share_their_pages(vendor):
    layer, (query, key, value) = SlidingWindowAttention(4, 16, num_kv_heads=2, backend=vendor[0]), qkv(256)
    cache = PagedKV(key.half(), value.half(), torch.zeros(3, 1, dtype=torch.int32), torch.full((3,), 256))
    query = query[0, :3, None].half()
    truth = expected(layer, query, *(x.half().expand(3, -1, -1, -1) for x in (key, value)))
    assert_matches(
        layer(query, None, None, cache=cache), truth, slack=operator_slack(vendor[0], value.half())
    )


def test_any_pages_of_a_caller(vendor):
    name, stand_in = vendor
    reached = []

    @settings(max_examples=40)
    @given(st.data())
    def check(data):
        def pick(*choices):
            return data.draw(st.sampled_from(choices))

        layer = SlidingWindowAttention(
            pick(2, 6), pick(16, 128), pick(None, None, 5, 300), num_kv_heads=pick(1, 2),
            learned_sinks=pick(False, True), backend=name,
        )  # fmt: skip
        level = pick(None, 1, 3, 17)
        rows = [(pick(0, 9, 127, 260), level or pick(1, 0, 4, 17)) for _ in range(pick(1, 2, 3))]
        rows[0] = rows[0][0], rows[0][1] or 1
        layout = pick(*LAYOUTS, "token-major", "head-major")
        scene = Scene(layer, rows, pick(256, 256, 128, 16), layout, torch.float16)
        tensors, call = scene.arguments(packed=level is None)
        stand_in.used.clear()
        scene.check(layer(*tensors, **call))
        reached.append(bool({TABLE[name], DECODE[name]} & stand_in.used))

    check()
    assert all(reached) if name == "cuda" else 8 <= sum(reached) < len(reached)


def test_a_graph_reads_a_callers_pages_in_place_on_cuda(install_cuda, graphs):
    install_cuda()
    layer = SlidingWindowAttention(4, 16, num_kv_heads=2, backend="cuda")
    compiled = torch.compile(layer, backend=graphs, fullgraph=True)
    for rows in ([(300, 1), (0, 3)], [(9, 2), (270, 2)]):
        scene = Scene(layer, rows, 256, dtype=torch.float16)
        tensors, call = scene.arguments()
        scene.check(compiled(*tensors, **call))
    assert len(graphs.seen) == 1
    assert "attend_triton" in graphs.seen[0].code
