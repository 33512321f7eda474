"""Every rotary language model of the installed transformers, shrunk by one rule, and patched.

`python -m tests.layers.hf.census` prints the rows of the table of families in docs/patch.md.
"""

import contextlib
import copy
import inspect
import re
import warnings
from unittest import mock

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, LlamaModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from layers.attention.sparse import SparseAttention
from layers.hf import attention, patch
from layers.hf.cache import InPlaceLayer
from layers.hf.delta import DeltaAdapter
from layers.hf.rotary import RotaryAdapter
from tests.support.checkpoints import VOCAB, assert_same_logits, padded_batch

CACHE = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
RECURRENT = re.compile("LinearAttention|LightningAttention|RecurrentBlock")
LAYERS, WINDOW = 4, 5
SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    128: "mamba_d_ssm",
    64: "hidden_size n_embd d_model",
    24: "ffn_hidden_size expert_ffn_hidden_size ffn_dim intermediate_size_mlp",  # and any *intermediate_size
    16: "head_dim global_head_dim swa_head_dim kv_lora_rank q_lora_rank o_lora_rank v_head_dim mamba_d_head "
    "hidden_size_per_layer_input index_head_dim linear_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state "
    "mamba_n_heads mamba_chunk_size laurel_rank rotary_dim",
    WINDOW: "sliding_window sliding_window_size attention_chunk_size attention_window_size",
    LAYERS: "num_hidden_layers num_layers n_layer "
    "num_attention_heads n_head swa_num_attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_value_heads linear_num_heads index_n_heads o_groups zero_expert_num",
    2: "num_key_value_heads swa_num_key_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk "
    "top_k_experts linear_num_key_heads n_recurrent_layers max_window_layers",
    1: "n_group num_expert_group topk_group first_k_dense_replace bos_token_id n_shared_experts "
    "n_input_layers n_output_layers",
    0: "pad_token_id num_kv_shared_layers",
}  # fmt: skip
SETTINGS = {name: size for size, names in SIZES.items() for name in names.split()} | {
    "eos_token_id": None, "use_sliding_window": True, "attn_layer_indices": [1, 3],
}  # fmt: skip


def rotary_families():
    """The causal language models with a rotary embedding. Those inside another model count once."""
    kinds = {name: CONFIG_MAPPING[name] for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    return sorted(
        name
        for name, kind in kinds.items()
        if "text_config" not in kind.sub_configs
        and {"rope_parameters", "rope_theta", "rotary_dim"} & set(inspect.signature(kind.__init__).parameters)
    )


def tiny_config(kind, **changes):
    """Each size that the config has becomes small, and each kind of layer that it has stays."""
    stored, accepted = vars(kind()), inspect.signature(kind.__init__).parameters
    settings = {name: value for name, value in SETTINGS.items() if name in stored}
    settings |= {name: 24 for name in stored if name.endswith("intermediate_size")}
    if stored.get("num_experts_per_tok") == 1:
        del settings["num_experts_per_tok"]
    if "qk_nope_head_dim" in stored:  # latent attention has a key for every head, and rotates a part of it
        settings |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in accepted else {})
        settings = {name: value for name, value in settings.items() if name != "head_dim" or name in accepted}
    for name, value in stored.items():
        if isinstance(value, list) and len(value) == stored.get("num_hidden_layers") and name in accepted:
            kinds = list(dict.fromkeys(value))
            if kinds == ["linear_attention"]:
                kinds.append("full_attention")
            elif kinds == ["full_attention"] and stored.get("use_sliding_window") is not None:
                kinds.append("sliding_attention")
            settings.setdefault(name, (kinds * LAYERS)[:LAYERS])
    return kind(**copy.deepcopy(settings | changes))


def tiny_model(config, auto=AutoModelForCausalLM):
    """With weights large enough that a key seen by mistake shows in the logits."""

    def refuse_large(module, name, parameter):
        if parameter is not None and parameter.numel() > 2**20:
            raise ValueError(f"{name} stays at {list(parameter.shape)}")

    with torch.nn.modules.module.register_module_parameter_registration_hook(refuse_large):
        model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    # Dory stores its scales in this unit. Moved by 0.1, they would saturate the softmax.
    unit = getattr(config, "initializer_range", None) or 0.1
    with torch.no_grad():
        for parameter in model.parameters():
            matrix, step = parameter.dim() > 1, unit if (parameter == unit).all() else 0.1
            parameter.add_(torch.randn_like(parameter), alpha=parameter.shape[-1] ** -0.5 if matrix else step)
    return model


@contextlib.contextmanager
def attention_calls():
    """Lists our attention layer of each call that a patched model gives to it."""
    with mock.patch.object(attention, "attend_with_sinks", wraps=attention.attend_with_sinks) as attend:
        calls = []
        yield calls
    calls += [call.args[0] for call in attend.call_args_list]


@torch.no_grad()
def scores(model, ids, mask, **inputs):
    """The logits of a padded batch and of three generated tokens, and the cache that these leave."""
    logits = model(ids, attention_mask=mask, **inputs).logits[mask.bool()]
    generated = model.generate(
        ids, attention_mask=mask, max_new_tokens=3, do_sample=False, output_logits=True,
        return_dict_in_generate=True, **inputs,
    )  # fmt: skip
    return torch.cat([logits, *generated.logits]), generated.get(CACHE)


def survey(family):
    """Asserts that `patch` changes no result, and says what it leaves to transformers."""
    torch.manual_seed(0)
    ids, mask, _ = padded_batch(2 * WINDOW + 1, WINDOW + 2)
    try:
        model = tiny_model(tiny_config(CONFIG_MAPPING[family]))
        expected, _ = scores(model, ids, mask)
    except Exception:
        return "Unknown: no tiny model could be built"
    try:
        patch(model)
    except ValueError:
        return "Everything: it is refused"
    watch_sparse = mock.patch.object(SparseAttention, "call", autospec=True, side_effect=SparseAttention.call)
    with attention_calls() as calls, watch_sparse as sparse, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        actual, cache = scores(model, ids, mask)
    assert_same_logits(actual, expected)
    fell_back = sum("transformers' own attention" in str(warning.message) for warning in warned)
    assert fell_back == (0 if calls or sparse.called else 1)
    if fell_back:
        return "Attention, with a warning"
    rotaries = [x for x in model.modules() if isinstance(x, RotaryAdapter)]
    rotates = any("Rotary" in type(x).__name__ for x in model.modules())
    layers = getattr(cache, "layers", ())
    left = {
        "recurrent layers": any(RECURRENT.search(type(x).__name__) for x in (*layers, *model.modules()))
        and not any(isinstance(x, DeltaAdapter) for x in model.modules()),
        "rotary table": rotates and not rotaries,
        "cache": not any(isinstance(x, InPlaceLayer) for x in layers) and cache is not None,
    }
    return ", ".join(part for part, stays in left.items() if stays).capitalize() or "Nothing"


if __name__ == "__main__":
    rows = {}
    for name in rotary_families():
        rows.setdefault(survey(name), []).append(f"`{name}`")
    for left, names in sorted(rows.items(), key=lambda row: -len(row[1])):
        print(f"| {left} | {', '.join(names)} |")
