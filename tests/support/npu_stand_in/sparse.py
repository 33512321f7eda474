"""The indexer and the attention to chosen latents, for packed queries over pages."""

import torch

from tests.support.npu_stand_in.chip import HALVES, Chip, has_values, require

CHIPS = ("A2", "A3", "950")


def pages_and_counts(query, pool, table, ends, lengths, layouts, *others):
    """Return each query's pages, and how many keys it sees: under `sparse_mode=3`, a row's last sees all."""
    require(layouts == ("TND", "PA_BSND"), "only packed queries over pages are modelled")
    tensors = query, pool, table, ends, lengths, *others
    require(all(x.is_contiguous() for x in tensors), "inputs must be contiguous")
    require(query.dim() == 3 and pool.dim() == 4 and pool.shape[2] == 1, "bad shape")
    require(pool.shape[1] % 16 == 0 and pool.shape[1] <= 1024, "bad page size")
    require(table.dtype == ends.dtype == lengths.dtype == torch.int32, "the table and the lengths are int32")
    require(table.shape[:1] == ends.shape == lengths.shape, "each sequence needs a table and two lengths")
    if has_values(lengths):
        require(ends[-1] == len(query) and lengths.max() <= table.shape[1] * pool.shape[1], "bad lengths")
    numbers = torch.arange(len(query), device=query.device)
    rows = (numbers[:, None] >= ends).sum(dim=1)
    return table[rows].long(), ((lengths - ends)[rows] + numbers + 1)[:, None]


class Sparse(Chip):
    def npu_lightning_indexer(
        self, query, key, weights, *, actual_seq_lengths_query, actual_seq_lengths_key, block_table,
        layout_query="BSND", layout_key="BSND", sparse_count=2048,
    ):  # fmt: skip
        self.enter("npu_lightning_indexer", CHIPS, HALVES, query, key, weights)
        lengths, layouts = (actual_seq_lengths_query, actual_seq_lengths_key), (layout_query, layout_key)
        pages, counts = pages_and_counts(query, key, block_table, *lengths, layouts, weights)
        require(query.shape[2] == key.shape[3] == 128 and weights.shape == query.shape[:2], "bad heads")
        require(query.shape[1] in (8, 16, 24, 32, 64), "not every SoC takes so many heads")
        require(0 < sparse_count <= 2048 or sparse_count in range(3072, 8193, 1024), "bad sparse_count")
        scores = torch.einsum("tnd,pkd->tnpk", query.float(), key[:, :, 0].float()).relu()
        scores = (scores * weights[..., None, None]).sum(dim=1)
        scores = scores.take_along_dim(pages[..., None], dim=1).flatten(1)
        scores = scores.masked_fill(torch.arange(scores.shape[1], device=key.device) >= counts, -torch.inf)
        scores = torch.nn.functional.pad(scores, (0, sparse_count), value=-torch.inf)
        best = scores.argsort(descending=True, stable=True)[:, :sparse_count]
        return best.where(best < counts, -1).int()[:, None], query.new_empty(0)

    def npu_sparse_flash_attention(
        self, query, key, value, sparse_indices, scale_value, *, block_table, actual_seq_lengths_query,
        actual_seq_lengths_kv, query_rope, key_rope, layout_query="BSND", layout_kv="BSND", attention_mode=0,
    ):  # fmt: skip
        self.enter("npu_sparse_flash_attention", CHIPS, HALVES, query, key, value, query_rope, key_rope)
        lengths, layouts = (actual_seq_lengths_query, actual_seq_lengths_kv), (layout_query, layout_kv)
        others = sparse_indices, query_rope, key_rope
        pages, counts = pages_and_counts(query, key, block_table, *lengths, layouts, *others)
        require(attention_mode == 2 and key.shape == value.shape, "it attends to latents only")
        require([x.shape[-1] for x in (query, key, query_rope, key_rope)] == [512, 512, 64, 64], "bad sizes")
        require(query.shape[1] in (1, 2, 4, 8, 16, 32, 64, 128), "bad head count")
        require(sparse_indices.dtype == torch.int32, "the indices are int32")
        require(sparse_indices.shape[:2] == (len(query), 1), "bad shape of the indices")
        indices, page_size = sparse_indices[:, 0].long(), key.shape[1]
        valid = (indices >= 0) & (indices < counts)
        valid = valid.cumprod(dim=1).bool()  # it reads no further than the first that is not
        indices = indices.where(valid, 0)
        places = pages.gather(1, indices // page_size), indices % page_size
        latents, ropes = (x[:, :, 0][places].float() for x in (key, key_rope))
        scores = query.float() @ latents.mT + query_rope.float() @ ropes.mT
        weights = (scores * scale_value).masked_fill(~valid[:, None], -torch.inf).softmax(dim=2)
        return (weights @ latents).to(query.dtype), *[query.new_empty(0, dtype=torch.float32)] * 2
