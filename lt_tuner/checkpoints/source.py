"""The files of a folder, or of a repository on the Hugging Face Hub."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import list_repo_files
from huggingface_hub.errors import HFValidationError

from lt_tuner.adapters.huggingface import cached_file
from lt_tuner.errors import InputError, first_line


class Origin(NamedTuple):
    """Where a model's files are."""

    name: str  # of a folder or a repository
    gguf_file: str | None
    revision: str | None


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None = None

    def find(self, file: str) -> Path | None:
        """Returns a file's path, after any download, or None if there is no such file."""
        with self._reaching():
            found = cached_file(self.name, file, revision=self.revision)
        return Path(found) if found else None

    def fetch(self, file: str) -> Path:
        if (found := self.find(file)) is None:
            raise InputError(f"{self.name} has no file {file!r}")
        return found

    def gguf_files(self) -> list[str]:
        with self._reaching():
            is_folder = Path(self.name).is_dir()
            names = os.listdir(self.name) if is_folder else list_repo_files(self.name, revision=self.revision)
        return sorted(name for name in names if name.lower().endswith(".gguf"))

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HFValidationError) as error:
            raise InputError(
                f"{self.name!r} is no file, folder or Hub repository that can be read: {first_line(error)}"
            ) from None
