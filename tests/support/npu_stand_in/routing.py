"""The choice of experts."""

import torch

from tests.support.npu_stand_in.chip import FLOATS, Chip, require


class Routing(Chip):
    def npu_moe_gating_top_k(
        self, x, k, *, bias=None, k_group=1, group_count=1, group_select_mode=0, norm_type=0,
        routed_scaling_factor=1.0, eps=1e-20,
    ):  # fmt: skip
        self.enter("npu_moe_gating_top_k", ("A2", "A3", "950"), FLOATS, x, *([] if bias is None else [bias]))
        require(x.dim() == 2 and x.numel() > 0 and x.shape[1] % group_count == 0, "bad shape")
        size = x.shape[1] // group_count
        require(size > 2 and -(-size // 32) * 32 * group_count <= 2048, "bad groups")
        require(1 <= k_group <= group_count and 1 <= k <= size * k_group, "bad counts")
        scores = x.float().sigmoid() if norm_type == 1 else x.float().softmax(dim=1)
        ranked = (scores if bias is None else scores + bias).unflatten(1, (group_count, size))
        merit = ranked.sort(descending=True).values[..., : 1 + group_select_mode].sum(dim=2)
        places = merit.argsort(descending=True, stable=True).argsort()
        ranked = ranked.masked_fill((places >= k_group)[..., None], -torch.inf).flatten(1)
        chosen = ranked.argsort(descending=True, stable=True)[:, :k]
        weights = scores.gather(1, chosen)
        if norm_type == 1:
            weights = weights / (weights.sum(dim=1, keepdim=True) + eps)
        return (weights * routed_scaling_factor).to(x.dtype), chosen.int(), torch.empty_like(scores)
