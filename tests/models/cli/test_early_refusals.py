"""No fault of a draft, of a checkpoint's files or of a tokenizer waits for the model's weights."""

import shutil

import pytest
import torch

from models.loading.assign import Weights
from tests.support.checkpoints import small_model
from tests.support.command import pipe, random_model, tokenizer  # noqa: F401
from tests.support.folders import CONFIG, UP, WEIGHTS, edit_json, edit_tensors

HQQ = {"quantization_config": {"quant_method": "hqq"}}
FAULTS = {
    "has no model.safetensors": lambda folder: (folder / WEIGHTS).unlink(),
    "is truncated": lambda folder: (folder / WEIGHTS).write_bytes(b"rope"),
    "quantized with 'hqq'": lambda folder: edit_json(folder / CONFIG, **HQQ),
}
DRAFT_FAULTS = FAULTS | {"has shape [3, 3]": lambda folder: edit_tensors(folder, {UP: torch.ones(3, 3)})}


@pytest.fixture
def refusal(in_process, monkeypatch):
    monkeypatch.setattr(Weights, "assign_to", lambda *_: pytest.fail("weights were read"))
    return lambda *flags: in_process(*flags, status=1).err


@pytest.fixture
def draft(random_model):
    return shutil.copytree(random_model, random_model.parent / "draft")


@pytest.mark.parametrize("message", DRAFT_FAULTS)
def test_a_faulty_draft(refusal, random_model, draft, message):
    DRAFT_FAULTS[message](draft)
    error = refusal("--model", random_model, "--draft", draft, "--prompt", "x")
    assert error.startswith(f"error: --draft {draft}: ") and message in error


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_model_does_not_wait_for_its_draft(refusal, random_model, draft, message):
    FAULTS[message](random_model)
    error = refusal("--model", random_model, "--draft", draft, "--prompt", "x")
    assert message in error and "--draft" not in error


@pytest.mark.parametrize("listed", [[CONFIG, "pytorch_model.bin"], [CONFIG, WEIGHTS], []])
def test_the_hubs_list_of_files_stands_for_a_download(
    refusal, random_model, draft, tokenizer, monkeypatch, listed
):
    asked = []
    for folder in (random_model, draft):
        (folder / WEIGHTS).unlink()
    monkeypatch.setattr("models.cli.engine.load_tokenizer", lambda _: tokenizer)
    monkeypatch.setattr("models.loading.source.list_repo_files", lambda *_, **__: listed)
    monkeypatch.setattr(
        "models.loading.source.snapshot_download",
        lambda *_, allow_patterns, **__: asked.extend(allow_patterns) or random_model,
    )
    error = refusal("--model", "owner/rope", "--draft", draft, "--prompt", "x")
    if "pytorch_model.bin" in listed:
        assert "owner/rope has no model.safetensors" in error and "pickled weights" in error
    else:
        assert error.startswith("error: --draft") and WEIGHTS not in asked


@pytest.mark.parametrize("flags", [["--prompt", "x"], ["--raw", "--prompt", "x", "--prompt", "x<assistant>"]])
def test_a_token_that_the_model_lacks(refusal, random_model, tokenizer, flags):
    small_model("qwen3", vocab_size=len(tokenizer) - 1).save_pretrained(random_model)
    assert "'<assistant>', number 263, but the model has only 263" in refusal("--model", random_model, *flags)


def test_a_chat_in_which_no_turn_fits(refusal, random_model, pipe):
    pipe(b"x\n")
    assert "past the model's context" in refusal("--model", random_model, "--chat", "--system", "s" * 130)
