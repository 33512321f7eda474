"""The attention operators. They read every key below a row's length, so a NaN under a mask spreads."""

import torch

from tests.support.npu_stand_in.chip import FLOATS, HALVES, Chip, has_values, require

MAX = 2147483647
INFER = "npu_fused_infer_attention_score"
PACKED_SIZES = [(128, 128), (192, 128), (192, 192)]


class Attention(Chip):
    def npu_fused_infer_attention_score(self, query, key, value, **options):
        name = INFER if options.get("block_table") is None else f"{INFER} with a block table"
        self.enter(name, ("A2", "A3", "950"), HALVES, query, key, value)
        return infer(query, key, value, None, PACKED_SIZES, **options)

    def npu_fused_infer_attention_score_v2(
        self, query, key, value, *, actual_seq_qlen=None, actual_seq_kvlen=None, num_query_heads=1,
        softmax_scale=1.0, learnable_sink=None, **options,
    ):  # fmt: skip
        self.enter(f"{INFER}_v2", ("A2", "A3"), HALVES, query, key, value)
        if learnable_sink is not None:
            require(
                learnable_sink.dtype == torch.bfloat16 and learnable_sink.shape == (num_query_heads,),
                "bad sink",
            )
            require(options.get("input_layout") == "TND" and value.shape[-1] <= 128, "sinks need TND")
        sizes = [*PACKED_SIZES, *([(64, 64)] if key.shape[1] == query.shape[1] else [])]
        return infer(
            query, key, value, learnable_sink, sizes, actual_seq_lengths=actual_seq_qlen,
            actual_seq_lengths_kv=actual_seq_kvlen, num_heads=num_query_heads, scale=softmax_scale, **options,
        )  # fmt: skip

    def npu_fusion_attention(
        self, query, key, value, head_num, input_layout, *, atten_mask=None, scale=1.0, keep_prob=1.0,
        pre_tockens=MAX, next_tockens=MAX, actual_seq_qlen=None, actual_seq_kvlen=None, sparse_mode=0,
    ):  # fmt: skip
        require(not torch.compiler.is_compiling(), "eager only")
        self.enter("npu_fusion_attention", ("A2", "A3", "950"), FLOATS, query, key, value, backward=True)
        queries = split(query, input_layout, actual_seq_qlen, 1000)
        keys, values = (split(x, input_layout, actual_seq_kvlen, 1000) for x in (key, value))
        _, heads, size = queries[0].shape
        require(heads == head_num and heads <= 256 and value.shape[-1] <= size <= 768, "bad heads")
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
        require(not trains or size <= 512 or self.chip == "950", "no backward for such heads")
        if atten_mask is not None and sparse_mode < 2:
            require(atten_mask.shape[1:] == (1, len(queries[0]), len(keys[0])), "bad mask shape")
        mode = 0 if atten_mask is None else sparse_mode  # with no mask it silently attends to everything
        band = atten_mask, mode, pre_tockens, next_tockens
        outputs, _ = attention(queries, keys, values, scale, *band, None, keep_prob)
        return join(outputs, input_layout), None, None, None, 0, 0, 0


