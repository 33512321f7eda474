"""Every family on the real `torch_npu`, against the same checkpoint on the CPU. It needs `make test-npu`."""

from itertools import pairwise

import pytest
import torch

import models
from models.generation import compilation
from tests.support.checkpoints import DECODERS, STATEFUL, small_model
from tests.support.decoding import assert_greedy

# Two run at a time, so the steps of the last are of some rows only.
PROMPTS = [list(range(2, 13)), [7, 5], [9, 4, 3, 8, 20]]
OPTIONS = {"max_new_tokens": 6, "stop_token_ids": ()}
OTHER_EXPERTS = [
    ("qwen3_moe", {"dtype": torch.float32}),
    ("qwen3_moe", {"quantize": "int4"}),
    ("deepseek_v3", {"quantize": "int8"}),
]

pytestmark = pytest.mark.usefixtures("real_torch_npu")


def check_tokens(folder, answers, **options):
    oracle = models.load(folder, backend="reference", **{**options, "dtype": torch.float32})
    assert_greedy(oracle, PROMPTS, answers, 0.02)


def generate_and_count(model, null_device, **options):
    """Gives the answers, and how often the host waited between each two tokens of the last prompt."""
    answers, waits = [[] for _ in PROMPTS], []
    for step in models.stream(model, PROMPTS, batch_size=2, **OPTIONS, **options):
        answers[step.row].append(step.token)
        if step.row == 2:
            waits.append(null_device.waits)
    return answers, [after - before for before, after in pairwise(waits)]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *[(family, {}) for family in (*DECODERS, *STATEFUL)],
        *OTHER_EXPERTS,
    ],
    ids=str,
)
def test_a_decode_step_waits_only_for_its_token(saved, null_device, family, options):
    folder = saved(family)[1]
    model = models.load(folder, device="npu", **{"dtype": torch.float16, **options})
    answers, waits = generate_and_count(model.to("npu"), null_device)  # which moves the n-gram tables too
    check_tokens(folder, answers, **options)
    assert waits == [1] * 5


def test_n_gram_tables_on_the_host_are_read_before_the_first_layer(saved, null_device):
    folder, counts = saved("qwen4_moe")[1], []
    model = models.load(folder, device="npu", dtype=torch.float16)
    model.model.layers[0].register_forward_pre_hook(lambda *_: counts.append(null_device.waits))
    model.model.layers[-1].register_forward_hook(lambda *_: counts.append(null_device.waits))
    answers, waits = generate_and_count(model, null_device)
    check_tokens(folder, answers)
    assert waits == [1 + len(model.config.ple_layer_ids)] * 5
    assert counts[-10::2] == counts[-9::2]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *[(family, {}) for family in ("qwen3_moe", "qwen3_next", "qwen4_moe")],
        *[(family, {}) for family in ("deepseek_v3", "deepseek_v32", "deepseek_v4")],
        *OTHER_EXPERTS,
        ("llama", {"window": 6, "keep_first": 3}),
    ],
    ids=str,
)
def test_a_decode_step_is_captured_on_the_models_own_card(saved, null_device, family, options):
    folder, replays = saved(family)[1], null_device.replays
    model = models.load(folder, device="npu:1", **{"dtype": torch.float16, **options})
    check_tokens(folder, models.generate(model, PROMPTS, compile=True, **OPTIONS), **options)
    assert null_device.replays - replays == 5
    assert torch.npu.current_device() == 0


@pytest.mark.parametrize(
    "rule",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "factor": 4.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4},
    ],
    ids=lambda rule: rule["rope_type"],
)
def test_frequencies_that_follow_the_length_need_no_wait(tmp_path, null_device, rule):
    sizes = {"num_hidden_layers": 1, "head_dim": 8, "max_position_embeddings": 8}
    small_model("mistral", rope_parameters={"rope_theta": 100.0, **rule}, **sizes).save_pretrained(tmp_path)
    expected = models.generate(models.load(tmp_path), PROMPTS, **OPTIONS)
    model, replays = models.load(tmp_path, device="npu"), null_device.replays
    assert generate_and_count(model, null_device) == (expected, [1] * 5)
    assert models.generate(model, PROMPTS, compile=True, **OPTIONS) == expected
    assert null_device.replays - replays == 5


def test_a_sampled_step_waits_only_for_its_token(saved, null_device):
    model = models.load(saved("llama")[1], device="npu")
    options = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 1}
    assert generate_and_count(model, null_device, **options)[1] == [1] * 5


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_torchair_converts_a_decode_step(saved, monkeypatch, family):
    from tests.support.null_cann.torchair import converting_backend

    backend, graphs = converting_backend(monkeypatch), []
    options = {"backend": lambda graph, inputs: graphs.append(graph) or backend(graph, inputs)}
    monkeypatch.setattr(compilation, "compiler_options", lambda _: {**options, "dynamic": False})
    folder = saved(family)[1]
    model = models.load(folder, device="npu", dtype=torch.float16, rotary="torchair")
    check_tokens(folder, models.generate(model, PROMPTS, compile=True, **OPTIONS))
    assert len(graphs) == 1
