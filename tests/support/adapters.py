"""Writes random LoRA adapters as PEFT saves them."""

import json

import torch
from safetensors.torch import save_file
from torch import nn

SETTINGS, ADAPTER = "adapter_config.json", "adapter_model.safetensors"

QUERY, DOWN = "model.layers.1.self_attn.q_proj", "model.layers.0.mlp.down_proj"


def adapt(peer, folder, modules, whole=(), **settings):
    """Trains nothing, but changes `peer` and saves the adapter. `modules` gives each one's rank and scale."""
    tensors = {name: peer.get_parameter(name).data.add_(0.3).clone() for name in whole}
    for name, (rank, scale) in modules.items():
        module = peer.get_submodule(name)
        if isinstance(module, nn.Embedding):
            a, b = torch.randn(rank, module.num_embeddings) / 9, torch.randn(module.embedding_dim, rank) / 9
            tensors |= {f"{name}.lora_embedding_A": a, f"{name}.lora_embedding_B": b}
            tensors[f"{name}.base_layer.weight"] = module.weight.data.clone()
            module.register_forward_hook(lambda _, x, y, a=a, b=b * scale: y + a.T[x[0]] @ b.T)
        else:
            a, b = torch.randn(rank, module.in_features) / 9, torch.randn(module.out_features, rank) / 9
            tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
            module.register_forward_hook(lambda _, x, y, a=a, b=b * scale: y + x[0] @ a.T @ b.T)
    folder.mkdir(exist_ok=True)
    save_file({f"base_model.model.{name}": x for name, x in tensors.items()}, folder / ADAPTER)
    plain = {"peft_type": "LORA", "r": 4, "lora_alpha": 12, "use_dora": False, "loftq_config": {}}
    (folder / SETTINGS).write_text(json.dumps({**plain, "base_model_name_or_path": None, **settings}))
