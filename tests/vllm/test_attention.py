"""The attention backend as vLLM's `Attention` layer drives it, against vLLM's CPU backend."""

from itertools import accumulate, count
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionType, CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import get_attn_backend
from vllm.v1.kv_cache_interface import AttentionSpec

from layers.vllm.attention import Backend

NAMES = (f"model.layers.{number}.attn" for number in count())


@pytest.fixture(autouse=True)
def _a_model(vllm_config):
    vllm_config.model_config = SimpleNamespace(
        dtype=torch.float32, is_mm_prefix_lm=False, rswa_window=None, get_num_attention_heads=None
    )
    with torch.no_grad():
        yield


class Layer:
    """A layer of the named backend with its pages, and the model runner's part of a step."""

    def __init__(self, config, backend, heads, dtype=torch.float32, page_size=32, pages=64, **options):
        num_heads, kv_heads, size = heads
        config.attention_config.backend = backend and AttentionBackendEnum[backend]
        config.model_config.dtype = dtype
        self.name, self.page_size = next(NAMES), page_size
        with set_default_torch_dtype(dtype):
            self.module = Attention(num_heads, size, size**-0.5, kv_heads, prefix=self.name, **options)
        self.module.kv_cache = torch.zeros(pages, kv_heads, page_size, 2 * size, dtype=dtype)
        spec = AttentionSpec(block_size=page_size, num_kv_heads=kv_heads, head_size=size, dtype=dtype)
        self.builder = self.module.attn_backend.get_builder_cls()(spec, [self.name], config, "cpu")

    def step(self, rows, table, query, key, value, **batch_options):
        """`rows` has each row's queries, and its length with them."""
        cu_seqlens = torch.tensor([0, *accumulate(queries for queries, _ in rows)], dtype=torch.int32)
        slots = (table.long()[:, :, None] * self.page_size + torch.arange(self.page_size)).flatten(1)
        slots = torch.cat([slots[row, end - queries : end] for row, (queries, end) in enumerate(rows)])
        slots = torch.nn.functional.pad(slots, (0, len(query) - len(slots)), value=-1)
        lengths = torch.tensor([length for _, length in rows], dtype=torch.int32)
        batch = CommonAttentionMetadata(
            cu_seqlens, cu_seqlens, lengths, len(rows), len(query), int(cu_seqlens.diff().max()),
            int(lengths.max()), table, slots, **batch_options,
        )  # fmt: skip
        context = ForwardContext(
            no_compile_layers={self.name: self.module},
            attn_metadata={self.name: self.builder.build(0, batch)},
            slot_mapping={self.name: slots},
        )
        with override_forward_context(context):
            return self.module(query.flatten(1), key, value)[: cu_seqlens[-1]]


def tokens_for(rows, heads, dtype=torch.float32, padding=0):
    """Slices of one projection, as models pass them."""
    num_heads, kv_heads, size = heads
    fused = torch.randn(sum(queries for queries, _ in rows) + padding, num_heads + 2 * kv_heads, size)
    return fused.to(dtype).split([num_heads, kv_heads, kv_heads], dim=1)


