"""`--check`: the same prompts through transformers, compared in logits, tokens and speed."""

import copy
import re
import time
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    GenerationConfig,
)
from transformers.utils import is_peft_available

import models
from layers.backends.quantized import QuantizedTensor
from models.checkpoint import FUSED_EXPERTS, per_expert
from models.cli.answers import Answer
from models.cli.engine import Engine
from models.cli.output import report
from models.source import first_of

# The largest logit difference, as a share of the largest logit, that rounding alone may explain.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def _peer_for(engine: Engine) -> tuple[Any, Any]:
    """The class that transformers runs this model's text with, and its config."""
    text = engine.model.config
    if type(text) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(text)], text
    base = engine.base
    whole = AutoConfig.from_pretrained(base.location, revision=base.revision, trust_remote_code=False)
    if whole.model_type == text.model_type:
        raise ValueError(
            f"transformers cannot generate with a {text.model_type} model without its vision tower"
        )
    whole.text_config = text
    return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(whole)], whole


def _from_the_files(engine: Engine, dtype: torch.dtype) -> Any:
    if engine.adapter is not None and not is_peft_available():  # transformers would ignore the adapter
        raise ValueError("--check needs the peft package to compare a model with an adapter")
    kind, config = _peer_for(engine)
    return kind.from_pretrained(
        engine.source.location, revision=engine.arguments.revision, config=config, dtype=dtype,
        use_safetensors=True, trust_remote_code=False,
    )  # fmt: skip


def _from_our_weights(engine: Engine, dtype: torch.dtype) -> Any:
    """transformers knows nothing of our rounding, and needs another package for each published format."""
    model, arguments = engine.model, engine.arguments
    kind, config = copy.deepcopy(_peer_for(engine))
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    if model.process_group is not None:  # this rank holds only a part
        model = models.load(
            arguments.model, revision=arguments.revision, quantize=arguments.quantize,
            dtype=arguments.dtype and getattr(torch, arguments.dtype),
        )  # fmt: skip
    decoder = "model." if config is config.get_text_config() else "model.language_model."
    weights = {re.sub(r"^model\.", decoder, name): x for name, x in model.state_dict().items()}
    with torch.device("meta"):
        needed = kind(config).state_dict()
    for name in filter(FUSED_EXPERTS.fullmatch, needed):
        weights[name] = torch.empty(needed[name].shape, dtype=dtype)
        for own, matrix in per_expert(name, weights[name]).items():
            matrix.copy_(weights.pop(own))
    peer, outcome = kind.from_pretrained(
        None, config=config, state_dict=weights, dtype=dtype, output_loading_info=True
    )
    if lacking := [name for name in outcome["missing_keys"] if name.startswith((decoder, "lm_head."))]:
        raise ValueError(
            f"transformers did not take the expanded weights: it lacks {first_of(sorted(lacking))}"
        )
    report("the weights are quantized, so transformers runs on ropewalk's values of them, expanded")
    return peer


class Checker:
    def __init__(self, engine: Engine) -> None:
        self._engine, model = engine, engine.model
        self._dtype = model.model.activation_dtype(model.model.embed_tokens.weight)
        is_quantized = getattr(model.config, "quantization_config", None) or any(
            isinstance(weight, QuantizedTensor) for weight in model.parameters()
        )
        self._peer = (_from_our_weights if is_quantized else _from_the_files)(engine, self._dtype)
        self._peer.to(model.device)
        self._peer.generation_config = GenerationConfig()  # not the checkpoint's sampling defaults

    @torch.no_grad()
    def agrees(self, prompt: list[int], answer: Answer) -> bool:
        ours, model = answer.tokens, self._engine.model
        tokens = torch.tensor([prompt + ours[:-1]], device=model.device)
        start = time.perf_counter()
        generated = self._peer.generate(tokens[:, : len(prompt)], max_new_tokens=len(ours), do_sample=False)
        seconds = time.perf_counter() - start
        theirs = generated[0, len(prompt) :].tolist()

        expected = self._peer(tokens, logits_to_keep=len(ours), use_cache=False).logits[0].float()
        difference = (model(tokens, logits_to_keep=len(ours))[0].float() - expected).abs().max().item()
        allowed = _TOLERANCES[self._dtype] * expected.abs().max().item()
        first = next((i for i, pair in enumerate(zip(ours, theirs, strict=True)) if pair[0] != pair[1]), None)

        report(f"largest logit difference: {difference:.2g} (allowed in {self._dtype}: {allowed:.2g})")
        if first is None:
            report(f"all {len(ours)} tokens equal those of transformers")
        else:
            report(f"first different token: number {first + 1}, {ours[first]} instead of {theirs[first]}")
        rate, peer_rate = len(ours) / (answer.prefill_seconds + answer.decode_seconds), len(ours) / seconds
        report(f"tokens/s with the prompt: ropewalk {rate:.1f}, transformers {peer_rate:.1f}")
        return difference <= allowed and first is None
