"""The default model against transformers in float32, also relabelled so that a window applies."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import models
from tests.support.checkpoints import REAL_MODEL

TEXT = (
    "A ropewalk is a long straight lane where strands of hemp are laid out and twisted into rope. "
    "The spinner walks backwards, paying out fibre from a bundle at the waist, as a wheel turns the yarn. "
    "Yarns are twisted into strands, and strands are twisted the other way, so that the rope holds together. "
    "The longest walks stood beside naval dockyards, because"
)
RELABELLED = {
    "llama": {},
    "mistral": {"sliding_window": 64},
    "qwen2": {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 10},
}


@pytest.mark.parametrize("model_type", RELABELLED)
def test_greedy_tokens_equal_transformers(tmp_path, model_type):
    source = REAL_MODEL
    if model_type != "llama":
        source, tensors = tmp_path, load_file(hf_hub_download(REAL_MODEL, "model.safetensors"))
        for name, weight in list(tensors.items()):
            if model_type == "qwen2" and name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
                tensors[name.replace("weight", "bias")] = torch.zeros_like(weight[:, 0])
        save_file(tensors, tmp_path / "model.safetensors")
        config = json.loads(Path(hf_hub_download(REAL_MODEL, "config.json")).read_text())
        (tmp_path / "config.json").write_text(
            json.dumps({**config, **RELABELLED[model_type], "model_type": model_type})
        )

    prompt = AutoTokenizer.from_pretrained(REAL_MODEL).encode(TEXT)
    assert len(prompt) > 64
    peer = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = peer.generate(torch.tensor([prompt]), max_new_tokens=64, do_sample=False, eos_token_id=None)
    assert (
        models.generate(models.load(source), [prompt], max_new_tokens=64, stop_token_ids=())
        == expected[:, -64:].tolist()
    )
