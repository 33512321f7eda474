"""The scatter operators, the norm and the grouped product."""

import torch

from tests.support.npu_stand_in.chip import FLOATS, HALVES, Chip, has_values, require


def overwrite(target, axes, rows, updates):
    """The `rows` of `target`, counted through its first `axes`. Autograd does not learn of the write."""
    require(target.is_contiguous(), "a strided cache would be copied whole, twice")
    flat = (target if torch.compiler.is_compiling() else target.data).view(-1, *target.shape[axes:])
    if has_values(rows):
        require(rows.min() >= 0 and len(rows.unique()) == len(rows), "slots must be distinct")
    flat.index_copy_(0, rows.long(), updates)


class Tensors(Chip):
    def npu_scatter_pa_kv_cache(
        self, key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"
    ):
        require(not torch.compiler.is_compiling(), "only the functional form has a GE converter")
        self.enter("npu_scatter_pa_kv_cache", ("A2", "A3", "950"), HALVES, key, value, key_cache, value_cache)
        require(cache_mode == "Norm", "these caches are not in the NZ format")
        require(slot_mapping.dim() == 1 and slot_mapping.dtype in (torch.int32, torch.int64), "bad slots")
        for new, cache in ((key, key_cache), (value, value_cache)):
            require(new.dim() == 3 and cache.dim() == 4 and new.is_contiguous(), "bad shape")
            overwrite(cache, 2, slot_mapping, new)

    def npu_scatter_nd_update_(self, input, indices, updates):
        self.enter("npu_scatter_nd_update_", ("910", "310P", "A2", "A3", "950"), FLOATS, input, updates)
        axes = indices.shape[-1]
        require(indices.dim() >= 2 and indices.dtype in (torch.int32, torch.int64), "bad indices")
        require(updates.shape == (*indices.shape[:-1], *input.shape[axes:]), "bad shape of updates")
        rows = sum(indices[..., axis] * input.shape[axis + 1 : axes].numel() for axis in range(axes))
        overwrite(input, axes, rows.flatten(), updates.flatten(0, indices.dim() - 2))
        return input

    def npu_rms_norm(self, x, gamma, epsilon=1e-6):
        self.enter("npu_rms_norm", ("910", "310P", "A2", "A3", "950"), FLOATS, x, gamma, backward=True)
        require(2 <= x.dim() <= 8 and x.numel() > 0 and gamma.shape == x.shape[-1:], "bad shape")
        inverse = (x.float().square().mean(dim=-1, keepdim=True) + epsilon).rsqrt()
        return (x.float() * inverse * gamma.float()).to(x.dtype), inverse

    def npu_grouped_matmul(
        self, x, weight, *, group_list, antiquant_scale=None, antiquant_offset=None, split_item=0,
        group_type=None, group_list_type=0,
    ):  # fmt: skip
        if weight[0].dtype == torch.int8:
            require(antiquant_scale and antiquant_offset and x[0].dtype in HALVES, "bad operands for int8")
            (codes,), (scale,), (offset,) = weight, antiquant_scale, antiquant_offset
            require(scale.shape == offset.shape == codes.shape[::2], "int8 has one scale for each output")
            require(scale.is_contiguous() and offset.is_contiguous(), "strided scales")
            weight = [(codes + offset[:, None]) * scale[:, None]]
        self.enter(
            "npu_grouped_matmul", ("A2", "A3", "950"), FLOATS if len(weight) == 1 else HALVES, *x, *weight
        )
        require(len(x) == 1 and x[0].dim() == 2 and x[0].is_contiguous(), "only one input is modelled")
        require(split_item in (2, 3) and group_type == 0, "one input needs one output, grouped by row")
        require(len(weight) <= 128 and len(group_list) <= 1024, "too many weights")
        require(all(w.dim() == (3 if len(weight) == 1 else 2) for w in weight), "bad rank of weights")
        weights = weight[0] if len(weight) == 1 else torch.stack(weight)
        require(group_list.dtype == torch.int64 and group_list.device == x[0].device, "bad group_list")
        require(group_list.shape == weights.shape[:1] and max(weights.shape[1:]) < 65_536, "bad shape")
        ends = group_list if group_list_type == 0 else group_list.cumsum(dim=0)
        require(not has_values(ends) or ends[-1] == len(x[0]), "the groups must cover all rows")
        groups = torch.searchsorted(ends, torch.arange(x[0].shape[0], device=ends.device), right=True)
        return [(x[0][:, None].float() @ weights[groups].float())[:, 0].to(x[0].dtype)]
