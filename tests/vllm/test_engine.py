"""The real engine with and without the plugin."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.vllm.engine import ENGINE, NEW_TOKENS, SCENES

LAYERS = 30


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def run(switch):
        path = tmp_path_factory.mktemp("engine") / "results.json"
        variables = os.environ | {"ROPEWALK_VLLM": switch, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        command = [sys.executable, "-m", "tests.vllm.engine", path]
        subprocess.run(command, cwd=Path(__file__).parents[2], env=variables, check=True)
        return json.loads(path.read_text())

    return run("0"), run("1")


@pytest.mark.parametrize("scene", SCENES)
def test_the_tokens_are_vllms_own(runs, scene):
    theirs, ours = (run[scene] for run in runs)
    assert ours["tokens"] == theirs["tokens"]
    torch.testing.assert_close(ours["logprobs"], theirs["logprobs"], rtol=0, atol=1e-3)

    assert not theirs["rotaries"] and not theirs["calls"]
    assert ours["rotaries"] == 1
    assert max(ours["prompt_tokens"]) > 2 * ENGINE["max_num_batched_tokens"]
    assert ours["cached_tokens"] == theirs["cached_tokens"] and max(ours["cached_tokens"]) >= 64
    # Every layer sees each token once, in calls that hold the whole step.
    fed = sum(ours["prompt_tokens"]) - sum(ours["cached_tokens"]) + len(ours["tokens"]) * (NEW_TOKENS - 1)
    sizes = [tokens for _, tokens in ours["calls"]]
    assert sum(sizes) == LAYERS * fed and max(sizes) == ENGINE["max_num_batched_tokens"]


def test_the_window_changes_the_answers(runs):
    answers = [json.dumps(result["tokens"]) for result in runs[1].values()]
    assert len(set(answers)) == len(SCENES)
