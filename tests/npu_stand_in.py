"""A strict `torch_npu` on the CPU: each operator's documented formula, its limits, and its traps.

It raises where the device would, and where the device would silently give wrong numbers, so does it.
"""

import importlib.machinery
import types

import torch

SOC_VERSIONS = {"910": 104, "310P": 202, "A2": 223, "310B": 240, "A3": 256, "950": 260, "future": 300}
BUFFER_BYTES = {"A2": 196_608, "A3": 196_608, "310P": 253_952, "950": 253_952}
VECTOR_CORES = 48
MAX = 2147483647
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


def require(condition, message):
    if not condition:
        raise RuntimeError(f"torch_npu stand-in: {message}")


def turn(x, cos, sin, mode):
    wide = x.float()
    if mode == "half":
        first, second = wide.chunk(2, dim=-1)
        turned = torch.cat((-second, first), dim=-1)
    else:
        turned = torch.stack((-wide[..., 1::2], wide[..., 0::2]), dim=-1).flatten(-2)
    return (wide * cos.float() + turned * sin.float()).to(x.dtype)


def turn_by_cache(x, positions, cache, head_size, mode):
    require(positions.min() >= 0 and positions.max() < len(cache), "position out of range")
    widen = (
        (lambda half: half.repeat(1, 2))
        if mode == "half"
        else (lambda half: half.repeat_interleave(2, dim=1))
    )
    cos, sin = (widen(half)[:, None] for half in cache[positions].chunk(2, dim=-1))
    heads, size = x.reshape(len(positions), -1, head_size), cache.shape[1]
    return torch.cat((turn(heads[..., :size], cos, sin, mode), heads[..., size:]), dim=-1).view(x.shape)


