"""The mixture-of-experts layer of the Qwen and DeepSeek models."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from layers import backends, checks
from layers.backends.calls import Projection, needs_gradient
from layers.fusion import is_plain
from layers.linear import GatedMLP, Linear, checked_projection
from layers.tracing import without_autocast


class Router(nn.Module):
    """Picks `top_k` experts per token, in float32.

    Scores are a softmax over the experts. With `sigmoid` they are independent instead, and a bias shifts
    the choice but never the weights. With `groups`, only experts of the best `top_groups` are eligible.
    """

    e_score_correction_bias: Tensor | None
    bias = None

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        normalize: bool,
        sigmoid: bool = False,
        groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        if num_experts % checks.integer("n_group", groups):
            raise ValueError(f"n_group must divide the {num_experts} experts, got {groups}")
        self.groups, self.top_groups = groups, checks.integer("topk_group", top_groups, most=groups)
        self.top_k = checks.integer("num_experts_per_tok", top_k, most=num_experts // groups * top_groups)
        self.normalize, self.scale, self.backend = normalize, scale, backend
        self.weight = nn.Parameter(torch.zeros(num_experts, hidden_size))
        self.register_buffer("e_score_correction_bias", torch.zeros(num_experts) if sigmoid else None)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """`[T, hidden]` to the weights and the numbers of the chosen experts, each `[T, top_k]`."""
        with without_autocast(tokens):
            logits = backends.run(checked_projection(tokens.float(), (self,)), self.backend)[0]
        bias = self.e_score_correction_bias
        scores = logits.softmax(dim=-1) if bias is None else logits.sigmoid()
        merit = scores if bias is None else scores + bias
        if self.top_groups < self.groups:
            grouped = merit.unflatten(-1, (self.groups, -1))
            # V2 ranks a group by its best expert, V3 by its best two.
            group_merit = grouped.amax(dim=-1) if bias is None else grouped.topk(2).values.sum(dim=-1)
            best = group_merit.topk(self.top_groups).indices
            eligible = torch.zeros_like(group_merit, dtype=torch.bool).scatter(-1, best, True)
            merit = grouped.where(eligible[..., None], -torch.inf).flatten(-2)
        chosen = merit.topk(self.top_k).indices
        weights = scores.gather(-1, chosen)
        if self.normalize:
            weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
        return weights * self.scale, chosen


class MixtureOfExperts(nn.Module):
    """Runs each token through its chosen experts only, plus a shared one that is gated in Qwen2.

    `experts` is keyed by expert number. A rank that holds only some gives their part of the sum.
    """

    def __init__(
        self, gate: Router, inner_size: int, shared: GatedMLP | None = None, *, gate_shared: bool = False
    ) -> None:
        super().__init__()
        count, hidden_size = gate.weight.shape
        self.gate = gate
        self.experts = nn.ModuleDict(
            {str(i): GatedMLP(hidden_size, inner_size, False, gate.backend) for i in range(count)}
        )
        # The two families name it differently in their checkpoints.
        self.shared_experts = None if gate_shared else shared
        self.shared_expert = shared if gate_shared else None
        self.shared_expert_gate = Linear(hidden_size, 1, False, gate.backend) if gate_shared else None

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = hidden.flatten(0, -2)
        weights, chosen = self.gate(tokens)
        if torch.compiler.is_compiling() and (matrices := self._matrices(tokens)):
            numbers = [int(name) for name in self.experts]
            output = _mix_op(tokens, weights, chosen, numbers, matrices, self.gate.backend)
        else:
            experts = self.experts
            output = _mix(
                tokens, weights, chosen, lambda i, x: experts[str(i)](x) if str(i) in experts else None
            )
        if self.shared_experts is not None:
            output = output + self.shared_experts(tokens)
        if self.shared_expert is not None and self.shared_expert_gate is not None:
            output = output + self.shared_expert_gate(tokens).sigmoid() * self.shared_expert(tokens)
        return output.view_as(hidden)

    def _matrices(self, tokens: Tensor) -> list[Tensor]:
        """Gate, up and down weights of each expert in turn; none if an expert has to be called."""
        matrices: list[Tensor] = []
        for expert in self.experts.values():
            linears = list(expert.children())
            if not is_plain(expert, GatedMLP) or not all(
                is_plain(x, Linear) and x.bias is None for x in linears
            ):
                return []
            matrices += [linear.get_parameter("weight") for linear in linears]
        return [] if needs_gradient(tokens, *matrices) else matrices


def _mix(
    tokens: Tensor, weights: Tensor, chosen: Tensor, run: Callable[[int, Tensor], Tensor | None]
) -> Tensor:
    """The weighted sum of `run(expert, its tokens)`, which is None for an expert held elsewhere."""
    experts, order = chosen.flatten().sort(stable=True)
    numbers, counts = torch.stack(experts.unique_consecutive(return_counts=True)).tolist()
    rows, shares = (order // chosen.shape[1]).split(counts), weights.flatten()[order, None].split(counts)
    output = torch.zeros_like(tokens, dtype=torch.promote_types(tokens.dtype, weights.dtype))
    for number, own_rows, share in zip(numbers, rows, shares, strict=True):
        result = run(number, tokens.index_select(0, own_rows))
        if result is not None:
            output.index_add_(0, own_rows, result * share)
    return output.to(tokens.dtype)


@torch.library.custom_op("ropewalk::mix_experts", mutates_args=())
def _mix_op(
    tokens: Tensor,
    weights: Tensor,
    chosen: Tensor,
    numbers: list[int],
    matrices: list[Tensor],
    backend: str | None,
) -> Tensor:
    """Which experts run depends on the data, so a graph sees them all as this one operator."""
    held = {number: matrices[3 * i : 3 * i + 3] for i, number in enumerate(numbers)}

    def run(number: int, x: Tensor) -> Tensor | None:
        if number not in held:
            return None
        gate, up, down = held[number]
        if gate.shape != up.shape or gate.shape[1] != x.shape[1] or down.shape != gate.shape[::-1]:
            raise ValueError(
                f"the weights of expert {number} do not fit together: {[list(m.shape) for m in held[number]]}"
            )
        (inner,) = backends.run(Projection(x, [gate, up], [None, None], gated=True), backend)
        return backends.run(Projection(inner, [down], [None]), backend)[0]

    return _mix(tokens, weights, chosen, run).contiguous()


@_mix_op.register_fake
def _(tokens: Tensor, *others: object) -> Tensor:
    return tokens.new_empty(tokens.shape)