def compare(config, rows, heads, dtype=torch.float32, page_size=32, padding=0, **options):
    width = -(-max(length for _, length in rows) // page_size)
    table = torch.randperm(len(rows) * width, dtype=torch.int32).view(-1, width)
    ours, theirs = (
        Layer(config, backend, heads, dtype, page_size, table.numel(), **options)
        for backend in (None, "CPU_ATTN")
    )
    assert ours.module.attn_backend is Backend and theirs.module.attn_backend is not Backend
    # The past is stored as the engine would find it, each backend in its own layout.
    past = torch.randn(2, table.numel() * page_size, *heads[1:]).to(dtype)
    everywhere = torch.arange(past.shape[1])
    theirs.module.impl.do_kv_cache_update(theirs.module, *past, theirs.module.kv_cache, everywhere)
    for pages, tokens in zip(ours.module.impl.pages(ours.module.kv_cache), past, strict=True):
        pages.copy_(tokens.view_as(pages))

    tokens = tokens_for(rows, heads, dtype, padding)
    got, wanted = ours.step(rows, table, *tokens), theirs.step(rows, table, *tokens)
    tolerance = max(1e-5, 2 * torch.finfo(dtype).eps) * wanted.abs().max().item()
    torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize("window", [None, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("heads", "page_size"), [((4, 4, 64), 96), ((8, 2, 128), 128), ((9, 3, 64), 128)])
@pytest.mark.parametrize(
    "rows",
    [
        [(1, 213), (1, 1), (1, 312), (1, 7), (1, 7812)],
        [(2345, 2345), (5, 5), (3, 16), (134, 5131)],
        [(992, 2456), (1, 1234), (98, 1145), (1, 4162), (2345, 2345)],
    ],
    ids=["decode", "prefill", "mixed"],
)
def test_the_grid_of_vllms_kernel_test(vllm_config, rows, heads, page_size, dtype, window):
    compare(vllm_config, rows, heads, dtype, page_size, per_layer_sliding_window=window)


@settings(max_examples=60)
@given(
    rows=st.lists(st.tuples(st.integers(1, 70), st.integers(0, 200)), min_size=1, max_size=5),
    window=st.none() | st.integers(1, 100),
    softcap=st.sampled_from([None, 2.0, 50.0]),
    has_sinks=st.booleans(),
    padding=st.integers(0, 3),
)
def test_windows_soft_caps_and_sinks(vllm_config, rows, window, softcap, has_sinks, padding):
    sinks = torch.nn.Parameter(3 * torch.randn(6), requires_grad=False) if has_sinks else None
    options = {"per_layer_sliding_window": window, "logits_soft_cap": softcap, "sinks": sinks}
    compare(vllm_config, [(new, new + old) for new, old in rows], (6, 2, 64), padding=padding, **options)


def test_padding_is_not_stored_and_a_sharing_layer_stores_nothing(vllm_config):
    heads, rows, table = (4, 2, 64), [(40, 40), (0, 0)], torch.tensor([[5, 2], [0, 0]], dtype=torch.int32)
    owner = Layer(vllm_config, None, heads)
    sharer = Layer(vllm_config, None, heads, kv_sharing_target_layer_name=owner.name)
    pages = sharer.module.kv_cache = owner.module.kv_cache
    query, key, value = tokens_for(rows, heads, padding=8)
    wanted, stored = owner.step(rows, table, query, key, value), pages.clone()
    assert pages.count_nonzero() == 2 * key[:40].numel()
    assert torch.equal(sharer.step(rows, table, query, key + 1, value + 1), wanted)
    assert torch.equal(pages, stored)


def test_a_bad_table_is_an_error_and_stores_nothing(vllm_config):
    heads, rows = (4, 2, 64), [(40, 40)]
    layer = Layer(vllm_config, None, heads, pages=8)
    with pytest.raises(ValueError, match=r"block_table\[0, 1\]"):
        layer.step(rows, torch.tensor([[1, 8]], dtype=torch.int32), *tokens_for(rows, heads))
    assert not layer.module.kv_cache.any()


def test_off_the_cpu_a_tokens_value_follows_its_key(vllm_config):
    """As vLLM's GPU backends and connectors expect, in either order of heads and tokens."""
    impl = Layer(vllm_config, None, (4, 2, 64)).module.impl
    by_head = torch.empty(8, 2, 16, 128, device="meta")
    for cache in (by_head, by_head.transpose(1, 2).contiguous().transpose(1, 2)):
        for got, wanted in zip(impl.pages(cache), cache.transpose(1, 2).chunk(2, dim=-1), strict=True):
            assert (got.shape, got.stride()) == (wanted.shape, wanted.stride())
            assert got.storage_offset() == wanted.storage_offset()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype"),
        ({"use_mla": True}, "MLA"),
        ({"use_sparse": True}, "sparse"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"attn_type": AttentionType.ENCODER_ONLY}, "encoder_only"),
        ({"attn_type": AttentionType.ENCODER_DECODER}, "encoder_decoder"),
    ],
)
def test_selection_refuses(options, reason):
    with pytest.raises(ValueError, match=f"ropewalk.*{reason}.*--attention-backend"):
        get_attn_backend(**{"head_size": 64, "dtype": torch.float32, "kv_cache_dtype": "auto"} | options)


@pytest.mark.parametrize("options", [{"alibi_slopes": [1.0, 0.5]}, {"dual_chunk_attention_config": {}}])
def test_a_layer_refuses(vllm_config, options):
    with pytest.raises(ValueError, match=f"ropewalk.*{next(iter(options))}"):
        Layer(vllm_config, "ROPEWALK", (2, 2, 64), **options)


def test_a_drafting_model_is_refused(vllm_config):
    vllm_config.speculative_config = SimpleNamespace(method="ngram", enable_adaptive_verification=False)
    Layer(vllm_config, None, (2, 2, 64))
    vllm_config.speculative_config.method = "eagle3"
    with pytest.raises(ValueError, match=r"ropewalk.*eagle3"):
        Layer(vllm_config, None, (2, 2, 64))


def test_non_causal_attention_is_refused(vllm_config):
    heads, rows = (2, 2, 64), [(3, 3)]
    layer = Layer(vllm_config, None, heads)
    with pytest.raises(ValueError, match="non-causal"):
        layer.step(rows, torch.ones(1, 1, dtype=torch.int32), *tokens_for(rows, heads), causal=False)
    vllm_config.attention_config.use_non_causal = True
    with pytest.raises(ValueError, match="non-causal"):
        Layer(vllm_config, None, heads)
