"""A TOML file that is read again at each use, so that edits need no restart."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel

from sealgate.documents.files import read_text
from sealgate.documents.parsing import parse_toml
from sealgate.errors import InputError
from sealgate_server.process import error_fields

_Model = TypeVar("_Model", bound=BaseModel)
_NO_ENTRIES = "version = 1\n"
_log = logging.getLogger("sealgate.broker")


@dataclass(frozen=True)
class Version(Generic[_Model]):
    text: str
    value: _Model


class LiveFile(Generic[_Model]):
    def __init__(self, model: type[_Model], path: Path) -> None:
        self._model, self._path = model, path
        text = read_text(path)
        self._last_good = Version(text, parse_toml(model, text, path))
        self._problem: str | None = None

    def is_broken(self) -> bool:
        return self._problem is not None

    def current(self) -> Version[_Model]:
        """What the file says now, or InputError."""
        version = self._last_good
        try:
            text = read_text(self._path)
            if text != version.text:
                version = self._last_good = Version(text, parse_toml(self._model, text, self._path))
                _log.info("file reloaded", extra={"fields": {"file": self._path}})
        except InputError as error:
            if self._problem != str(error):
                _log.error("file not loaded", extra={"fields": error_fields(error)})
            self._problem = str(error)
            raise
        self._problem = None
        return version

    def last_good(self) -> Version[_Model]:
        """A typing error changes nothing, but a file that is emptied or removed allows nothing."""
        try:
            return self.current()
        except InputError:
            if self._is_emptied():
                self._last_good = Version(_NO_ENTRIES, parse_toml(self._model, _NO_ENTRIES, self._path))
            return self._last_good

    def _is_emptied(self) -> bool:
        try:
            return all(line.strip()[:1] in ("", "#") for line in read_text(self._path).splitlines())
        except InputError:
            return not os.path.exists(self._path)  # noqa: PTH110 (Path's own raises on a closed folder)
