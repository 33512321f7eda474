"""Runs our weights in llama.cpp, as F16 or through its own quantizer. It needs the `llama-cpp` extra."""

import ctypes
import functools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy
import torch
from torch import Tensor

import models
from models.decoder import CausalLM


def write_gguf(model: CausalLM, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.data
        if re.search(r"[qk]_proj", name):  # llama.cpp rotates adjacent channels
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        weight = weight.half() if weight.dim() == 2 else weight.float()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@functools.cache
def _whole(name: str) -> tuple[Path, object]:
    """Write a model as F16, and return the file with its folder, which lasts as long as the process."""
    folder = tempfile.TemporaryDirectory()
    write_gguf(models.load(name), path := Path(folder.name) / "F16.gguf")
    return path, folder


@functools.cache
def quantized(name: str, ftype: str) -> Path:
    """Quantize the model of that name, once for all groups. Q4_0 gets an 8-bit embedding, as ours has."""
    whole, _ = _whole(name)
    path, settings = whole.with_stem(ftype), llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{ftype}")
    if ftype == "Q4_0":
        settings.token_embedding_type = llama_cpp.GGML_TYPE_Q8_0
    with llama_cpp.llama.suppress_stdout_stderr(disable=False):
        if llama_cpp.llama_model_quantize(bytes(whole), bytes(path), ctypes.byref(settings)):
            raise RuntimeError(f"llama.cpp could not quantize to {ftype}")
    return path


def _open(path: Path, context: int, **options: bool) -> Any:
    threads = torch.get_num_threads()
    return llama_cpp.Llama(
        str(path), n_ctx=context, n_threads=threads, n_threads_batch=threads, verbose=False, **options
    )


def all_logits(path: Path, passages: Tensor) -> Iterator[Tensor]:
    """Yield the logits `[S, vocab]` of each row of `passages`, `[B, S]`."""
    llama = _open(path, passages.shape[1], logits_all=True)
    for tokens in passages.tolist():
        llama.reset()
        llama.eval(tokens)
        yield torch.tensor(llama.scores[: len(tokens)])


class LlamaCpp:
    def __init__(self, path: Path, context: int, flash_attention: bool = False) -> None:
        self._llama = _open(path, context, flash_attn=flash_attention)
        self._vocab_size = self._llama.n_vocab()

    def feed(self, tokens: list[int], after: int) -> Tensor:
        """Continue from the first `after` cached tokens, and return the last logits."""
        self._llama.n_tokens = after
        self._llama.eval(tokens)
        return torch.from_numpy(
            numpy.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._llama.ctx, -1), (self._vocab_size,))
        )

    def decode(self, token: int, after: int, steps: int) -> None:
        for step in range(steps):
            token = int(self.feed([token], after + step).numpy().argmax())
