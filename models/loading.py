"""`load`: builds a decoder without memory, then gives it the checkpoint's tensors."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from layers import AscendRotaryEmbedding, TorchairRotaryEmbedding, backends, checks
from layers.rotary.table import RotaryBase
from models import checkpoint, deepseek, parallel, qwen
from models.config import read_config, read_stop_tokens
from models.decoder import CausalLM, Options
from models.devices import available_device
from models.source import Source

BUILDERS: dict[str, Callable[[Any, Options], CausalLM]] = {
    **dict.fromkeys(qwen.FAMILIES, qwen.build),
    "deepseek_v2": deepseek.build,
    "deepseek_v3": deepseek.build,
}
ROTARIES: dict[str, type[RotaryBase]] = {"ascend": AscendRotaryEmbedding, "torchair": TorchairRotaryEmbedding}
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ROUTER_TENSORS = (".gate.weight", ".gate.e_score_correction_bias")  # rounding them would change the choice


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: str | torch.device | None = None,
    backend: str | None = None,
    rotary: str = "ascend",
    rope_scaling: Mapping[str, Any] | None = None,
    window: int | None = None,
    keep_first: int = 0,
    revision: str | None = None,
    device_mesh: DeviceMesh | None = None,
) -> CausalLM:
    """A decoder in eval mode with frozen weights, from a Hub name or a folder of safetensors.

    Args:
        dtype: Of weights and activations. With None, weights stay as stored and memory-mapped, and
            activations on a CPU are float32.
        device: Defaults to the CPU, or to the mesh's device. "meta" builds the model and reads no weights.
        backend: Of every layer. The default follows the device.
        rotary: "ascend" for `AscendRotaryEmbedding`, "torchair" for `TorchairRotaryEmbedding`.
        rope_scaling: A rule in the form of `rope_parameters`, in place of the checkpoint's.
        window: A window for every layer that has no shorter one.
        keep_first: Tokens that windowed layers keep, and see as if they stood just before the window.
        revision: A branch, tag or commit on the Hub.
        device_mesh: A one-dimensional mesh to shard heads, MLPs and experts over.
    """
    checks.one_of("dtype", dtype, (None, *checks.FLOAT_DTYPES))
    checks.one_of("rotary", rotary, ROTARIES)
    window = None if window is None else checks.integer("window", window)
    options = Options(
        ROTARIES[rotary], backends.check_name(backend), window, checks.integer("keep_first", keep_first, 0)
    )
    target = available_device(parallel.device_of(device_mesh, device))

    source = Source(name_or_folder, revision)
    folder = source.fetch(["config.json", "generation_config.json"])
    config = read_config(folder, BUILDERS, rope_scaling)
    try:
        with torch.device("meta"):
            model = BUILDERS[config.model_type](config, options)
    except TypeError as error:  # transformers lets most settings be null
        unset = ", ".join(name for name, value in vars(config).items() if value is None and name[0] != "_")
        raise ValueError(f"config.json leaves a needed setting null, among {unset}: {error}") from error
    if keep_first and not any(model.model.windows):
        raise ValueError(f"keep_first={keep_first} needs a window, but no layer has one; pass window= too")
    model.stop_token_ids = read_stop_tokens(folder, config)
    model.model.float32_on_cpu = dtype is None
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    cuts = {} if device_mesh is None else parallel.shard(model, device_mesh)

    if target.type != "meta":
        block = checkpoint.fp8_block_size(config)
        tensors = checkpoint.read_tensors(source)
        _settle_tie(model, tensors)
        _check_tensors(tensors, shapes, config)
        _assign(model, tensors, cuts, block, dtype, target)
        model.model.rotary_emb.to_empty(device=target)
    elif dtype is not None:
        model.to(dtype)
    return model.eval().requires_grad_(False)


def _settle_tie(model: CausalLM, tensors: dict[str, Tensor]) -> None:
    """A tied checkpoint may store either matrix. Two that differ stay apart, as in transformers."""
    if not model.config.tie_word_embeddings:
        return
    stored = [tensors[name] for name in (_EMBEDDING, _HEAD) if name in tensors]
    if len(stored) == 2 and not torch.equal(*stored):
        model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight))
    elif stored:
        tensors[_EMBEDDING] = tensors[_HEAD] = stored[0]


def _check_tensors(tensors: dict[str, Tensor], shapes: dict[str, torch.Size], config: Any) -> None:
    if missing := [name for name in shapes if name not in tensors]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ValueError(f"the checkpoint lacks the tensor {missing[0]}{more}")
    for name, tensor in tensors.items():
        if name in shapes:
            if tensor.shape != shapes[name]:
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}, but the config needs {list(shapes[name])}"
                )
            continue
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        if layer is None or tensor.numel() == 0 or name.removesuffix(checkpoint.SCALE) in shapes:
            continue
        prediction_layer = config.model_type == "deepseek_v3" and int(layer[1]) >= config.num_hidden_layers
        if not prediction_layer and not name.endswith(".inv_freq"):  # which old checkpoints stored
            raise ValueError(
                f"the checkpoint has the tensor {name}, which a model of this config would not use"
            )


def _assign(
    model: CausalLM,
    tensors: dict[str, Tensor],
    cuts: dict[str, parallel.Cut],
    block: tuple[int, int] | None,
    dtype: torch.dtype | None,
    device: torch.device,
) -> None:
    """One tensor at a time, so that a conversion never holds a second copy of the weights."""
    loaded: dict[Tensor, Tensor] = {}  # by placeholder, so that tied weights stay one
    dequantized_dtype = dtype or tensors[_EMBEDDING].dtype
    for name, placeholder in model.state_dict(keep_vars=True).items():
        if placeholder not in loaded:
            stored = tensor = tensors[name]
            wanted = stored.dtype if dtype is None or name.endswith(_ROUTER_TENSORS) else dtype
            if stored.dtype not in checks.FLOAT_DTYPES:
                tensor = checkpoint.dequantize(name, stored, tensors.get(name + checkpoint.SCALE), block)
                wanted = dequantized_dtype
            if name in cuts:
                tensor = cuts[name](tensor)
            tensor = tensor.to(device, wanted)
            is_parameter = isinstance(placeholder, nn.Parameter)
            loaded[placeholder] = nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, loaded[placeholder])
