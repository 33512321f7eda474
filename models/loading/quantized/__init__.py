"""Reads published quantized formats. The config names the reader, and the tensors its matrices."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._support import checks
from models.loading.config import GPTQ_CONFIG, read_json
from models.loading.key_mapping import EMBEDDING, HEAD
from models.loading.layouts import TABLE
from models.loading.quantized.awq import AWQReader
from models.loading.quantized.compressed_tensors import CompressedReader
from models.loading.quantized.fp8 import FP8Reader
from models.loading.quantized.gptq import GPTQReader
from models.loading.quantized.stored_matrix import FP8, Parts, Reader, Unpack
from models.loading.safetensors_io import listed_names
from models.loading.source import Source

_READERS: dict[str, Callable[..., Reader]] = {
    "fp8": FP8Reader,
    "gptq": GPTQReader,
    "awq": AWQReader,
    "compressed-tensors": CompressedReader,
}
SETTINGS_FILES = {GPTQ_CONFIG: "gptq", "quant_config.json": "awq"}  # and the method, if they name none
# How the makers' kernels round activations and caches. Ours do not round them so.
_ACTIVATION_SCALES = re.compile(
    r".+(\.(input|output|q|k|v|kv|prob)_(scale|global_scale|zero_point)|[._]activation_scale)"
)


class Packed(NamedTuple):
    """Stands for a quantized matrix whose parts fit together, and whose codes are not read yet."""

    shape: torch.Size
    dtype: torch.dtype  # that of the checkpoint's other weights
    unpack: Unpack


def declared_reader(config: Any, source: Source) -> Reader | None:
    """Build the config's reader, or refuse an unsupported scheme. No weights are fetched.

    The settings of bitsandbytes are removed from `config`, since they pass only beside float weights.
    """
    settings = getattr(config, "quantization_config", None)
    if settings is None:
        return None
    if is_bitsandbytes(settings):  # merging an adapter expands the weights, and leaves these settings behind
        _refuse_bitsandbytes(listed_names(source))
        del config.quantization_config
        return None
    if isinstance(settings, dict) and "quant_method" not in settings and hasattr(config, "quantization"):
        settings = {"quant_method": "mlx"}
    return _reader(settings, _own_files(source) if _method(settings) in SETTINGS_FILES.values() else [])


def is_bitsandbytes(settings: object) -> bool:
    if not isinstance(settings, dict):
        return False
    if "quant_method" not in settings:  # as in its first configs
        return "load_in_8bit" in settings
    return settings["quant_method"] == "bitsandbytes"


def _refuse_bitsandbytes(names: Iterable[str]) -> None:
    if part := next((name for name in names if name.endswith((".absmax", ".SCB"))), None):
        raise ValueError(
            f"the checkpoint is quantized with 'bitsandbytes' (it has {part}), which is not supported; "
            "load the model that it was made from, with quantize= and any adapter="
        )


def _method(settings: object) -> str:
    if not isinstance(settings, dict):
        raise ValueError(f"quantization_config must be a JSON object, got {settings!r}")
    method = str(settings.get("quant_method")).lower()
    if method not in _READERS:
        raise ValueError(
            f"the checkpoint is quantized with {settings.get('quant_method') or settings!r}; "
            f"only {', '.join(map(repr, _READERS))} are supported"
        )
    return method


def _own_files(source: Source) -> list[dict[str, Any]]:
    """The makers of GPTQ and AWQ also save their settings beside the config, and at first only there."""
    folder = source.fetch(list(SETTINGS_FILES))
    found = {folder / file: method for file, method in SETTINGS_FILES.items() if (folder / file).is_file()}
    return [{"quant_method": method, **read_json(path)} for path, method in found.items()]


def _reader(settings: dict[str, Any], others: list[dict[str, Any]]) -> Reader:
    method = _method(settings)
    return _READERS[method](settings, *(other for other in others if other["quant_method"] == method))


def _undeclared_reader(tensors: dict[str, Tensor], config: Any, source: Source) -> Reader | None:
    """Settings in their older places count only if a tensor needs them: dequantizers leave them behind."""
    _refuse_bitsandbytes(tensors)
    for name, tensor in list(tensors.items()):
        if name + "_scale_inv" in tensors and tensor.dtype in checks.FLOAT_DTYPES:
            del tensors[name + "_scale_inv"]
        elif name.endswith((".qweight", ".weight_packed")) or (
            tensor.dtype in (FP8, torch.int8) and name.endswith(".weight")
        ):
            older = getattr(config, "compression_config", None) or next(iter(_own_files(source)), None)
            if older is None:
                raise ValueError(
                    f"{name} is stored as {tensor.dtype}, but the config has no quantization_config"
                )
            return _reader(older, [])
    return None


def _take_fp8_tables(tensors: dict[str, Tensor], shapes: Mapping[str, torch.Size]) -> dict[str, Unpack]:
    """Take the n-gram shards that share one scale. They have this form whatever the config declares."""
    shards, scales = {}, set()
    for name in filter(tensors.__contains__, shapes):
        table = TABLE.fullmatch(name)
        if table and tensors[name].dtype == FP8 and (scale := f"{table[1]}.weight_scale") in tensors:
            if tensors[scale].numel() != 1:
                raise ValueError(
                    f"{scale} must be one scale for all shards, got {list(tensors[scale].shape)}"
                )
            parts = Parts({name: tensors.pop(name), f"{name}_scale": tensors[scale]}, name, shapes[name])
            if unpack := FP8Reader({}).take(parts):
                shards[name] = unpack
            scales.add(scale)
    for scale in scales:
        del tensors[scale]
    return shards


def gathered(
    stored: Mapping[str, Tensor], shapes: Mapping[str, torch.Size], reader: Reader | None, config: Any,
    source: Source,
) -> dict[str, Tensor | Packed]:  # fmt: skip
    """Return `stored`, with one `Packed` in place of the parts of each quantized matrix."""
    tensors = dict(stored)
    dtypes = getattr(tensors.get(EMBEDDING), "dtype", None), config.dtype, torch.float32
    dtype = next(dtype for dtype in dtypes if dtype in checks.FLOAT_DTYPES)
    matrices: dict[str, Tensor | Packed] = {
        name: Packed(shapes[name], dtype, unpack)
        for name, unpack in _take_fp8_tables(tensors, shapes).items()
    }
    reader = reader or _undeclared_reader(tensors, config, source)
    if reader is None:
        return matrices | tensors
    if config.tie_word_embeddings and EMBEDDING in tensors and not {HEAD, f"{HEAD}_packed"} & set(tensors):
        # A head that shares the embedding's codes has copies of its other parts, for transformers.
        tensors = {name: x for name, x in tensors.items() if not name.startswith(f"{HEAD}_")}
    for name, shape in shapes.items():
        if len(shape) == 2 and (unpack := reader.take(Parts(tensors, name, shape))):
            if name in tensors:
                raise ValueError(f"the checkpoint has both {name} and a quantized form of it")
            matrices[name] = Packed(shape, dtype, unpack)
    return matrices | {name: x for name, x in tensors.items() if not _ACTIVATION_SCALES.fullmatch(name)}
