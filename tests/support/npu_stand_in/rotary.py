"""The rotary operators."""

import torch

from tests.support.npu_stand_in.chip import FLOATS, HALVES, Chip, require

BUFFER_BYTES = {"A2": 196_608, "A3": 196_608, "310P": 253_952, "950": 253_952}
VECTOR_CORES = 48


def turn(x, cos, sin, mode):
    wide = x.float()
    if mode == "half":
        first, second = wide.chunk(2, dim=-1)
        turned = torch.cat((-second, first), dim=-1)
    else:
        turned = torch.stack((-wide[..., 1::2], wide[..., 0::2]), dim=-1).flatten(-2)
    return (wide * cos.float() + turned * sin.float()).to(x.dtype)


def turn_by_cache(x, positions, cache, head_size, mode):
    require(
        positions.is_meta or 0 <= positions.min() <= positions.max() < len(cache), "position out of range"
    )
    widen = (
        (lambda half: half.repeat(1, 2))
        if mode == "half"
        else (lambda half: half.repeat_interleave(2, dim=1))
    )
    cos, sin = (widen(half)[:, None] for half in cache[positions].chunk(2, dim=-1))
    heads, size = x.reshape(len(positions), -1, head_size), cache.shape[1]
    return torch.cat((turn(heads[..., :size], cos, sin, mode), heads[..., size:]), dim=-1).view(x.shape)


@torch.library.custom_op("ropewalk_tests::overwrite", mutates_args=())
def overwrite(target: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Like the vendor's schemas, this one hides its write from autograd and from a compiler."""
    return target.data.copy_(values).clone()


overwrite.register_fake(lambda target, values: torch.empty_like(target))


class Rotary(Chip):
    first_table = None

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
        copies = overwrite(query, results[0]), overwrite(key, results[1])
        return copies if torch.compiler.is_compiling() else (query, key)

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
            overwrite(x.as_strided((x.numel(),), (1,)), result.flatten())  # packed, whatever its strides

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
        self.enter("npu_rotary_mul", ("910", "310P", "A2", "A3", "950"), FLOATS, x, r1, r2, backward=True)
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