def infer(
    query, key, value, sinks, packed_sizes, *, atten_mask=None, actual_seq_lengths=None,
    actual_seq_lengths_kv=None, block_table=None, query_rope=None, key_rope=None, num_heads=1, scale=1.0,
    pre_tokens=MAX, next_tokens=MAX, input_layout="BSH", num_key_value_heads=0, sparse_mode=0, block_size=0,
    softmax_lse_flag=False,
):  # fmt: skip
    tensors = query, key, value, atten_mask, block_table, query_rope, key_rope
    require(all(x is None or x.is_contiguous() for x in tensors), "inputs must be contiguous")
    require(atten_mask is not None or sparse_mode < 2, "this sparse_mode needs a mask")
    require((query_rope is None) == (key_rope is None), "the rope parts come together")
    kv_heads, latent = num_key_value_heads or num_heads, query_rope is not None
    if latent:
        require((query.shape[-1], query_rope.shape[-1], kv_heads) == (512, 64, 1), "bad latent sizes")
        require(num_heads in (1, 2, 4, 8, 16, 32, 64, 128), "bad latent heads")
        require(not has_values(key) or key.data_ptr() == value.data_ptr(), "the latents are the values too")
        require(block_table is not None and not softmax_lse_flag, "latents need pages, and give no lse")
        require(atten_mask is None or sparse_mode == 3, "latents take no dense mask and no band")
        query, key = torch.cat((query, query_rope), dim=-1), torch.cat((key, key_rope), dim=-1)

    queries = split(query, input_layout, actual_seq_lengths, 4096)
    decodes = all(q.shape[0] == 1 for q in queries)
    if block_table is None:
        keys, values = (split(x, input_layout, actual_seq_lengths_kv, 4096) for x in (key, value))
        slots = keys[0].shape[0]
    else:
        step, most = (16, 1024) if input_layout == "TND" or latent else (16 if decodes else 128, 512)
        require(block_size > 0 and block_size % step == 0 and block_size <= most, "bad block_size")
        require(latent or key.shape == value.shape, "pages of keys and of values are alike")
        paging = input_layout, kv_heads, block_table, block_size, actual_seq_lengths_kv
        keys, values = (from_pages(x, *paging) for x in (key, value))
        slots = block_table.shape[1] * block_size

    (_, heads, size), value_size = queries[0].shape, values[0].shape[2]
    require((heads, keys[0].shape[1]) == (num_heads, kv_heads), "head counts differ")
    if latent:
        require(all(q.shape[0] <= 16 for q in queries), "too many queries over latents")
    else:
        require(heads <= 256 and heads % kv_heads == 0 and heads // kv_heads <= 64, "bad head counts")
        fits = size == value_size and size <= 512 and size % 16 == 0
        require((size, value_size) in packed_sizes if input_layout == "TND" else fits, "bad head size")
        require(input_layout != "TND" or sparse_mode != 4 or value_size <= 128, "no band with such values")
    if decodes:
        require(all(k.shape[0] <= 262_144 for k in keys), "too many keys")
        if sparse_mode >= 2 and not latent:  # the decode branch knows no band
            atten_mask, sparse_mode = None, 0
    if atten_mask is not None and sparse_mode < 2:
        require(input_layout != "TND", "a dense mask needs a batched layout")
        require(atten_mask.shape[1:] == (1, queries[0].shape[0], slots), "bad mask shape")
    band = atten_mask, sparse_mode, pre_tokens, next_tokens
    outputs, sums = attention(queries, keys, values, scale, *band, sinks, 1.0)
    lse = join(sums, "TND" if input_layout == "TND" else "BNSD") if softmax_lse_flag else torch.empty(0)
    return join(outputs, input_layout), lse


def split(x, layout, ends, most):
    """Each sequence as `[S, N, D]`."""
    if layout == "TND":
        require(ends and len(ends) <= most, "bad lengths")
        require(ends[0] > 0 and ends[-1] == len(x), "lengths must be running totals")
        return x.tensor_split(ends[:-1])
    require(layout in ("BSND", "BNSD") and ends is None, "not modelled")
    return (x.transpose(1, 2) if layout == "BNSD" else x).unbind()


def from_pages(pool, layout, heads, table, page_size, lengths):
    require(table.dtype == torch.int32 and table.dim() == 2, "bad block_table")
    require(isinstance(lengths, list) and len(lengths) == table.shape[0], "a table needs host lengths")
    require(layout != "BSND" or pool.dim() == 3, "pages by head need BNSD or TND")
    require(pool.dim() == 4 or pool.shape[2] <= 65_535, "too many channels")
    pool = pool.unflatten(2, (heads, -1)) if pool.dim() == 3 else pool.transpose(1, 2)
    counts = [-(-length // page_size) for length in lengths]
    require(pool.shape[1] == page_size and max(counts) <= table.shape[1], "bad pages")
    require(sum(counts) <= pool.shape[0], "the rows use more pages than there are")
    return [
        pool.index_select(0, table[row, :count]).flatten(0, 1)[:length]
        for row, (count, length) in enumerate(zip(counts, lengths, strict=True))
    ]


def join(outputs, layout):
    if layout == "TND":
        return torch.cat(outputs)
    return torch.stack(outputs).transpose(1, 2).contiguous() if layout == "BNSD" else torch.stack(outputs)


def attention(queries, keys, values, scale, mask, mode, behind, ahead, sinks, keep):
    """Each sequence's output and log-sum-exp. A query whose keys are all hidden gives NaN."""
    require(mask is None or mask.dtype in (torch.bool, torch.uint8), "bad mask dtype")
    if mode >= 2:
        require(mask.shape == (2048, 2048), "the banded modes take a 2048 x 2048 mask")
        triangle = torch.ones(64, 64, dtype=torch.bool).triu(1)
        require(not has_values(mask) or torch.equal(mask[:64, :64].bool(), triangle), "bad triangle")
    outputs, sums = [], []
    for b, (query, key, value) in enumerate(zip(queries, keys, values, strict=True)):
        (count, heads, _), (length, kv_heads, _) = query.shape, key.shape
        i, j = torch.arange(count, device=key.device)[:, None], torch.arange(length, device=key.device)
        p = i + length - count
        hidden = {2: j > i, 3: j > p, 4: (j < p - behind) | (j > p + ahead)}.get(mode, j < 0)
        if mode < 2 and mask is not None:
            hidden = mask[b % mask.shape[0], 0, :, :length].bool()
        scores = torch.einsum("ingd,jnd->ngij", query.float().unflatten(1, (kv_heads, -1)), key.float())
        scores = (scores * scale).masked_fill(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat((scores, sinks.float().view(kv_heads, -1, 1, 1).expand(-1, -1, count, 1)), -1)
        weights = torch.dropout(scores.softmax(dim=-1)[..., :length], 1 - keep, True)
        output = torch.einsum("ngij,jnd->ingd", weights, value.float())
        outputs.append(output.reshape(count, heads, -1).to(query.dtype))
        sums.append(scores.logsumexp(dim=-1).reshape(heads, count, 1).transpose(0, 1))
    return outputs, sums
