"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import contextlib
import glob
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import constants, list_repo_files, snapshot_download

_USE_SAFETENSORS = "use the safetensors checkpoint that it was made from"
_GGUF = f"GGUF, the format of llama.cpp, is not read: {_USE_SAFETENSORS} (the base model on its model card)"
# What people bring in place of a checkpoint, by the ends of the files' names. The first fit is reported.
_ADVICE = {
    (".gguf",): _GGUF,
    ("/config.json", "/adapter_config.json"): "pass the subfolder that holds the checkpoint",
    (".safetensors",): "expected config.json with model.safetensors, or with shards and their index",
    (".bin", ".pt", ".pth", ".ckpt"): "pickled weights are never read, so convert them to safetensors",
    (".onnx", ".h5", ".msgpack", ".npz"): f"that format is not read: {_USE_SAFETENSORS}",
}


class Source:
    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(name_or_folder, str | os.PathLike) or not os.fspath(name_or_folder):
            raise ValueError(f"expected a Hub name or a folder, got {name_or_folder!r}")
        self.name, self.revision = os.fspath(name_or_folder), revision
        folder = Path(self.name).expanduser()
        self._folder = folder if folder.is_dir() else None
        self.is_folder = self._folder is not None
        self.location = str(folder) if self.is_folder else self.name  # for transformers, which expands no ~
        if not self.is_folder and _is_gguf(folder):
            raise ValueError(f"cannot load {self.name}; {_GGUF}")
        if folder.is_file():
            raise ValueError(f"{self.name} is a file; pass the folder that holds config.json and the weights")
        if self._folder is not None and revision is not None:
            raise ValueError(f"revision={revision!r} applies to a Hub name, but {self.name} is a folder")

    def fetch(self, files: Sequence[str]) -> Path:
        """Return the folder that holds those of `files` that exist, downloaded first if need be."""
        if self._folder is not None:
            return self._folder
        try:
            patterns = [glob.escape(file) for file in files]
            folder = Path(snapshot_download(self.name, revision=self.revision, allow_patterns=patterns))
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            cause = str(error).strip().split("\n")[0]
            raise OSError(
                f"{self.name!r} is not a folder, and fetching it from the Hub failed: {cause}"
            ) from error
        return folder

    def is_same_as(self, other: "Source") -> bool:
        """Say whether both name one folder, or one model on the Hub at any revision."""
        if self._folder is None or not other.is_folder:
            return self.name == other.name
        return self._folder.samefile(other.location)

    def may_be_overwritten(self) -> bool:
        """Say whether a save may change the files. The Hub's cache names each by content, and keeps it."""
        return self._folder is not None and not is_in_hub_cache(self._folder)

    def holds_any(self, files: Sequence[str]) -> bool:
        """Say whether one of `files` exists. None of them is downloaded."""
        folder = self.fetch(["config.json"])
        is_here = any((folder / file).is_file() for file in files)
        if is_here or self.is_folder:
            return is_here
        if not (listed := self._files()):
            raise OSError(f"the Hub did not list the files of {self.name!r}, which may include {files[0]}")
        return not set(files).isdisjoint(listed)

    def lists_none_of(self, files: Sequence[str]) -> bool:
        """Say whether all of `files` are known to be absent. A Hub that lists none may still serve them."""
        listed = self._files()
        return bool(listed) and set(files).isdisjoint(listed)

    def instead(self) -> str:
        """End a message about a missing file with what there is in its place, and what to do about it."""
        files = sorted(self._files())
        for endings, advice in _ADVICE.items():
            if found := [file for file in files if file.lower().endswith(endings)]:
                return f", but there is {first_of(found)}; {advice}"
        return ""

    def _files(self) -> list[str]:
        with contextlib.suppress(Exception):  # offline, the Hub lists nothing
            if self._folder is None:
                return list_repo_files(self.name, revision=self.revision)
            paths = itertools.chain(self._folder.glob("*"), self._folder.glob("*/*"))
            return [path.relative_to(self._folder).as_posix() for path in itertools.islice(paths, 10_000)]
        return []


def is_in_hub_cache(folder: Path) -> bool:
    return folder.resolve().is_relative_to(Path(constants.HF_HUB_CACHE).resolve())


def first_of(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix, and llama.cpp spells a Hub name as `owner/model-GGUF:Q4_K_M`."""
    if not path.is_file():
        return path.suffix.lower() == ".gguf" or "gguf:" in path.name.lower()
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"
