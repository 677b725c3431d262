"""A plain model, handed to the engine as a sealed one is: in memory, with the same digest."""

from collections.abc import Callable, Mapping
from pathlib import Path

from sealgate.errors import InputError
from sealgate.sealed.layout import SEALED_SUFFIX
from sealgate.sealed.loaded import UnsealedModel
from sealgate.sealed.memory import check_memory
from sealgate.sealed.plain import copy_plain, list_plain, unhashed

_CONFIG_AND_TOKENIZER = (".json", ".jinja", ".model", ".tiktoken", ".txt")


class PlainModel:
    """Creating one checks the folder and reads no weights."""

    def __init__(self, folder: Path, *, dummy_weights: bool) -> None:
        self._folder, self._dummy_weights = folder, dummy_weights
        self._loaded = UnsealedModel({})
        if any(folder.glob(f"*{SEALED_SUFFIX}")):
            raise InputError(
                f"{folder} is a sealed model, and a baseline has no key",
                next_step="Name the plain model, or its config and tokenizer with --dummy-weights.",
            )
        self._listed = unhashed(_without_weights(folder)) if dummy_weights else list_plain(folder)
        check_memory(self._listed)

    @property
    def descriptors(self) -> Mapping[str, int]:
        return self._loaded.descriptors

    def load(self, keep_going: Callable[[], None]) -> str:
        """Fills `descriptors`. Returns the model's digest, which is empty for dummy weights."""
        self._loaded, manifest = copy_plain(self._folder, self._listed, lambda done, total: keep_going())
        return "" if self._dummy_weights else manifest.digest

    def close(self) -> None:
        self._loaded.close()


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
