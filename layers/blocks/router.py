"""The router, which picks the experts of each token."""

from collections.abc import Callable, Mapping
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers import backends
from layers._support import checks
from layers._support.fast_path import replay_safe
from layers._support.torch_state import readable
from layers.activation import sigmoid, softplus
from layers.backends.ops import RoutingCall
from layers.indices import IndexHolder, check_range
from layers.linear import project_in_float32, reset_like_linear
from layers.settings import Check, Configured, flag

_SCORES: dict[str, Callable[[Tensor, str | None], Tensor]] = {
    "softmax": lambda logits, backend: logits.softmax(dim=-1),
    "sigmoid": sigmoid,
    # The root has no finite gradient at 0, which the softplus of a low logit rounds to.
    "sqrtsoftplus": lambda logits, backend: softplus(logits, backend).clamp(min=1e-36).sqrt(),
}


@replay_safe
class Router(Configured, IndexHolder):
    """Picks `top_k` experts for each token, in float32. `MixtureOfExperts` describes the arguments."""

    tid2eid: Tensor | None
    e_score_correction_bias: Tensor | None
    _fixed = ("scoring",)
    _checks: ClassVar[Mapping[str, Check]] = {"normalize": flag, "scale": checks.positive}

    def __init__(
        self, hidden_size: int, num_experts: int, top_k: int, *, scoring: str, normalize: bool, scale: float,
        groups: int, top_groups: int, vocab_size: int | None, backend: str | None,
    ) -> None:  # fmt: skip
        super().__init__()
        checks.one_of("scoring", scoring, _SCORES)
        if num_experts % checks.integer("groups (n_group)", groups):
            raise ValueError(f"groups (n_group) must divide the {num_experts} experts, got {groups}")
        self.groups, self.top_groups = (
            groups,
            checks.integer("top_groups (topk_group)", top_groups, 1, groups),
        )
        eligible = num_experts // groups * top_groups
        self.top_k = checks.integer("top_k (num_experts_per_tok)", top_k, most=eligible)
        self.scoring, self.normalize, self.scale, self.backend = scoring, normalize, scale, backend
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size))
        hashed, biased = vocab_size is not None, scoring != "softmax" and vocab_size is None
        table = (
            torch.empty(checks.integer("vocab_size", vocab_size), top_k, dtype=torch.long) if hashed else None
        )
        self.register_buffer("tid2eid", table)
        self.register_buffer("e_score_correction_bias", torch.empty(num_experts) if biased else None)
        self._check_choice(num_experts)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_like_linear(self.weight)
        if self.e_score_correction_bias is not None:
            nn.init.zeros_(self.e_score_correction_bias)
        self.reset_table()

    def reset_table(self) -> None:
        """Deal the token ids out to the experts in turn."""
        if (table := self.tid2eid) is not None and not table.is_meta:
            table.copy_(torch.arange(table.numel(), device=table.device).view_as(table) % len(self.weight))

    def check_indices(self, buffers: Mapping[str, Tensor], prefix: str) -> None:
        if "tid2eid" in buffers:
            check_range(f"{prefix}tid2eid", buffers["tid2eid"], 0, len(self.weight) - 1)

    def forward(self, tokens: Tensor, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map `[T, hidden_size]` to the weights and the numbers of the chosen experts, each `[T, top_k]`."""
        return self._route(project_in_float32(tokens, self.weight, self.backend), token_ids)

    def balance_loss(self, tokens: Tensor, token_ids: Tensor | None, real: Tensor) -> Tensor:
        """See `MixtureOfExperts.balance_loss`. `real` is `[T]`, and false for padding."""
        logits = project_in_float32(tokens.where(real[:, None], 0), self.weight, self.backend)
        chosen = self._route(logits.detach(), token_ids)[1]
        scores = _SCORES[self.scoring](logits, self.backend)
        share = (real / real.sum().clamp(min=1))[:, None]
        load = (torch.zeros_like(scores).scatter(1, chosen, 1.0) * share).sum(dim=0)
        probability = (F.normalize(scores, p=1, dim=1) * share).sum(dim=0)
        return len(load) * (load * probability).sum()

    def _route(self, logits: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        self._check_choice(logits.shape[-1])
        if logits.dim() != 2:
            raise ValueError(f"the router takes [T, hidden_size], got logits of {list(logits.shape)}")
        bias, top_k = self.e_score_correction_bias, self.top_k
        if self._is_one_call():
            call = RoutingCall(logits, bias, top_k, self.groups, self.top_groups, self.normalize, self.scale)
            return backends.run(call, self.backend)
        scores = _SCORES[self.scoring](logits, self.backend)
        if self.tid2eid is not None:
            chosen = self.tid2eid[_checked_ids(token_ids, len(self.tid2eid), len(logits))]
        else:
            chosen = (scores if bias is None else scores + bias).topk(top_k).indices
        weights = scores.gather(1, chosen)
        total = weights.sum(dim=1, keepdim=True) + 1e-20 if self.normalize else 1.0
        return weights * (self.scale / total), chosen

    def _is_one_call(self) -> bool:
        """A `RoutingCall` scores by a softmax, or by sigmoids if it has a bias."""
        usual = "softmax" if self.e_score_correction_bias is None else "sigmoid"
        return self.tid2eid is None and self.scoring == usual

    def _check_choice(self, experts: int) -> None:
        groups, top_groups, top_k, bias = (
            self.groups,
            self.top_groups,
            self.top_k,
            self.e_score_correction_bias,
        )
        divides = 0 < top_groups <= groups and experts % groups == 0
        if not (divides and 0 < top_k <= experts // groups * top_groups):
            raise ValueError(f"cannot pick {top_k} of {experts} experts from {top_groups} of {groups} groups")
        if bias is not None and bias.shape != (experts,):
            raise ValueError(f"e_score_correction_bias must be [{experts}], got {list(bias.shape)}")
        if top_groups < groups and not self._is_one_call():
            raise ValueError(f"groups={groups} needs 'softmax' or 'sigmoid' scoring, and no vocab_size")
        if self.tid2eid is not None and self.tid2eid.shape[1] != top_k:
            raise ValueError(f"tid2eid must name {top_k} experts a token, got {list(self.tid2eid.shape)}")


def _checked_ids(token_ids: Tensor | None, vocab_size: int, tokens: int) -> Tensor:
    if token_ids is None:
        raise ValueError("this block routes by token id, so it needs token_ids, got None")
    checks.integer_tensor("token_ids", token_ids)
    if token_ids.numel() != tokens:
        raise ValueError(
            f"token_ids must hold one id for each of {tokens} tokens, got {list(token_ids.shape)}"
        )
    if readable(token_ids):
        check_range("token_ids", token_ids, 0, vocab_size - 1)
    return token_ids.flatten().long()
