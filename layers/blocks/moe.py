"""The mixture of experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from layers import backends
from layers._support import checks
from layers._support.edits import note_edit
from layers._support.fast_path import replay_safe
from layers._support.torch_state import abandon_recording, needs_gradient, readable
from layers.activation import sigmoid
from layers.backends.common.moe import weighted_sum
from layers.backends.ops import MoECall
from layers.backends.reference.moe import mix_with_gradients
from layers.blocks.base import Block, Device, building, check_hidden
from layers.blocks.configs import DEEPSEEK, LayerConfig
from layers.blocks.expert_weights import all_weights, stack_weights, weights_of
from layers.blocks.mlp import GatedMLP
from layers.blocks.router import Router
from layers.linear import Linear
from layers.quantization.tensor import QuantizedTensor
from layers.settings import flag


@replay_safe
class MixtureOfExperts(Block):
    """Runs each token through the `top_k` of its MLPs that a router picks, and sums them by their weights.

    `experts` is keyed by expert number. A rank that holds only some gives their part of the sum.

    Args:
        scoring: "softmax" over the experts, or for each alone "sigmoid" or "sqrtsoftplus". The last two come
            with the buffer `gate.e_score_correction_bias`, which shifts the choice but never the weights.
        normalize: Makes a token's weights sum to 1. The default is to do so unless `top_k` is 1, where it
            would leave the router without a gradient.
        scale: Multiplies the weights.
        groups: Splits the experts into groups, of which only a token's best `top_groups` are eligible.
        vocab_size: Makes the table `gate.tid2eid` name the experts of each token id, and not the scores.
        shared_size: The intermediate size of one more MLP that every token takes, or 0 for none.
        gate_shared: Weighs the shared MLP by a sigmoid of its own, as Qwen does.
        limit: That of each `GatedMLP`.
    """

    _fixed = ("hidden_size", "limit", "top_k")

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        scoring: str = "softmax",
        normalize: bool | None = None,
        scale: float = 1.0,
        groups: int = 1,
        top_groups: int = 1,
        vocab_size: int | None = None,
        shared_size: int = 0,
        shared_bias: bool = False,
        gate_shared: bool = False,
        limit: float | None = None,
        backend: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.limit, self.backend = (
            checks.integer("hidden_size", hidden_size),
            limit,
            backend,
        )
        checks.integer("num_experts", num_experts, most=2**17)
        needs_shared = flag("gate_shared", gate_shared) | flag("shared_bias", shared_bias)
        checks.integer("shared_size", shared_size, int(needs_shared))

        def mlp(size: int, bias: bool = False) -> GatedMLP:
            return GatedMLP(hidden_size, size, bias=bias, limit=limit, backend=backend, dtype=dtype)

        with building(self, device, dtype):
            self.gate = Router(
                hidden_size, num_experts, top_k, scoring=scoring, scale=scale, groups=groups,
                normalize=top_k != 1 if normalize is None else normalize, top_groups=top_groups,
                vocab_size=vocab_size, backend=backend,
            )  # fmt: skip
            self.experts = nn.ModuleDict({str(i): mlp(intermediate_size) for i in range(num_experts)})
            # The two families name it differently in their checkpoints.
            shared = mlp(shared_size, shared_bias) if shared_size else None
            self.shared_experts = None if gate_shared else shared
            self.shared_expert = shared if gate_shared else None
            self.shared_expert_gate = Linear(hidden_size, 1, False, backend) if gate_shared else None
        self.register_load_state_dict_pre_hook(_separate_experts)
        self._stack()

    @classmethod
    def from_config(cls, config: Any, layer_idx: int, **options: Any) -> Self:
        """Build the experts of a layer. `options` go to the constructor."""
        layer = LayerConfig(cls, config, layer_idx)
        if not layer.has_experts():
            raise ValueError(f"layer {layer_idx} has no experts; use GatedMLP.from_config")
        config = layer.config
        if config.model_type in DEEPSEEK:
            count, own = config.n_routed_experts, _deepseek_options(layer)
        elif layer.variant.gated_shared_expert:
            count = config.num_experts
            own = {"shared_size": config.shared_expert_intermediate_size, "gate_shared": True}
        else:
            count, own = config.num_experts, {}
        sizes = config.hidden_size, config.moe_intermediate_size, count, config.num_experts_per_tok
        return cls(*sizes, **{"normalize": layer.setting("normalize_routing"), **own, **options})

    @property
    def top_k(self) -> int:
        return self.gate.top_k

    def forward(self, hidden: Tensor, token_ids: Tensor | None = None) -> Tensor:
        """Map `[..., hidden_size]` to the same shape. Only a block with a `vocab_size` reads `token_ids`."""
        check_hidden(hidden, self.hidden_size)
        tokens = hidden.reshape(-1, self.hidden_size)
        weights, chosen = self.gate(tokens) if token_ids is None else self.gate(tokens, token_ids)
        if weights.shape != chosen.shape or chosen.shape[:-1] != tokens.shape[:1]:
            raise ValueError(
                f"the router must give two [{len(tokens)}, top_k] tensors, "
                f"got {list(weights.shape)} and {list(chosen.shape)}"
            )
        output = self._routed(tokens, weights, chosen)
        if self.shared_experts is not None:
            output = output + self.shared_experts(tokens)
        if self.shared_expert is not None and self.shared_expert_gate is not None:
            share = sigmoid(self.shared_expert_gate(tokens), self.backend)
            output = output + share * self.shared_expert(tokens)
        return output.view_as(hidden)

    def balance_loss(
        self, hidden: Tensor, token_ids: Tensor | None = None, *, key_mask: Tensor | None = None
    ) -> Tensor:
        """Return the Switch Transformer's auxiliary loss, which is `top_k` when all experts share evenly.

        It is `num_experts` times the sum over the experts of the fraction of the tokens that one gets times
        its mean probability. Tokens where `key_mask` is false do not count.
        """
        check_hidden(hidden, self.hidden_size)
        real = hidden.new_ones(hidden.shape[:-1], dtype=torch.bool) if key_mask is None else key_mask
        real = checks.token_mask("key_mask", real, hidden.shape[:-1], hidden.device)
        return self.gate.balance_loss(hidden.reshape(-1, self.hidden_size), token_ids, real.flatten())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        note_edit()  # or views of the weights that a backend derived would keep their old memory
        self._stack()
        return self

    def _stack(self) -> None:
        """Ascend picks experts without the host from a stack, which moving or converting them undoes."""
        first = next(self.experts.parameters(), None)
        if first is not None and not first.is_meta and (self.backend or first.device.type) == "npu":
            stack_weights(self.experts, self.hidden_size, self.limit, "npu")

    def _routed(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        call = self._as_one_call(tokens, weights, chosen)
        if call is not None and not needs_gradient(tokens, weights, *call.matrices):
            return backends.run(call, self.backend)
        if call is not None and torch.compiler.is_compiling() and not any(map(_is_quantized, call.matrices)):
            return mix_with_gradients(call)
        abandon_recording()
        experts = self.experts
        # An idle expert gets a gradient of zero, since data-parallel ranks must agree on which have one.
        idle = map(int, experts) if needs_gradient(tokens, weights) else ()
        return weighted_sum(
            tokens, weights, chosen, lambda i, x: experts[str(i)](x) if str(i) in experts else None, idle
        )

    def _as_one_call(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> MoECall | None:
        """Return None if the experts have to be called, since one was changed."""
        experts, size = self.experts, self.hidden_size
        # A device, a graph or a recording has to serve any choice. The host need only look at the chosen.
        if readable(chosen) and self.backend not in ("cuda", "npu"):
            numbers = [number for number in sorted(set(chosen.flatten().tolist())) if str(number) in experts]
            found = weights_of(experts, numbers, size, self.limit)
        else:
            found = all_weights(experts, size, self.limit)
        return None if found is None else MoECall(tokens, weights, chosen, *found)


def _is_quantized(matrix: Tensor) -> bool:
    return isinstance(matrix, QuantizedTensor)


def feed_forward(config: Any, layer_idx: int, **options: Any) -> GatedMLP | MixtureOfExperts:
    """Build whichever of the two the layer has."""
    has_experts = LayerConfig(GatedMLP, config, layer_idx).has_experts()
    return (MixtureOfExperts if has_experts else GatedMLP).from_config(config, layer_idx, **options)


def _deepseek_options(layer: LayerConfig) -> dict[str, Any]:
    config = layer.config
    options = {"scale": config.routed_scaling_factor, "shared_bias": layer.setting("mlp_bias")}
    if config.model_type == "deepseek_v4":
        checks.one_of("scoring_func", config.scoring_func, ("sqrtsoftplus", "sigmoid"))
        return options | {
            "scoring": config.scoring_func,
            "vocab_size": config.vocab_size if config.mlp_layer_types[layer.index] == "hash_moe" else None,
            "shared_size": config.moe_intermediate_size,
            "limit": checks.positive("swiglu_limit", config.swiglu_limit),
        }
    shared_size = config.moe_intermediate_size * (config.n_shared_experts or 0)
    options |= {"shared_size": shared_size} if shared_size else {"shared_bias": False}
    groups = {"groups": config.n_group, "top_groups": config.topk_group}
    if config.model_type != "deepseek_v2":
        return options | groups | {"scoring": "sigmoid"}
    checks.one_of("topk_method", config.topk_method, ("greedy", "group_limited_greedy"))
    return options if config.topk_method == "greedy" else options | groups


def _separate_experts(block: MixtureOfExperts, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Split the two stacks in which transformers' modules hold their experts."""
    for stack, names in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
        for number, matrix in enumerate(state.pop(f"{prefix}experts.{stack}", ())):
            for name, part in zip(names, matrix.chunk(len(names)), strict=True):
                state[f"{prefix}experts.{number}.{name}.weight"] = part
