"""A patched model trains in one graph, and gets the gradients of the original."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from layers.hf import patch


def padded(*lengths):
    ids, longest = torch.randint(50, (len(lengths), max(lengths))), max(lengths)
    real = torch.arange(longest) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(real, -100)}


def packed(*lengths):
    ids, positions = torch.randint(50, (1, sum(lengths))), torch.cat([torch.arange(n) for n in lengths])[None]
    return {"input_ids": ids, "position_ids": positions, "labels": ids.where(positions > 0, -100)}


@pytest.mark.parametrize(
    ("collate", "layouts"),
    [(padded, [(20, 9), (1, 20), (20, 20)]), (packed, [(20, 9), (10, 1, 18), (29,), (3, 3, 3, 20)])],
)
def test_one_graph_serves_every_layout(collate, layouts, graphs):
    config = AutoConfig.for_model(
        "mistral", hidden_size=32, num_attention_heads=4, num_key_value_heads=2, intermediate_size=48,
        num_hidden_layers=1, vocab_size=50, sliding_window=7, initializer_range=0.2, use_cache=False,
    )  # fmt: skip
    original = AutoModelForCausalLM.from_config(config, attn_implementation="eager").train()
    compiled = torch.compile(patch(copy.deepcopy(original)), backend=graphs, fullgraph=True)
    counts = set()
    for lengths in layouts:
        batch, results = collate(*lengths), []
        for model in (compiled, original):
            loss = model(**batch).loss
            results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
        torch.testing.assert_close(*results)
        counts.add(len(graphs.seen))
    assert len(counts) == 1
    assert "train_attention_cpu" in graphs.seen[-1].code
