"""`from_config` gives transformers' first weights, in a model that trains."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoModelForCausalLM

import models
from layers import TorchairRotaryEmbedding
from models.loading.safetensors_io import per_expert
from tests.support.checkpoints import DECODERS, NGRAMS, STATEFUL, VISION, VOCAB, padded_batch, small_config


@pytest.mark.parametrize("family", [*DECODERS, *STATEFUL, *VISION])
def test_a_seed_gives_the_weights_of_transformers_and_they_train(family):
    config = small_config(family)
    before = config.to_dict()
    torch.manual_seed(3)
    model = models.from_config(config)
    assert config.to_dict() == before
    torch.manual_seed(3)
    if family in VISION:
        peer = AutoModel.from_config(config.text_config).state_dict(prefix="model.")
    else:
        peer = AutoModelForCausalLM.from_config(config.get_text_config()).state_dict()

    theirs = {name: x for whole, stack in peer.items() for name, x in per_expert(whole, stack).items()}
    for name, tensor in model.state_dict().items():
        table, _, shard = name.removesuffix(".weight").partition(".shard_")
        if shard:
            expected = theirs[f"{table}.weight"].chunk(NGRAMS["split_ngram_parts"])[int(shard)]
        elif name.endswith("tid2eid"):
            expected = torch.arange(VOCAB * 3).view(VOCAB, 3) % 8
        elif name == "lm_head.weight" and family in VISION:
            assert tensor.std() == pytest.approx(model.config.initializer_range, rel=0.1)
            continue
        else:
            expected = theirs[name]
        assert torch.equal(tensor, expected) and tensor.nbytes == tensor.untyped_storage().nbytes(), name
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == config.tie_word_embeddings
    assert model.training and all(x.requires_grad for x in model.parameters())

    ids, optimizer, losses = padded_batch(12)[0], torch.optim.SGD(model.parameters(), lr=0.05), []
    for _ in range(2):
        losses.append(F.cross_entropy(model(ids)[0, :-1], ids[0, 1:]))
        losses[-1].backward()
        optimizer.step()
    assert losses[1] < losses[0]


def test_the_options_of_load_apply_to_a_mapping():
    values = small_config("qwen2", eos_token_id=[3, 4], quantization_config={"quant_method": "hqq"}).to_dict()
    before = copy.deepcopy(values)
    model = models.from_config(
        values, dtype=torch.bfloat16, backend="reference", rotary="torchair", window=7, keep_first=2,
        rope_scaling={"rope_type": "linear", "factor": 2.0}, cache_dtype=torch.float16, adapter=False,
    )  # fmt: skip
    assert values == before and not hasattr(model.config, "quantization_config")
    assert model(padded_batch(9)[0]).dtype == torch.bfloat16 and model.lm_head.backend == "reference"
    assert isinstance(model.model.rotary_emb, TorchairRotaryEmbedding)
    assert model.model.rotary_emb.scaling.rope_type == "linear" and model.model.windows == [7, 5, 5]
    assert (model.stop_token_ids, model.cache_dtype) == ((3, 4), torch.float16)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_config_gives_the_dtype_and_meta_draws_nothing(device):
    state = torch.get_rng_state()
    model = models.from_config(small_config("qwen3", dtype="bfloat16"), device=device)
    assert {(x.dtype, x.device.type) for x in model.parameters()} == {(torch.bfloat16, device)}
    assert torch.equal(state, torch.get_rng_state()) == (device == "meta")


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"revision": "main"}, "revision='main'"),
        ({}, {"device_mesh": "mesh"}, "device_mesh="),
        ({}, {"quantize": "int8"}, "quantize='int8'"),
        ({}, {"adapter": "folder"}, "adapter='folder'"),
        ({}, {"dtype": torch.int8}, "dtype.*int8"),
        ({}, {"keep_first": 2}, "keep_first=2 needs a window"),
        ({"model_type": "gpt2"}, {}, "model_type in the config.*gpt2"),
        ({"hidden_act": "gelu"}, {}, "hidden_act.*gelu"),
        ({"num_hidden_layers": 10**6}, {}, "num_hidden_layers"),
        ({"pad_token_id": VOCAB}, {}, f"pad_token_id.*{VOCAB}"),
        ({"dtype": "int8"}, {}, "config's dtype.*int8"),
    ],
)
def test_refusals_name_the_value(changes, options, message):
    with pytest.raises(ValueError, match=message):
        models.from_config({**small_config("llama").to_dict(), **changes}, **options)


def test_a_name_is_no_config():
    with pytest.raises(ValueError, match=r"'owner/model'.*AutoConfig"):
        models.from_config("owner/model")
