"""A TOML file that is read again at each use, so that edits need no restart."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel

from sealgate.documents.files import read_text
from sealgate.documents.parsing import parse_toml
from sealgate.errors import InputError
from sealgate_server.process import error_fields

_Model = TypeVar("_Model", bound=BaseModel)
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
        self.problem: str | None = None

    def current(self) -> Version[_Model]:
        """What the file says now, or InputError."""
        version = self._last_good
        try:
            text = read_text(self._path)
            if text != version.text:
                version = self._last_good = Version(text, parse_toml(self._model, text, self._path))
                _log.info("file reloaded", extra={"fields": {"file": self._path}})
        except InputError as error:
            if self.problem != str(error):
                _log.error("file not loaded", extra={"fields": error_fields(error)})
            self.problem = str(error)
            raise
        self.problem = None
        return version

    def last_good(self) -> Version[_Model]:
        try:
            return self.current()
        except InputError:
            return self._last_good
