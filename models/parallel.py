"""Plans tensor parallelism: which part of each weight a rank holds, and where ranks add up their results.

Attention and the delta rule are split by heads, MLPs by their inner channels, and routed experts and the
shards of n-gram tables whole. Indexers are not split, so all ranks choose the same keys. Each block then
gives a partial sum, which one all-reduce completes. Shards are no DTensors, so every backend works.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from layers import (
    CompressedAttention,
    GatedDeltaNet,
    GatedMLP,
    GroupedQueryAttention,
    LatentAttention,
    MixtureOfExperts,
    SparseLatentAttention,
)
from layers._support.fast_path import replayable
from layers.backends.cpu.replay.recording import run_and_record
from layers.linear import Linear
from layers.ngram_embedding import ShardedEmbedding
from layers.quantization.quantize import selected
from models.decoder import CausalLM

Cut = Callable[[Tensor], Tensor]  # from a checkpoint's tensor to this rank's part of it
Splitter = Callable[["ShardPlan", Any], None]  # shrinks one block, whose output is then summed over the ranks


def device_of(mesh: DeviceMesh | None, device: str | torch.device | None) -> str | torch.device | None:
    if mesh is None:
        return device
    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
        raise ValueError(f"device_mesh must be a one-dimensional DeviceMesh, got {mesh!r}")
    return mesh.device_type if device is None else device


def shard(model: CausalLM, mesh: DeviceMesh, own: Mapping[type, Splitter]) -> dict[str, Cut]:
    """Shrink a model on `meta` to this rank's part, and say how to cut each tensor that changed."""
    if mesh.size() == 1:
        return {}
    plan, group = ShardPlan(mesh.get_local_rank(), mesh.size()), mesh.get_group()

    @replayable
    def add_up(block: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if output.requires_grad:
            raise ValueError("a model sharded over ranks is for inference, but it was asked for gradients")
        run_and_record(lambda: dist.all_reduce(output, group=group))
        return output

    splitters = {**_SPLITTERS, **own}
    for block in list(_blocks(model.model.layers, splitters)):
        splitters[type(block)](plan, block)
        block.register_forward_hook(add_up)
    model.process_group = group
    return {name: plan.cuts[tensor] for name, tensor in model.named_parameters() if tensor in plan.cuts}


def _blocks(module: nn.Module, classes: Collection[type]) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if type(child) in classes else _blocks(child, classes)


def agree_on(tokens: Tensor, model: CausalLM) -> Tensor:
    """Broadcast the first rank's choice, since ranks draw different random numbers."""
    if model.process_group is not None:
        tokens = tokens.to(model.device)
        dist.broadcast(tokens, group=model.process_group, group_src=0)
    return tokens


def _indices(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


class ShardPlan:
    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        self.cuts: dict[Tensor, Cut] = {}

    def share(self, what: str, count: int) -> int:
        if count % self.ranks:
            raise ValueError(f"{count} {what} cannot be divided over {self.ranks} ranks")
        return count // self.ranks

    def _replace(self, module: Any, name: str, cut: Cut) -> None:
        if getattr(module, name) is not None:
            part = nn.Parameter(cut(getattr(module, name)))
            setattr(module, name, part)
            self.cuts[part] = cut

    def _keep(self, module: nn.Module, name: str, axis: int, indices: Tensor) -> None:
        self._replace(module, name, lambda x: selected(x, axis, indices))

    def split_rows(self, module: nn.Module, name: str, sections: list[int] | None = None) -> None:
        """Take this rank's share of each of the `sections` that the tensor consists of."""
        rows = _indices(len(getattr(module, name)))
        shares = [section.chunk(self.ranks)[self.rank] for section in rows.split(sections or len(rows))]
        self._keep(module, name, 0, torch.cat(shares))

    def split_outputs(self, *linears: Linear, parts: int | None = None) -> None:
        """With fewer `parts` than ranks, neighbouring ranks hold the same one."""
        count = parts or self.ranks
        for linear in linears:
            rows = _indices(linear.out_features).chunk(count)[self.rank * count // self.ranks]
            for name in ("weight", "bias"):
                self._keep(linear, name, 0, rows)

    def split_inputs(self, linear: Linear) -> None:
        self._keep(linear, "weight", 1, _indices(linear.in_features).chunk(self.ranks)[self.rank])
        self._replace(linear, "bias", lambda x: x if self.rank == 0 else torch.zeros_like(x))

    def split_heads(self, attention: Any) -> int:
        """Split the heads, and return the number of distinct parts that the KV heads make."""
        attention.num_heads = self.share("attention heads", attention.num_heads)
        replicated = self.ranks % attention.num_kv_heads == 0
        parts = attention.num_kv_heads if replicated else self.ranks
        attention.num_kv_heads = 1 if replicated else self.share("KV heads", attention.num_kv_heads)
        return parts


def split_attention(plan: ShardPlan, block: Any) -> None:
    """Split a block with `q_proj`, `k_proj`, `v_proj` and `o_proj` around its `attention`."""
    plan.split_outputs(block.k_proj, block.v_proj, parts=plan.split_heads(block.attention))
    plan.split_outputs(block.q_proj)
    plan.split_inputs(block.o_proj)


def _split_latent(plan: ShardPlan, block: LatentAttention) -> None:
    plan.split_heads(block.attention)
    plan.split_heads(block.absorbed)
    plan.split_outputs(block.q_b_proj if block.compresses_queries else block.q_proj, block.kv_b_proj)
    plan.split_inputs(block.o_proj)


def _split_sparse_latent(plan: ShardPlan, block: SparseLatentAttention) -> None:
    _split_latent(plan, block)
    plan.split_heads(block.selected)


def _split_compressed(plan: ShardPlan, block: CompressedAttention) -> None:
    plan.split_heads(block.attention)
    block.groups = plan.share("output groups", block.groups)
    plan.split_outputs(block.q_b_proj)
    plan.split_rows(block, "sinks")
    plan.split_rows(block.o_a_proj, "weight")
    plan.split_inputs(block.o_b_proj)


def _split_delta_rule(plan: ShardPlan, block: GatedDeltaNet) -> None:
    sections = [block.key_heads * block.key_size] * 2 + [block.value_heads * block.value_size]
    block.key_heads = plan.share("delta-rule key heads", block.key_heads)
    block.value_heads //= plan.ranks
    if block.fused:
        plan.split_outputs(block.in_proj_qkvz, block.in_proj_ba)
    else:
        plan.split_rows(block.in_proj_qkv, "weight", sections)
        plan.split_outputs(block.in_proj_z, block.in_proj_b, block.in_proj_a)
    plan.split_rows(block.conv1d, "weight", sections)
    plan.split_rows(block, "dt_bias")
    plan.split_rows(block, "A_log")
    plan.split_inputs(block.out_proj)


def _split_table(plan: ShardPlan, block: ShardedEmbedding) -> None:
    for number, (name, _) in enumerate(list(block.named_children())):
        if number % plan.ranks != plan.rank:
            delattr(block, name)


def _split_mlp(plan: ShardPlan, block: GatedMLP) -> None:
    plan.share("MLP channels", block.down_proj.in_features)
    plan.split_outputs(block.gate_proj, block.up_proj)
    plan.split_inputs(block.down_proj)


def _split_experts(plan: ShardPlan, block: MixtureOfExperts) -> None:
    own = plan.share("experts", len(block.experts))
    for name in list(block.experts):
        if int(name) // own != plan.rank:
            del block.experts[name]
    for shared in (block.shared_expert, block.shared_experts):
        if shared is not None:
            _split_mlp(plan, shared)


_SPLITTERS: dict[type, Splitter] = {
    GroupedQueryAttention: split_attention,
    LatentAttention: _split_latent,
    SparseLatentAttention: _split_sparse_latent,
    CompressedAttention: _split_compressed,
    GatedDeltaNet: _split_delta_rule,
    ShardedEmbedding: _split_table,
    GatedMLP: _split_mlp,
    MixtureOfExperts: _split_experts,
}
