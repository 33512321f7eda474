"""Replaces the checkpoint in a folder so that a failure or a Ctrl-C leaves the old one whole."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from models.loading.config import CONFIG, GENERATION_CONFIG
from models.loading.lora import FILES as ADAPTER_FILES
from models.loading.quantized import SETTINGS_FILES
from models.loading.safetensors_io import INDEX
from models.loading.source import first_of, is_in_hub_cache

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_DOCUMENTS = (CONFIG, GENERATION_CONFIG, INDEX, *SETTINGS_FILES)


def checked_folder(name: object, skipped: frozenset[str]) -> Path:
    """Refuse a folder in which a save would destroy, or be changed by, something that it does not write."""
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise ValueError(f"folder must be a path, got {name!r}")
    folder = Path(name).expanduser()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file; expected a folder to save into")
    if is_in_hub_cache(folder):
        raise ValueError(
            f"{folder} is in the Hub's cache, whose files must not change; save to another folder"
        )
    if found := [file for file in (*ADAPTER_FILES, "adapter_model.bin") if (folder / file).exists()]:
        raise ValueError(
            f"{folder} holds an adapter ({found[0]}), which transformers would apply to the saved weights; "
            "move it, or save to another folder"
        )
    for path in folder.glob("*.safetensors") if skipped else ():
        with contextlib.suppress(SafetensorError), safe_open(path, framework="pt") as file:
            if lost := sorted(skipped.intersection(file.keys())):
                raise ValueError(
                    f"saving over {folder} would lose {first_of(lost)}, which load skipped; "
                    "save to another folder"
                )
    return folder


def replace_checkpoint(folder: Path, write: Callable[[Path], None]) -> None:
    """Let `write` fill a hidden subfolder, and then exchange its files for the old checkpoint's.

    No old file is written to, so weights that are mapped from one stay valid.
    """
    staging = folder / f".saving-{uuid.uuid4().hex[:8]}"
    new, old = staging / "new", staging / "old"
    arriving: list[str] = []
    try:
        new.mkdir(parents=True)
        old.mkdir()
        write(new)
        for path in new.iterdir():
            shutil.copymode(new / CONFIG, path)  # safetensors may make a file that only its owner can read
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        # The config leaves first and comes last, so a killed process leaves no mixture that would load.
        for path in sorted(folder.iterdir(), key=lambda path: path.name != CONFIG):
            if (path.name in _DOCUMENTS or _WEIGHTS.fullmatch(path.name)) and not path.is_dir():
                path.rename(old / path.name)
        arriving = sorted((path.name for path in new.iterdir()), key=lambda name: name == CONFIG)
        for name in arriving:
            (new / name).rename(folder / name)
    except BaseException:
        # If this fails too, the old files stay in the subfolder.
        for name in reversed(arriving):
            if not (new / name).exists():
                (folder / name).unlink()
        for path in sorted(old.glob("*"), key=lambda path: path.name == CONFIG):
            path.rename(folder / path.name)
        shutil.rmtree(staging, ignore_errors=True)
        raise
    shutil.rmtree(staging, ignore_errors=True)
