"""Gathers the `Sampler`'s arguments from the flags and, with `--sample`, from the checkpoint."""

import argparse
from collections.abc import Callable, Mapping
from typing import Any

from layers._support import checks

_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Settings of other samplers, each with the value that switches it off.
_UNSUPPORTED: dict[str, object] = {
    "typical_p": 1, "top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0, "num_beams": 1,
    "no_repeat_ngram_size": 0, "presence_penalty": 0, "frequency_penalty": 0, "suppress_tokens": [],
    "bad_words_ids": [],
}  # fmt: skip


def sampling_settings(
    arguments: argparse.Namespace, stored: Mapping[str, Any], note: Callable[[str], None]
) -> dict[str, Any]:
    """A flag overrides what is `stored` in the generation config."""
    flags = {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}
    if not arguments.sample:
        if "temperature" not in flags and flags.keys() & {"top_k", "top_p", "min_p"}:
            note("--top-k, --top-p and --min-p have no effect without --temperature or --sample")
        return flags
    own = {name: stored[name] for name in _SETTINGS if stored.get(name) is not None}
    if own.get("top_k") in (0, -1):  # how transformers and vLLM switch it off
        del own["top_k"]
    for name, value in own.items():
        checks.positive(f"{name} in generation_config.json", value, or_zero=name in ("temperature", "min_p"))
    if not own and "temperature" not in flags:
        note("the checkpoint has no sampling settings, so --sample uses a temperature of 1")
    if left := [name for name, off in _UNSUPPORTED.items() if stored.get(name) not in (None, off)]:
        note(f"--sample leaves out the checkpoint's {', '.join(left)}")
    return {"temperature": 1.0, **own, **flags}
