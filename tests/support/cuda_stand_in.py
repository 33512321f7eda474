"""A Hopper card's attention kernels on the CPU: their formulas, their limits and their traps."""

import inspect
from itertools import pairwise

import torch
from torch.nn.attention import flex_attention, varlen

from layers.backends.cuda import devices, flex, kernels

_ADDED = {"2.11": ("scale", "window_size"), "2.12": ("enable_gqa",)}
_MULTIPROCESSORS = 132
_LAUNCH, _REFUSAL, _ADDRESSES = kernels.launch, kernels.refusal, devices.addresses


def _refusal(tensor):
    """`meta` stands for a card whose values the host cannot read."""
    return None if tensor.is_meta else _REFUSAL(tensor)


def _addresses(numbers, device):
    return torch.empty(len(numbers), device=device) if device.type == "meta" else _ADDRESSES(numbers, device)


def _flash(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, query_edges: torch.Tensor,
    key_edges: torch.Tensor, most_queries: int, most_keys: int, scale: float, left: int, right: int,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    """Queries align with the last keys, and both ends of the window count. Hidden keys are read too."""
    counts = query_edges.diff()
    assert query_edges[-1] == len(query) and len(key_edges) == len(query_edges)
    assert counts.max() <= most_queries and (most_queries > 1 or counts.min() == 1)
    left, right = (2**30 if side == -1 or side >= most_keys else side for side in (left, right))
    outputs, sums = [], []
    for row, (begin, end) in enumerate(pairwise(query_edges.tolist())):
        if begin == end:
            continue
        k, v = (x[key_edges[row] : key_edges[row + 1]] for x in (key, value))
        assert len(k) <= most_keys
        k, v = (x.float().repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (k, v))
        ahead = torch.arange(len(k)) - torch.arange(len(k) - (end - begin), len(k))[:, None]
        scores = torch.einsum("ind,jnd->nij", query[begin:end].float(), k) * scale
        scores = scores.masked_fill((ahead < -left) | (ahead > right), -torch.inf)
        outputs.append(torch.einsum("nij,jnd->ind", scores.softmax(dim=-1), v))
        sums.append(scores.logsumexp(dim=-1).detach())
    return torch.cat(outputs).to(query.dtype).contiguous(), torch.cat(sums, dim=1)


_flash_op = torch.library.custom_op("ropewalk_tests::flash", _flash, mutates_args=())


@_flash_op.register_fake
def _(query, *others):
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


class CudaStandIn:
    def __init__(self, monkeypatch, capability=(9, 0), version="2.13"):
        self.used = set()  # outside graphs
        lacking = [name for since, names in _ADDED.items() if version < since for name in names]
        signature = inspect.signature(self.varlen_attn)

        def varlen_attn(*arguments, **options):
            assert not any(name in options for name in lacking)
            return self.varlen_attn(*arguments, **options)

        varlen_attn.__signature__ = signature.replace(
            parameters=[x for x in signature.parameters.values() if x.name not in lacking]
        )
        monkeypatch.setattr(devices, "capability", lambda device: capability)
        monkeypatch.setattr(devices, "has_flash", lambda device: capability >= (8, 0))
        monkeypatch.setattr(devices, "multiprocessors", lambda device: _MULTIPROCESSORS)
        monkeypatch.setattr(devices, "addresses", _addresses)
        monkeypatch.setattr(kernels, "refusal", _refusal)
        monkeypatch.setattr(kernels, "launch", self.launch)
        monkeypatch.setattr(varlen, "varlen_attn", varlen_attn)
        monkeypatch.setattr(flex, "run_kernel", self.flex_attention)

    def note(self, name):
        if not torch.compiler.is_compiling():
            self.used.add(name)

    def launch(self, kernel, grid, first, *others, **options):
        """Our own kernels run in Triton's interpreter, which has nothing to do on `meta`."""
        if kernel.fn.__name__ == "attend":
            self.note("triton paged attention")
        if not first.is_meta:
            _LAUNCH(kernel, grid, first, *others, **options)

    def varlen_attn(
        self, query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, return_aux=None, scale=None,
        window_size=(-1, -1), enable_gqa=False,
    ):  # fmt: skip
        """It takes no block table: given one, the real function may write every row's output to row 0."""
        self.note("varlen_attn")
        size = query.shape[2]
        assert query.dtype == key.dtype == value.dtype and query.dtype in (torch.float16, torch.bfloat16)
        assert key.shape == value.shape and key.shape[-1] == size and size % 8 == 0 and size <= 256
        assert enable_gqa or query.shape[1] == key.shape[-2]
        assert all(x.stride(-1) == 1 for x in (query, key, value))
        for x in (cu_seq_q, cu_seq_k):
            assert x.dtype == torch.int32 and x.device == query.device and x.is_contiguous()
        assert key.dim() == 3
        kernel = _flash_op if torch.compiler.is_compiling() or query.is_meta else _flash
        found = kernel(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, scale, *window_size)
        return found if return_aux is not None and return_aux.lse else found[0]

    def flex_attention(self, query, key, value, *, score_mod, block_mask, scale, enable_gqa, return_aux):
        """Sees only the blocks that are listed, and asks `mask_mod` within them."""
        self.note("flex_attention")
        assert enable_gqa and all(16 <= x.shape[3] <= 256 for x in (query, value))
        key, value = (x.float().repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        scores = query.float() @ key.mT * scale
        b, h, q, k = (
            torch.arange(size, device=key.device).view(-1, *[1] * (3 - axis))
            for axis, size in enumerate(scores.shape)
        )
        places, counts = block_mask.kv_indices[0, 0].argsort(dim=1), block_mask.kv_num_blocks[0, 0]
        listed = (places < counts[:, None])[q // 128, k // 128]
        visible = listed & block_mask.mask_mod(b, h, q, k)
        scores = score_mod(scores, b, h, q, k).where(visible, torch.finfo(torch.float32).min)
        output = ((scores.softmax(dim=-1) * visible) @ value).to(query.dtype)
        lse = scores.logsumexp(dim=-1).where(visible.any(dim=-1), -torch.inf)
        return output if return_aux is None else (output, flex_attention.AuxOutput(lse=lse))
