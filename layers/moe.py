"""The mixture-of-experts layer of the Qwen and DeepSeek models."""

from typing import Any

import torch
from torch import Tensor, nn

from layers import backends
from layers._support import checks
from layers._support.fast_path import is_plain, replay_safe
from layers._support.torch_state import abandon_recording, needs_gradient, readable
from layers.backends.common.moe import weighted_sum
from layers.backends.ops import MoECall, RoutingCall
from layers.linear import GatedMLP, Linear, project_in_float32
from layers.quantization.tensor import WEIGHT_TYPES
from layers.settings import Configured


@replay_safe
class Router(Configured):
    """Picks `top_k` experts per token, in float32.

    Scores are a softmax over the experts. With `sigmoid` they are independent instead, and a bias shifts
    the choice but never the weights. With `groups`, only experts of the best `top_groups` are eligible.
    """

    e_score_correction_bias: Tensor | None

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
        """Map `[T, hidden]` to the weights and the numbers of the chosen experts, each `[T, top_k]`."""
        logits = project_in_float32(tokens, self.weight, self.backend)
        bias, experts = self.e_score_correction_bias, logits.shape[-1]
        groups, top_groups, top_k = self.groups, self.top_groups, self.top_k
        divides = 0 < top_groups <= groups and experts % groups == 0
        if not (divides and 0 < top_k <= experts // groups * top_groups and logits.dim() == 2):
            raise ValueError(
                f"cannot pick {top_k} experts from {top_groups} of {groups} groups, "
                f"for logits of {list(logits.shape)}"
            )
        if bias is not None and bias.shape != (experts,):
            raise ValueError(f"e_score_correction_bias must be [{experts}], got {list(bias.shape)}")
        return backends.run(
            RoutingCall(logits, bias, top_k, groups, top_groups, self.normalize, self.scale), self.backend
        )


@replay_safe
class MixtureOfExperts(Configured):
    """Runs each token through its chosen experts only, plus a shared one that is gated in Qwen2.

    `experts` is keyed by expert number. A rank that holds only some gives their part of the sum.
    `gate` is a `Router`, or a module like it. `limit` is that of each `GatedMLP`.
    """

    _fixed = ("limit",)

    def __init__(
        self, gate: Any, inner_size: int, shared: GatedMLP | None = None, *, gate_shared: bool = False,
        limit: float | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        count, hidden_size = gate.weight.shape
        self.gate, self.backend, self.limit = gate, gate.backend, limit
        self.experts = nn.ModuleDict(
            {str(i): GatedMLP(hidden_size, inner_size, False, gate.backend, limit) for i in range(count)}
        )
        # The two families name it differently in their checkpoints.
        self.shared_experts = None if gate_shared else shared
        self.shared_expert = shared if gate_shared else None
        self.shared_expert_gate = Linear(hidden_size, 1, False, gate.backend) if gate_shared else None

    def forward(self, hidden: Tensor, *hints: Tensor) -> Tensor:
        """`hints` are for a gate that wants more than the hidden states."""
        tokens = hidden.flatten(0, -2)
        weights, chosen = self.gate(tokens, *hints)
        if weights.shape != chosen.shape or chosen.shape[:-1] != tokens.shape[:1]:
            raise ValueError(
                f"the router must give two [{len(tokens)}, top_k] tensors, "
                f"got {list(weights.shape)} and {list(chosen.shape)}"
            )
        if (call := self._as_one_call(tokens, weights, chosen)) is not None:
            output = backends.run(call, self.backend)
        else:
            abandon_recording()
            experts = self.experts
            output = weighted_sum(
                tokens, weights, chosen, lambda i, x: experts[str(i)](x) if str(i) in experts else None
            )
        if self.shared_experts is not None:
            output = output + self.shared_experts(tokens)
        if self.shared_expert is not None and self.shared_expert_gate is not None:
            output = output + self.shared_expert_gate(tokens).sigmoid() * self.shared_expert(tokens)
        return output.view_as(hidden)

    def _as_one_call(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> MoECall | None:
        """Return None if the experts have to be called: for gradients, or since one was changed."""
        held = [int(name) for name, _ in self.experts.items()]  # as torch 2.10 can trace it
        # A graph or a recording has to serve any choice. Otherwise most experts need not be looked at.
        numbers = sorted(set(held).intersection(chosen.flatten().tolist())) if readable(chosen) else held
        matrices: list[Tensor] = []
        for number in numbers:
            expert: GatedMLP = self.experts[str(number)]  # type: ignore[assignment]
            if not is_plain(expert, GatedMLP) or expert.limit != self.limit:
                return None
            for linear in (expert.gate_proj, expert.up_proj, expert.down_proj):
                if not is_plain(linear, Linear) or linear.bias is not None:
                    return None
                matrices.append(linear.weight)
        if not matrices or needs_gradient(tokens, weights, *matrices):
            return None
        inner, hidden = matrices[0].shape[0], tokens.shape[1]
        for i, matrix in enumerate(matrices):
            shape = (hidden, inner) if i % 3 == 2 else (inner, hidden)
            if type(matrix) not in WEIGHT_TYPES or matrix.shape != shape:
                return None
        return MoECall(tokens, weights, chosen, numbers, matrices, self.limit)
