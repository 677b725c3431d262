"""The commands' changes to the broker's files."""

import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import tomlkit
from pydantic import BaseModel

from sealgate.documents.editing import append_table, folder_locked
from sealgate.documents.files import read_text, write_file
from sealgate.documents.parsing import parse_toml
from sealgate.errors import InputError

_Model = TypeVar("_Model", bound=BaseModel)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot change {path}: {error.strerror}",
            next_step="If it is on a read-only mount, make the change in the source of that mount.",
        ) from None


def add_entry(model: type[BaseModel], path: Path, array: str, table: Mapping[str, object]) -> None:
    with _writing(path):
        append_table(model, path, array, table)


def remove_entries(
    model: type[_Model], path: Path, array: str, choose: Callable[[_Model], list[int]]
) -> _Model:
    """Remove the `[[array]]` tables at the places that `choose` gives, and return what is left."""
    path = path.resolve()
    with _writing(path), folder_locked(path.parent):
        text = read_text(path)
        places = choose(parse_toml(model, text, path))
        document, expected = tomlkit.parse(text), tomllib.loads(text)
        for place in sorted(places, reverse=True):
            del document[array][place]
            del expected[array][place]
        if places and not expected[array]:
            del document[array]  # it would be written as `[]`, to which TOML can add no table
        text = tomlkit.dumps(document)
        left = parse_toml(model, text, path)
        if left != model.model_validate(expected):
            raise InputError(f"cannot remove the entry from {path} as it is laid out", next_step="Edit it.")
        write_file(path, text.encode(), like=path.stat())
    return left
