"""Writes random LoRA adapters: with PEFT, or by hand where a test needs files of its own."""

import copy
import json
import warnings

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

SETTINGS, ADAPTER = "adapter_config.json", "adapter_model.safetensors"

QUERY, DOWN = "model.layers.1.self_attn.q_proj", "model.layers.0.mlp.down_proj"
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]

needs_newer_transformers = pytest.mark.skipif(
    transformers.__version__.startswith("5.5."),
    reason="here PEFT's own model bypasses adapters on DeepSeek's routers, and drops those of single experts",
)


def trained_by_peft(base, base_folder, folder, vocab_size=None, **settings):
    """Saves an adapter whose every trainable weight has moved, and returns PEFT's model with it."""
    import peft  # late, since it takes seconds

    model = copy.deepcopy(base)
    model.name_or_path = str(base_folder)
    if vocab_size is not None:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        defaults = {"r": 3, "lora_alpha": 5, "target_modules": ["o_proj"]}
        model = peft.get_peft_model(model, peft.LoraConfig(**defaults | settings))
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += torch.randn_like(weight) / 9
        model.save_pretrained(folder)
    return model.eval().requires_grad_(False)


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
