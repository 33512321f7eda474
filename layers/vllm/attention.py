"""An attention backend for vLLM: one `SlidingWindowAttention` call on its pages for each layer and step."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from layers import SlidingWindowAttention
from layers.backends.ops import Keys, Paging
from layers.cache.paged_kv import ExternalStep, PagedKV, checked_keys
from layers.cache.protocol import Cache
from layers.cache.spec import Retention
from layers.vllm.default_backend import NAME, refusal

# A drafting model's rows hold tokens that must not be stored, and we store the last tokens of every row.
DRAFTERS_WITHOUT_A_MODEL = ("ngram", "ngram_gpu", "suffix")
_VLLM = Cache()  # stands for the owner of the pages


@dataclass
class AttentionMetadata:
    """Holds what the layers of one cache group share. Tokens past the first `tokens` are padding."""

    tokens: int
    cu_seqlens_q: Tensor
    block_table: Tensor
    lengths: Tensor
    longest: int  # at least the greatest of the lengths
    checked: dict[object, Paging | None] = field(default_factory=dict)

    def keys(self, pages: tuple[Tensor, ...], query: Tensor, retention: Retention) -> Keys:
        """Check a layer's pages. Like layers share one check, which costs more than a short attention."""
        key_pages, value_pages = pages
        layout = retention, key_pages.shape, key_pages.dtype, query.shape
        if (paging := self.checked.get(layout)) is None:
            table = self.block_table[:, : -(-self.longest // key_pages.shape[1])]
            cache = PagedKV(key_pages, value_pages, table, self.lengths)
            paging = self.checked[layout] = checked_keys(cache, query, self.cu_seqlens_q, retention).paging
        return Keys(key_pages, value_pages, None, paging)


class Builder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        drafting = vllm_config.speculative_config
        if drafting is not None and drafting.method not in DRAFTERS_WITHOUT_A_MODEL:
            raise refusal([f"speculative decoding by {drafting.method!r} not supported"])

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> AttentionMetadata:
        batch, rows = common_attn_metadata, common_attn_metadata.num_reqs
        if batch.causal is not True:
            raise refusal(["non-causal attention not supported"])
        return AttentionMetadata(
            int(batch.query_start_loc_cpu[rows]),
            batch.query_start_loc[: rows + 1],
            batch.block_table_tensor[:rows],
            batch.seq_lens[:rows],
            batch.max_seq_len,
        )


class Impl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **options: Any,
    ) -> None:
        # The backend's selection has looked at everything but these.
        unknown = [
            name for name, value in {"alibi_slopes": alibi_slopes, **options}.items() if value is not None
        ]
        if unknown:
            raise refusal([f"{name} not supported" for name in unknown])
        self.attention = SlidingWindowAttention(
            num_heads,
            head_size,
            sliding_window,
            num_kv_heads=num_kv_heads,
            scale=scale,
            softcap=logits_soft_cap or None,
        )
        self.attention.sinks = sinks  # type: ignore[assignment]  # the model's own, loaded later
        self.owns_pages = kv_sharing_target_layer_name is None
        self.num_heads, self.num_kv_heads = num_heads, self.attention.num_kv_heads
        self._kv_cache: Tensor | None = None
        self._pages: tuple[Tensor, ...] = ()
        self.head_size, self.scale, self.kv_cache_dtype = head_size, scale, kv_cache_dtype

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: AttentionMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """Attend `query` into `output`, both `[T, N, D]`. `kv_cache` is `[pages, Nkv, page_size, 2 * D]`."""
        if output_scale is not None or output_block_scale is not None:
            raise refusal(["quantised outputs not supported"])
        step, attention = attn_metadata, self.attention
        if step is None:  # vLLM is measuring memory, and has no pages yet
            return output.zero_()
        if kv_cache is not self._kv_cache:  # the views take longer to make than a short row's attention
            self._kv_cache, self._pages = kv_cache, self.pages(kv_cache)
        real = None, slice(step.tokens)  # as a batch of one row
        query = query[real]
        if self.owns_pages and key is not None and value is not None:
            key, value = key[real], value[real]
        else:
            key = value = None
        cache = ExternalStep(_VLLM, query.shape[:2], partial(step.keys, self._pages, query), writes=True)
        output[real] = attention(query, key, value, cache=cache)
        return output

    def pages(self, kv_cache: Tensor) -> tuple[Tensor, ...]:
        """Return the views `[pages, page_size, Nkv, D]` of the keys and of the values."""
        count, _, page_size, _ = kv_cache.shape
        if kv_cache.is_cpu:
            # A head's keys and then its values, as in vLLM's CPU backend. Reading them in turns, token by
            # token, makes long decode steps a third slower.
            halves = kv_cache.view(count, self.num_kv_heads, 2, page_size, self.head_size)
            return halves.permute(2, 0, 3, 1, 4).unbind()
        halves = kv_cache.view(count, self.num_kv_heads, page_size, 2, self.head_size)
        return halves.permute(3, 0, 2, 1, 4).unbind()


class Backend(AttentionBackend):
    """vLLM takes whatever is not claimed here as unsupported."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...] | None:
        return (KVCacheLayout.LBHNC,) if current_platform.is_cpu() else None

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return not current_platform.is_cpu()  # the other end would not know the order within our pages