class StandIn:
    """The newest instance is the one behind `module`: Dynamo imports a name only once per process."""

    module = types.ModuleType("torch_npu")
    module.__spec__ = importlib.machinery.ModuleSpec("torch_npu", None)

    def __init__(self, chip, *, nnal=True):
        self.chip, self.nnal = chip, nnal
        self.last_call = None
        self.first_table = None
        self.module.npu = types.SimpleNamespace(get_soc_version=lambda: SOC_VERSIONS[chip])
        for name in dir(self):
            if name.lstrip("_").startswith("npu_"):
                setattr(self.module, name, getattr(self, name))

    def enter(self, name, chips, dtypes, *tensors, backward=False):
        self.last_call = name
        dtype = tensors[0].dtype
        require(self.chip in chips, f"{name} does not exist on {self.chip}")
        require(dtype in dtypes and all(x.dtype == dtype for x in tensors), f"{name}: bad dtypes")
        require(dtype != torch.bfloat16 or self.chip not in ("910", "310P"), "no bfloat16 on this chip")
        require(
            backward or not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)), "no backward"
        )

    def npu_apply_rotary_pos_emb(self, query, key, cos, sin, layout="BSND", rotary_mode="half"):
        self.enter("npu_apply_rotary_pos_emb", BUFFER_BYTES, FLOATS, query, key, cos, sin)
        batch, tokens, _, size = query.shape  # an unknown layout is read as BSND
        newest = self.chip == "950"
        require(size % 2 == 0 and size <= 1024 if newest else size in (64, 128), "bad head size")
        require(newest or (query.numel() > 0 and key.numel() > 0), "empty input")
        require(key.shape[:2] == query.shape[:2] and key.shape[3] == size, "bad key shape")
        require(cos.shape == sin.shape and cos.shape[1:] == (tokens, 1, size), "bad cos shape")
        require(cos.shape[0] == batch or (newest and cos.shape[0] == 1), "cos does not broadcast")
        heads, element = query.shape[2] + key.shape[2], query.element_size()
        working, cast = (2, 0) if query.dtype == torch.float16 else (4, 8 * size if element == 2 else 0)
        copies, rows = (4, 2) if batch * tokens <= VECTOR_CORES else (5, 4)
        need = copies * heads * size * working + rows * size * element + cast
        require(heads <= 255 and need <= BUFFER_BYTES[self.chip], "tiling failed")
        results = [turn(x, cos, sin, rotary_mode if newest else "half") for x in (query, key)]
        if torch.compiler.is_compiling():  # a graph works on copies
            return tuple(results)
        return query.copy_(results[0]), key.copy_(results[1])

    def _npu_rotary_embedding(self, positions, query, key, head_size, cos_sin_cache, is_neox_style):
        if not self.nnal:
            raise OSError("libatb.so: cannot open shared object file")
        require(not torch.compiler.is_compiling(), "no GE converter")
        self.enter("_npu_rotary_embedding", BUFFER_BYTES, HALVES, query, key)
        if self.first_table is None:
            self.first_table = cos_sin_cache.clone()
        table, size = self.first_table, self.first_table.shape[1]
        require(
            table.dtype == query.dtype or (query.dtype, table.dtype) == (torch.float16, torch.float32),
            "bad cache dtype",
        )
        require(is_neox_style or head_size == size, "head_size must be the cache's width")
        for x in (query, key):
            width = x.numel() // positions.numel()
            require(x.dim() in (2, 4) and width % 16 == 0 and width % size == 0, "bad shape")
        require(query.numel() % key.numel() == 0, "query heads must be a multiple of key heads")
        for x in (query, key):
            result = turn_by_cache(
                x.contiguous(), positions.flatten(), table, size, "half" if is_neox_style else "pairs"
            )
            x.as_strided((x.numel(),), (1,)).copy_(result.flatten())  # packed, whatever its strides

    def npu_mrope(
        self,
        positions,
        query,
        key,
        cos_sin_cache,
        head_size,
        *,
        mrope_section=None,
        rotary_mode="half",
        cache_mode="default",
    ):
        require(not torch.compiler.is_compiling(), "no GE converter")
        self.enter("npu_mrope", ("A2", "A3"), FLOATS, query, key, cos_sin_cache)
        require(rotary_mode in ("half", "interleave") and mrope_section in (None, [0, 0, 0]), "bad mode")
        require(positions.dim() == 1 and positions.dtype in (torch.int32, torch.int64), "bad positions")
        require(all(x.dim() == 2 and len(x) == len(positions) > 0 for x in (query, key)), "bad shape")
        multiple, size = 16 if query.dtype == torch.float32 else 32, cos_sin_cache.shape[1]
        require(head_size % multiple == 0 and size % multiple == 0 and size <= head_size, "bad head size")
        return tuple(turn_by_cache(x, positions, cos_sin_cache, head_size, rotary_mode) for x in (query, key))

    def npu_rotary_mul(self, x, r1, r2, rotary_mode="half", rotate=None):
        self.enter("npu_rotary_mul", ("910", "310P", "A2", "A3"), FLOATS, x, r1, r2, backward=True)
        batch, tokens, heads, size = x.shape
        if self.chip in ("910", "310P"):
            require(size == 128 and rotary_mode == "half", "only half mode at head size 128")
        require(size % 2 == 0 and size < 896 and r1.shape == r2.shape, "bad head size")
        if rotary_mode == "half":
            require(batch < 1000 and heads < 1000, "too many heads")
            require(r1.shape in ((1, tokens, 1, size), (batch, tokens, 1, size), x.shape), "bad cos shape")
        else:
            require(rotary_mode == "interleave" and batch * heads < 1000, "bad mode or too many heads")
            require(r1.shape == (1, tokens, 1, size), "bad cos shape")
        dropped = torch.compiler.is_compiling() and rotate is None
        return turn(x, r1.clamp(-1, 1), r2.clamp(-1, 1), "half" if dropped else rotary_mode)

    def npu_interleave_rope(self, x, cos, sin):
        self.enter("npu_interleave_rope", ("A2", "A3"), HALVES, x, cos, sin)
        require(x.dim() == 4 and x.shape[3] == 64 and x.is_contiguous(), "bad input")
        return turn(torch.cat((x[..., 0::2], x[..., 1::2]), dim=-1), cos, sin, "half")

    def npu_fused_infer_attention_score(self, query, key, value, **options):
        self.enter("npu_fused_infer_attention_score", ("A2", "A3"), HALVES, query, key, value)
        return self.infer(query, key, value, None, ((128, 128), (192, 128), (192, 192)), **options)

    def npu_fused_infer_attention_score_v2(
        self, query, key, value, *, actual_seq_qlen=None, actual_seq_kvlen=None, num_query_heads=1,
        softmax_scale=1.0, learnable_sink=None, **options,
    ):  # fmt: skip
        self.enter("npu_fused_infer_attention_score_v2", ("A2", "A3"), HALVES, query, key, value)
        if learnable_sink is not None:
            require(
                learnable_sink.dtype == torch.bfloat16 and learnable_sink.shape == (num_query_heads,),
                "bad sink",
            )
            require(options.get("input_layout") == "TND" and value.shape[-1] <= 128, "sinks need TND")
        sizes = [(128, 128), (192, 128), (192, 192), *([(64, 64)] if key.shape[1] == query.shape[1] else [])]
        return self.infer(
            query, key, value, learnable_sink, sizes, actual_seq_lengths=actual_seq_qlen,
            actual_seq_lengths_kv=actual_seq_kvlen, num_heads=num_query_heads, scale=softmax_scale, **options,
        )  # fmt: skip

    def infer(
        self, query, key, value, sinks, packed_sizes, *, atten_mask=None, actual_seq_lengths=None,
        actual_seq_lengths_kv=None, num_heads=1, scale=1.0, pre_tokens=MAX, next_tokens=MAX,
        input_layout="BSH", num_key_value_heads=0, sparse_mode=0,
    ):  # fmt: skip
        require(all(x.is_contiguous() for x in (query, key, value)), "inputs must be contiguous")
        require(atten_mask is not None or sparse_mode < 2, "this sparse_mode needs a mask")
        sequences = split(query, key, value, input_layout, actual_seq_lengths, actual_seq_lengths_kv, 4096)
        (_, heads, size), (_, kv_heads, value_size) = sequences[0][0].shape, sequences[0][2].shape
        require((heads, kv_heads) == (num_heads, num_key_value_heads or num_heads), "head counts differ")
        require(heads <= 256 and heads % kv_heads == 0 and heads // kv_heads <= 64, "bad head counts")
        if input_layout == "TND":
            require((size, value_size) in packed_sizes, "bad head size for TND")
        else:
            require(size == value_size and size <= 512 and size % 16 == 0, "bad head size")
        if all(len(q) == 1 for q, _, _ in sequences):  # the decode branch knows no band
            require(all(len(k) <= 262_144 for _, k, _ in sequences), "too many keys")
            atten_mask, sparse_mode = None if sparse_mode >= 2 else atten_mask, 0
        if atten_mask is not None and sparse_mode < 2:
            slots = key.shape[2 if input_layout == "BNSD" else 1]
            require(atten_mask.shape[1:] == (1, len(sequences[0][0]), slots), "bad mask shape")
        output = attention(sequences, scale, atten_mask, sparse_mode, pre_tokens, next_tokens, sinks, 1.0)
        return join(output, input_layout), torch.empty(0)

    def npu_fusion_attention(
        self, query, key, value, head_num, input_layout, *, atten_mask=None, scale=1.0, keep_prob=1.0,
        pre_tockens=MAX, next_tockens=MAX, actual_seq_qlen=None, actual_seq_kvlen=None, sparse_mode=0,
    ):  # fmt: skip
        require(not torch.compiler.is_compiling(), "eager only")
        self.enter("npu_fusion_attention", ("A2", "950"), FLOATS, query, key, value, backward=True)
        sequences = split(query, key, value, input_layout, actual_seq_qlen, actual_seq_kvlen, 1000)
        _, heads, size = sequences[0][0].shape
        require(heads == head_num and heads <= 256 and size <= 768 and value.shape[-1] == size, "bad heads")
        mode = 0 if atten_mask is None else sparse_mode  # with no mask it silently attends to everything
        output = attention(sequences, scale, atten_mask, mode, pre_tockens, next_tockens, None, keep_prob)
        return join(output, input_layout), None, None, None, 0, 0, 0


def split(query, key, value, layout, query_ends, key_ends, most):
    """Each sequence's query, key and value as `[S, N, D]`."""
    if layout == "TND":
        require(query_ends and key_ends and len(query_ends) == len(key_ends) <= most, "bad lengths")
        require(
            query_ends[0] > 0 and (query_ends[-1], key_ends[-1]) == (len(query), len(key)),
            "lengths must be running totals",
        )
        parts = (
            query.tensor_split(query_ends[:-1]),
            key.tensor_split(key_ends[:-1]),
            value.tensor_split(key_ends[:-1]),
        )
        return list(zip(*parts, strict=True))
    require(layout in ("BSND", "BNSD"), "layout not modelled")
    if layout == "BNSD":
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    lengths = key_ends or [key.shape[1]] * len(key)
    return [(query[b], key[b, : lengths[b]], value[b, : lengths[b]]) for b in range(len(query))]


def join(outputs, layout):
    if layout == "TND":
        return torch.cat(outputs)
    return torch.stack(outputs).transpose(1, 2) if layout == "BNSD" else torch.stack(outputs)


def attention(sequences, scale, mask, mode, behind, ahead, sinks, keep):
    require(mask is None or mask.dtype in (torch.bool, torch.uint8), "bad mask dtype")
    if mode >= 2:
        require(mask.shape == (2048, 2048), "the banded modes take a 2048 x 2048 mask")
        if not torch.compiler.is_compiling():
            require(
                torch.equal(mask[:64, :64].bool(), torch.ones(64, 64, dtype=torch.bool).triu(1)),
                "bad triangle",
            )
    outputs = []
    for b, (query, key, value) in enumerate(sequences):
        group = query.shape[1] // key.shape[1]
        key, value = (x.repeat_interleave(group, dim=1).float() for x in (key, value))
        i, j = torch.arange(len(query))[:, None], torch.arange(len(key))
        p = i + len(key) - len(query)
        hidden = {2: j > i, 3: j > p, 4: (j < p - behind) | (j > p + ahead)}.get(mode, j < 0)
        if mode < 2 and mask is not None:
            hidden = mask[b % len(mask), 0, :, : len(key)].bool()
        scores = (torch.einsum("ind,jnd->nij", query.float(), key) * scale).masked_fill(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat((scores, sinks.float()[:, None, None].expand(-1, len(query), 1)), dim=-1)
        weights = torch.dropout(scores.softmax(dim=-1)[..., : len(key)], 1 - keep, True)
        outputs.append(torch.einsum("nij,jnd->ind", weights, value).to(query.dtype))
    return outputs
