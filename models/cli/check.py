"""`--check` runs the same prompts through transformers, and compares logits, tokens and speed."""

import contextlib
import copy
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    GenerationConfig,
)
from transformers.utils import is_peft_available

import models
from layers.quantization.formats import BITS
from layers.quantization.tensor import QuantizedTensor
from models.cli.answers import Answer
from models.cli.engine import Engine
from models.cli.output import report
from models.loading.config import CONFIG, parse_config, read_config_values
from models.loading.lora import FILES as ADAPTER_FILES
from models.loading.quantized import is_bitsandbytes
from models.loading.safetensors_io import FUSED_EXPERTS, per_expert
from models.loading.source import Source, first_of

# The largest logit difference, as a share of the largest logit, that rounding alone may explain.
# The integers are the inputs of quantized weights on a CPU, with which SmolLM2-135M reaches 5e-4 and 2.4e-2.
_TOLERANCES = {
    torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1, torch.int16: 5e-3, torch.int8: 1e-1,
}  # fmt: skip
# The mean KL divergence from the unrounded model, in nats a token, that `--quantize` may cost.
# SmolLM2-135M, which loses more than larger models do, reaches 0.005 and 0.43.
_DIVERGENCES = {"int8": 0.05, "int4": 1.0}
# The mean is over the answer and the end of the prompt. That of a few tokens alone would be erratic.
_PROMPT_TOKENS, _LEAST_TOKENS = 256, 32


def _peer_for(engine: Engine, with_tower: bool = False) -> tuple[Any, Any]:
    """Return the class that transformers runs this model's text with, and a config for float weights."""
    text = copy.deepcopy(engine.model.config)
    vars(text).pop("quantization_config", None)
    if type(text) in MODEL_FOR_CAUSAL_LM_MAPPING and not with_tower:
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(text)], text
    base = engine.origin.base
    whole = AutoConfig.from_pretrained(base.location, revision=base.revision, trust_remote_code=False)
    if whole.model_type == text.model_type:
        raise ValueError(
            f"transformers cannot generate with a {text.model_type} model without its vision tower"
        )
    whole.text_config = text
    vars(whole).pop("quantization_config", None)
    return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(whole)], whole


def _decoder_prefix(config: Any) -> str:
    return "model." if config is config.get_text_config() else "model.language_model."


def _lacking(config: Any, outcome: dict[str, Any]) -> list[str]:
    """List the weights that a text's logits need, and that transformers drew at random as it loaded."""
    needed = _decoder_prefix(config), "lm_head."
    return sorted(name for name in outcome["missing_keys"] if name.startswith(needed))


def _from_the_files(engine: Engine, dtype: torch.dtype) -> Any:
    base, lora = engine.origin
    # PEFT finds an adapter's modules only in the class that it was trained on.
    with_tower = lora is not None and any("language_model." in name for name in lora.stored())
    model_class, config = _peer_for(engine, with_tower)
    # An adapter may have resized the vocabulary, and the files hold the base's.
    config.get_text_config().vocab_size = parse_config(*read_config_values(base), None).vocab_size
    with _without_adapter(base) as folder:
        peer, outcome = model_class.from_pretrained(
            folder, config=config, dtype=dtype, use_safetensors=True, trust_remote_code=False,
            output_loading_info=True,
        )  # fmt: skip
    if _lacking(config, outcome):
        del peer  # so that memory never holds two
        return _from_our_weights(engine, dtype, "the weights have names that transformers does not know")
    if lora is None:
        return peer
    from peft import PeftModel  # transformers' own load_adapter does not give PEFT's logits for every adapter

    peer.resize_token_embeddings(engine.model.config.vocab_size, mean_resizing=False)
    adapted = PeftModel.from_pretrained(peer, lora.source.fetch(ADAPTER_FILES), torch_device="cpu")
    return adapted.get_base_model()


@contextlib.contextmanager
def _without_adapter(source: Source) -> Iterator[Path]:
    """Yield a folder of the checkpoint. transformers would apply any adapter that lies beside weights."""
    folder = source.fetch([CONFIG])
    if not any((folder / file).exists() for file in ADAPTER_FILES):
        yield folder
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as links:  # Windows keeps a mapped file
        for path in folder.iterdir():
            if path.name not in ADAPTER_FILES:
                try:
                    Path(links, path.name).symlink_to(path.absolute())
                except OSError:  # Windows lets few users make a link
                    if path.is_file():
                        shutil.copy(path, links)
        yield Path(links)


