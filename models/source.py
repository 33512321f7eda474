"""Where a checkpoint's files are: a folder, or a model on the Hugging Face Hub."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download


class Source:
    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(name_or_folder, str | os.PathLike) or not os.fspath(name_or_folder):
            raise ValueError(f"expected a Hub name or a folder, got {name_or_folder!r}")
        self.name, self._revision = os.fspath(name_or_folder), revision
        folder = Path(self.name).expanduser()
        self._folder = folder if folder.is_dir() else None
        if folder.is_file():
            raise ValueError(f"{self.name} is a file; pass the folder that holds config.json and the weights")
        if self._folder is not None and revision is not None:
            raise ValueError(f"revision={revision!r} applies to a Hub name, but {self.name} is a folder")

    def fetch(self, files: Sequence[str]) -> Path:
        """The folder that holds those of `files` that exist, downloaded first if need be."""
        if self._folder is not None:
            return self._folder
        try:
            patterns = [glob.escape(file) for file in files]
            folder = Path(snapshot_download(self.name, revision=self._revision, allow_patterns=patterns))
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            cause = str(error).strip().split("\n")[0]
            raise OSError(
                f"{self.name!r} is not a folder, and fetching it from the Hub failed: {cause}"
            ) from error
        return folder
