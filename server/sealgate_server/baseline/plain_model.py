"""A plain model, handed to the engine as a sealed one is: in memory, with the same digest."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from sealgate.errors import InputError, SealgateError, printable
from sealgate.sealed import memfd
from sealgate.sealed.layout import SEALED_SUFFIX
from sealgate.sealed.manifest import Manifest, ModelFile
from sealgate.sealed.memory import check_memory
from sealgate.sealed.source import check_contents, list_source
from sealgate.sealed.workers import Advance, default_threads, for_each_file

_BLOCK_BYTES = 1 << 20
_CONFIG_AND_TOKENIZER = (".json", ".jinja", ".model", ".tiktoken", ".txt")


class PlainModel:
    """Creating one checks the folder and reads no weights."""

    def __init__(self, folder: Path, *, dummy_weights: bool) -> None:
        self._folder, self._dummy_weights = folder, dummy_weights
        self.descriptors: dict[str, int] = {}
        if any(folder.glob(f"*{SEALED_SUFFIX}")):
            raise InputError(
                f"{folder} is a sealed model, and a baseline has no key",
                next_step="Name the plain model, or its config and tokenizer with --dummy-weights.",
            )
        sizes = _without_weights(folder) if dummy_weights else _with_weights(folder)
        self._files = tuple(ModelFile(path=path, size=size, sha256=bytes(32)) for path, size in sizes.items())
        check_memory(Manifest(self._files))

    def load(self, keep_going: Callable[[], None]) -> str:
        """Fills `descriptors`. Returns the model's digest, which is empty for dummy weights."""
        memfd.reserve(len(self._files) + default_threads())
        for file in self._files:
            self.descriptors[file.path] = memfd.create()
        files = for_each_file(self._files, self._copy, progress=lambda done, total: keep_going())
        return "" if self._dummy_weights else Manifest(tuple(files)).digest

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.popitem()[1])

    def _copy(self, file: ModelFile, advance: Advance) -> ModelFile:
        sha256, descriptor = hashlib.sha256(), self.descriptors[file.path]
        try:
            with (self._folder / file.path).open("rb") as source:
                while block := source.read(_BLOCK_BYTES):
                    sha256.update(block)
                    memfd.write_all(descriptor, memoryview(block))
                    advance(len(block))
            memfd.freeze(descriptor)
        except OSError as error:
            raise SealgateError(f"cannot load {printable(file.path)}: {error.strerror}") from None
        return file.model_copy(update={"sha256": sha256.digest()})


def _with_weights(folder: Path) -> dict[str, int]:
    source = list_source(folder)
    check_contents(folder, source)
    return {file.path: file.size for file in source.files}


def _without_weights(folder: Path) -> dict[str, int]:
    sizes = {
        path.name: path.stat().st_size
        for path in folder.glob("[!.]*")
        if path.suffix in _CONFIG_AND_TOKENIZER and not path.name.endswith(".index.json") and path.is_file()
    }
    if "config.json" not in sizes:
        raise InputError(
            f"{folder} has no config.json", next_step="Dummy weights need the model's config and tokenizer."
        )
    return sizes