def _from_our_weights(engine: Engine, dtype: torch.dtype, cause: str = "the weights are quantized") -> Any:
    """Expand our weights: transformers lacks our rounding, and needs a package for each published format."""
    model = engine.model
    model_class, config = _peer_for(engine)
    if model.process_group is not None:  # this rank holds only a part
        model = engine.load(device="cpu", backend=None)
    decoder = _decoder_prefix(config)
    weights = {re.sub(r"^model\.", decoder, name): x for name, x in model.state_dict().items()}
    with torch.device("meta"):
        needed = model_class(config).state_dict()
    for name in filter(FUSED_EXPERTS.fullmatch, needed):
        weights[name] = torch.empty(needed[name].shape, dtype=dtype)
        for own, matrix in per_expert(name, weights[name]).items():
            matrix.copy_(weights.pop(own))
    peer, outcome = model_class.from_pretrained(
        None, config=config, state_dict=weights, dtype=dtype, output_loading_info=True
    )
    if lacking := _lacking(config, outcome):
        raise ValueError(f"transformers did not take the expanded weights: it lacks {first_of(lacking)}")
    report(f"{cause}, so transformers runs on ropewalk's values of them, expanded")
    return peer


def refuse_without_a_peer(engine: Engine) -> None:
    """Refuse a model that transformers cannot run. This needs no weights."""
    _peer_for(engine)
    if engine.origin.adapter is not None and not _is_quantized(engine) and not is_peft_available():
        raise ValueError("--check needs the peft package to compare a model with an adapter")


def _is_quantized(engine: Engine) -> bool:
    settings = getattr(engine.model.config, "quantization_config", None)
    declared = engine.arguments.quantize or (settings and not is_bitsandbytes(settings))
    return bool(declared) or any(isinstance(weight, QuantizedTensor) for weight in engine.model.parameters())


class Checker:
    def __init__(self, engine: Engine) -> None:
        self._engine, model = engine, engine.model
        self._dtype = model.model.activation_dtype(model.model.embed_tokens.weight)
        bits = {BITS[weight.code] for weight in model.parameters() if isinstance(weight, QuantizedTensor)}
        is_native = model.device.type == "cpu" and engine.arguments.backend != "reference"
        integers = [torch.int8 if each == 4 else torch.int16 for each in bits if is_native]
        self._precision = max([*integers, self._dtype], key=_TOLERANCES.__getitem__)
        self._peer = (_from_our_weights if _is_quantized(engine) else _from_the_files)(engine, self._dtype)
        self._peer.to(model.device)
        self._peer.generation_config = GenerationConfig()  # not the checkpoint's sampling defaults
        self._unrounded = engine.load(quantize=None) if engine.arguments.quantize else None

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
        allowed = _TOLERANCES[self._precision] * expected.abs().max().item()
        first = next((i for i, pair in enumerate(zip(ours, theirs, strict=True)) if pair[0] != pair[1]), None)

        report(f"largest logit difference: {difference:.2g} (allowed in {self._precision}: {allowed:.2g})")
        if first is None:
            report(f"all {len(ours)} tokens equal those of transformers")
        else:
            report(f"first different token: number {first + 1}, {ours[first]} instead of {theirs[first]}")
        rate, peer_rate = len(ours) / (answer.prefill_seconds + answer.decode_seconds), len(ours) / seconds
        report(f"tokens/s with the prompt: ropewalk {rate:.1f}, transformers {peer_rate:.1f}")
        is_faithful = self._is_near_unrounded(tokens, len(ours) + _PROMPT_TOKENS)
        # Integer inputs may swap two tokens whose logits are no further apart than both can move.
        behind = expected.amax(dim=-1) - expected[range(len(ours)), ours]
        is_near_tie = not self._precision.is_floating_point and behind.max().item() <= 2 * difference
        is_same = first is None or is_near_tie
        return difference <= allowed and is_same and is_faithful

    def _is_near_unrounded(self, tokens: Tensor, count: int) -> bool:
        """Compare the last `count` of `tokens`, `[1, S]`. transformers has our rounding, and cannot tell."""
        if self._unrounded is None:
            return True
        if (lacking := _LEAST_TOKENS - tokens.shape[1]) > 0:
            more = models.generate(
                self._unrounded, tokens.tolist(), max_new_tokens=lacking, stop_token_ids=()
            )
            tokens = torch.cat((tokens, tokens.new_tensor(more)), dim=1)
        ours, exact = (
            model(tokens, logits_to_keep=count)[0].float().log_softmax(dim=-1)
            for model in (self._engine.model, self._unrounded)
        )
        divergence = F.kl_div(ours, exact, reduction="batchmean", log_target=True).item()
        code = self._engine.arguments.quantize
        report(
            f"KL divergence from the unrounded model: {divergence:.2g} over {len(ours)} tokens "
            f"(allowed in {code}: {_DIVERGENCES[code]:g})"
        )
        return divergence <= _DIVERGENCES[code]
