"""Works out what the tensors of a LoRA adapter, as PEFT saves them, do to each weight of its base."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._support import checks
from layers.quantization.quantize import selected
from layers.quantization.tensor import expanded
from models.loading import key_mapping, layouts
from models.loading.key_mapping import EMBEDDING, HEAD
from models.loading.quantized import Packed
from models.loading.safetensors_io import per_expert

SETTINGS = "adapter_config.json"
# PEFT nests one wrapper for each adapted parameter of a module, and the inner one is the `base_layer`.
_PART = re.compile(
    r"(?P<module>.+?)(?P<nesting>\.base_layer)?"
    r"\.(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)(\.default)?(\.weight)?"
)
_PEFT_WRAPPERS = re.compile(
    r"^(.*\.)?base_model\.model\.|(?<=\.)(base_layer\.(?!lora_)|token_adapter\.|modules_to_save\.(default\.)?)"
)
_ROW_PER_TOKEN = EMBEDDING, HEAD, ".tid2eid"  # DeepSeek-V4's first layers route by the token's id
_TRANSPOSING_RELEASES = re.compile(r"0\.(18\.|19\.0)")  # these took a stack of experts for [E, in, out]


class LowRank(NamedTuple):
    """Adds `scale * left @ right`, from `[rows, rank]` and `[rank, columns]`.

    DoRA then rescales the sum to the norms in `magnitude`, which lie along `axis`.
    """

    left: Tensor
    right: Tensor
    scale: float
    magnitude: Tensor | None = None
    axis: int = 1

    def applied_to(self, weight: Tensor) -> Tensor:
        wide = torch.promote_types(weight.dtype, torch.float32)
        total = torch.addmm(expanded(weight, wide), self.left.to(wide), self.right.to(wide), alpha=self.scale)
        if self.magnitude is None:
            return total
        return total.mul_((self.magnitude.to(wide) / total.norm(dim=self.axis)).unsqueeze(self.axis))


class TokenRows(NamedTuple):
    """Replaces the rows of the tokens that were trained."""

    tokens: Tensor
    rows: Tensor

    def applied_to(self, weight: Tensor) -> Tensor:
        wide = torch.promote_types(weight.dtype, torch.float32)
        return expanded(weight, wide).index_copy(0, self.tokens, self.rows.to(wide))


Update = LowRank | TokenRows


class AdapterWeights:
    """Sorts an adapter's tensors into those that it stores whole, and the parts of each module's update.

    Attributes:
        vocab_size: That of the model which was trained, which may differ from its base's.
    """

    def __init__(
        self, stored: Mapping[str, Tensor], settings: Mapping[str, Any], base: str,
        shapes: Mapping[str, torch.Size], config: Any,
    ) -> None:  # fmt: skip
        self._settings, self._base, self._config = settings, base, config
        stored = {
            _PEFT_WRAPPERS.sub("", key_mapping.unwrapped(name)): tensor
            for name, tensor in stored.items()
            if ".original_module." not in name  # the frozen twin of a module that was trained whole
        }
        stored = layouts.with_separate_experts(stored, config)
        self._whole: dict[str, Tensor] = {}
        self._parts: dict[tuple[str, str, bool], dict[str, Tensor]] = {}
        for name, origin in key_mapping.stored_names(stored, shapes, config).items():
            if name in shapes:
                self._whole[name] = stored[origin]
            elif (ours := _PART.fullmatch(name)) and (theirs := _PART.fullmatch(origin)):
                key = ours["module"], theirs["module"], bool(ours["nesting"])
                self._parts.setdefault(key, {})[ours["part"]] = stored[origin]
            else:
                raise self._misfit(name)
        if not self._parts:
            raise ValueError("the adapter holds no LoRA matrices")
        tables = [self._whole[name] for name in (EMBEDDING, HEAD) if name in self._whole]
        rows = next((len(table) for table in tables if table.dim() == 2), config.vocab_size)
        self.vocab_size = checks.integer("the size of the adapter's vocabulary", rows)

    def replace_in(self, tensors: dict[str, Tensor | Packed]) -> None:
        """Put what the adapter stores whole into the base's `tensors`, and resize their vocabulary."""
        # Copies, or the next save of the adapter would change the model.
        whole = {name: tensor.clone() for name, tensor in self._whole.items()}
        trained_apart = tuple(self._settings.get("modules_to_save") or ())
        for name, other in ((EMBEDDING, HEAD), (HEAD, EMBEDDING)):
            is_shared = name in whole and not name.removesuffix(".weight").endswith(trained_apart)
            if self._config.tie_word_embeddings and is_shared:
                whole.setdefault(other, whole[name])
        tensors.update(whole)
        for name, table in tensors.items():
            if name.endswith(_ROW_PER_TOKEN) and table.shape[:1] != (self.vocab_size,):
                if name in whole or table.shape[:1] < (self.vocab_size,):
                    raise ValueError(
                        f"the adapter has {self.vocab_size:,} tokens, but {name} has the shape "
                        f"{list(table.shape)}; save the adapter with that module resized, "
                        "and in its modules_to_save"
                    )
                table = table.unpack() if isinstance(table, Packed) else table
                tensors[name] = selected(table, 0, torch.arange(self.vocab_size))  # as a resize cuts it

    def updates(self, shapes: Mapping[str, torch.Size]) -> dict[str, Update]:
        """Return each weight's update. `shapes` are those of the model with the adapter's vocabulary."""
        updates: dict[str, Update] = {}
        for (module, trained_as, _), parts in self._parts.items():
            if f"{module}.0.down_proj.weight" in shapes:
                updates |= self._of_experts(module, trained_as, parts, shapes)
                continue
            name, trained_as = self._target(module, trained_as, shapes)
            if len(shapes.get(name, ())) != 2:
                raise self._misfit(f"{module}.{next(iter(parts))}")
            read = self._token_rows if list(parts) == ["trainable_tokens_delta"] else self._low_rank
            updates[name] = read(trained_as, parts, shapes[name])
        if self._config.tie_word_embeddings and isinstance(rows := updates.get(EMBEDDING), TokenRows):
            if isinstance(updates.get(HEAD), LowRank):
                raise ValueError("the adapter has both LoRA and trainable_token_indices on a tied head")
            updates.setdefault(HEAD, rows)
        return updates

    def _misfit(self, name: str) -> ValueError:
        return ValueError(f"the adapter has the tensor {name}, which fits no weight of {self._base}")

    def _target(self, module: str, trained_as: str, shapes: Mapping[str, torch.Size]) -> tuple[str, str]:
        """Return our name for the adapted weight, and the one that PEFT matched its patterns against."""
        for target in self._settings.get("target_parameters") or ():
            parameter = target.rpartition(".")[2]
            if f".{trained_as}.{parameter}".endswith(f".{target}") and f"{module}.{parameter}" in shapes:
                return f"{module}.{parameter}", f"{trained_as}.{parameter}"
        return f"{module}.weight", trained_as

    def _low_rank(self, trained_as: str, parts: Mapping[str, Tensor], shape: torch.Size) -> LowRank:
        rank, scale = self._rank_and_scale(trained_as)
        # An embedding's table is the transpose of a linear layer's matrix.
        is_embedding = any("embedding" in part for part in parts)
        (outputs, inputs), stem = (shape[::-1], "lora_embedding") if is_embedding else (shape, "lora")
        needed = {f"{stem}_A": [rank, inputs], f"{stem}_B": [outputs, rank]}
        needed |= {"lora_magnitude_vector": [outputs]} if self._settings.get("use_dora") else {}
        self._check(trained_as, parts, needed)
        a, b, magnitude = parts[f"{stem}_A"], parts[f"{stem}_B"], parts.get("lora_magnitude_vector")
        return LowRank(a.T, b.T, scale, magnitude, 0) if is_embedding else LowRank(b, a, scale, magnitude)

    def _of_experts(
        self, module: str, trained_as: str, parts: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]
    ) -> dict[str, Update]:
        """Cut the update of a stack of experts into views for each. Only its sizes tell which stack it is."""
        count = next(i for i in range(len(shapes)) if f"{module}.{i}.down_proj.weight" not in shapes)
        hidden, inner = shapes[f"{module}.0.down_proj.weight"]
        a, b = (parts.get(part, torch.empty(0)) for part in ("lora_A", "lora_B"))
        sides = (*b.shape[:1], *a.shape[1:])
        is_down = sorted(sides) == sorted((hidden, inner))
        stack, shape = ("down_proj", (hidden, inner)) if is_down else ("gate_up_proj", (2 * inner, hidden))
        is_transposed = sides == shape[::-1] and (
            sides != shape or _TRANSPOSING_RELEASES.match(str(self._settings.get("peft_version")))
        )
        outputs, inputs = sides if is_transposed else shape
        rank, scale = self._rank_and_scale(f"{trained_as}.{stack}")
        needed = {"lora_A": [count * rank, inputs], "lora_B": [outputs, rank * count]}
        self._check(f"{trained_as}.{stack}", parts, needed)
        a, b = a.unflatten(0, (count, rank)), b.unflatten(1, (rank, count)).permute(2, 0, 1)
        lefts, rights = (a.mT, b.mT) if is_transposed else (b, a)
        return {
            name: LowRank(left, rights[int(name.split(".")[-3])], scale)
            for name, left in per_expert(f"{module}.{stack}", lefts).items()
        }

    def _token_rows(self, trained_as: str, parts: Mapping[str, Tensor], shape: torch.Size) -> TokenRows:
        tokens = self._settings.get("trainable_token_indices")
        if isinstance(tokens, dict):
            tokens = next((own for name, own in tokens.items() if trained_as.endswith(name)), None)
        setting = f"trainable_token_indices in {SETTINGS}"
        if not isinstance(tokens, list):
            raise ValueError(f"{setting} must list the tokens of {trained_as}, got {tokens!r}")
        tokens = [checks.integer(setting, token, 0, shape[0] - 1) for token in tokens]
        self._check(trained_as, parts, {"trainable_tokens_delta": [len(tokens), shape[1]]})
        return TokenRows(torch.tensor(tokens, dtype=torch.long), parts["trainable_tokens_delta"])

    def _check(self, trained_as: str, parts: Mapping[str, Tensor], needed: Mapping[str, list[int]]) -> None:
        if (found := {part: list(parts[part].shape) for part in sorted(parts)}) != needed:
            raise ValueError(
                f"the adapter's tensors for {trained_as} have the shapes {found}, "
                f"but its {SETTINGS} and {self._base} need {needed}"
            )

    def _rank_and_scale(self, trained_as: str) -> tuple[int, float]:
        rank = checks.integer(f"r in {SETTINGS}", self._setting("r", "rank_pattern", trained_as))
        alpha = self._setting("lora_alpha", "alpha_pattern", trained_as)
        alpha = checks.positive(f"lora_alpha in {SETTINGS}", alpha, or_zero=True)
        return rank, alpha / (rank**0.5 if self._settings.get("use_rslora") else rank)

    def _setting(self, name: str, exceptions: str, trained_as: str) -> Any:
        """The first pattern that matches the end of the name overrides the general value."""
        patterns = self._settings.get(exceptions) or {}
        try:
            for pattern, value in patterns.items():
                if re.fullmatch(rf"(.*\.)?({pattern})", trained_as):
                    return value
        except (AttributeError, re.error) as error:
            raise ValueError(
                f"{exceptions} in {SETTINGS} must map regular expressions to numbers, got {patterns!r}"
            ) from error
        return self._settings.get(name, 8)  # PEFT's default for both
