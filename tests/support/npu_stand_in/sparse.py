"""The indexer and the attention to chosen latents, for batches over pages."""

import torch

from tests.support.npu_stand_in.chip import HALVES, Chip, has_values, require

CHIPS = ("A2", "A3", "950")


def check_pages(query, pool, table, lengths, layout, *others):
    require(layout == "PA_BSND", "only pages are modelled")
    require(
        all(x.is_contiguous() for x in (query, pool, table, lengths, *others)), "inputs must be contiguous"
    )
    require(query.dim() == pool.dim() == 4 and pool.shape[2] == 1, "bad shape")
    require(pool.shape[1] % 16 == 0 and pool.shape[1] <= 1024, "bad page size")
    require(table.dtype == lengths.dtype == torch.int32, "the table and the lengths are int32")
    require(table.shape[:1] == lengths.shape == query.shape[:1], "each sequence needs a table and a length")
    require(not has_values(lengths) or lengths.max() <= table.shape[1] * pool.shape[1], "too few pages")


def visible_counts(query, lengths):
    """Under `sparse_mode=3` the last query sees all keys. The result is `[B, S, 1]`."""
    return (lengths[:, None] + torch.arange(1 - query.shape[1], 1, device=query.device))[..., None]


class Sparse(Chip):
    def npu_lightning_indexer(
        self,
        query,
        key,
        weights,
        *,
        actual_seq_lengths_key,
        block_table,
        layout_key="BSND",
        sparse_count=2048,
    ):
        self.enter("npu_lightning_indexer", CHIPS, HALVES, query, key, weights)
        check_pages(query, key, block_table, actual_seq_lengths_key, layout_key, weights)
        require(query.shape[3] == key.shape[3] == 128 and weights.shape == query.shape[:3], "bad heads")
        require(
            query.shape[2] in ((8, 16, 24, 32, 64) if self.chip == "950" else range(65)), "bad head count"
        )
        require(sparse_count in (*range(1, 2049), *range(3072, 8193, 1024)), "bad sparse_count")
        keys = key[block_table.long(), :, 0].flatten(1, 2).float()
        scores = (torch.einsum("bsnd,bkd->bsnk", query.float(), keys).relu() * weights[..., None]).sum(dim=2)
        counts = visible_counts(query, actual_seq_lengths_key)
        scores = scores.masked_fill(torch.arange(keys.shape[1], device=key.device) >= counts, -torch.inf)
        scores = torch.nn.functional.pad(scores, (0, sparse_count), value=-torch.inf)
        best = scores.argsort(descending=True, stable=True)[..., :sparse_count]
        return best.where(best < counts, -1).int()[:, :, None], query.new_empty(0)

    def npu_sparse_flash_attention(
        self, query, key, value, sparse_indices, scale_value, *, block_table, actual_seq_lengths_kv,
        query_rope, key_rope, layout_kv="BSND", attention_mode=0,
    ):  # fmt: skip
        self.enter("npu_sparse_flash_attention", CHIPS, HALVES, query, key, value, query_rope, key_rope)
        others = sparse_indices, query_rope, key_rope
        check_pages(query, key, block_table, actual_seq_lengths_kv, layout_kv, *others)
        require(attention_mode == 2 and key.shape == value.shape, "it attends to latents only")
        require([x.shape[3] for x in (query, key, query_rope, key_rope)] == [512, 512, 64, 64], "bad sizes")
        require(query.shape[2] in (1, 2, 4, 8, 16, 32, 64, 128), "bad head count")
        require(sparse_indices.dtype == torch.int32, "the indices are int32")
        require(sparse_indices.shape[:3] == (*query.shape[:2], 1), "bad shape of the indices")
        indices, page_size = sparse_indices[:, :, 0].long(), key.shape[1]
        valid = (indices >= 0) & (indices < visible_counts(query, actual_seq_lengths_kv))
        valid = valid.cumprod(dim=2).bool()  # it reads no further than the first that is not
        indices = indices.where(valid, 0)
        pages = block_table.long().gather(1, indices.flatten(1) // page_size).view_as(indices)
        latents, ropes = (x[pages, indices % page_size, 0].float() for x in (key, key_rope))
        scores = query.float() @ latents.mT + query_rope.float() @ ropes.mT
        weights = (scores * scale_value).masked_fill(~valid[:, :, None], -torch.inf).softmax(dim=3)
        return (weights @ latents).to(query.dtype), *[query.new_empty(0, dtype=torch.float32)] * 2
