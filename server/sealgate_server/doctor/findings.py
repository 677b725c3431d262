"""What a check is given, and what it finds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from sealgate.collect import Hardware, LocalHardware
from sealgate.errors import Failure, Refusal, SealgateError, refusal
from sealgate.sealed import Manifest, read_manifest
from sealgate.sealed.plain import list_plain, unhashed
from sealgate_server.boot.models import plain_folder, sealed_place
from sealgate_server.config.hardware import HardwareConfig
from sealgate_server.config.model import HubModel
from sealgate_server.config.server import ServerConfig
from sealgate_server.serve import hardware_for

Status = Literal["ok", "warning", "problem", "skipped"]


class Skipped(Exception):
    """The check has nothing to look at. The message says why."""


@dataclass(frozen=True)
class Subject:
    path: Path | None = None
    config: ServerConfig | None = None

    @property
    def server(self) -> ServerConfig:
        """For the checks that mean nothing without a config."""
        if self.config is None:
            raise Skipped("needs a valid config" if self.path else "needs --config")
        return self.config

    @cached_property
    def files(self) -> Manifest | SealgateError:
        """Asked for once, as a store that is down takes a while to say so. A plain model is not hashed."""
        server = self.server
        try:
            if isinstance(server.model, HubModel):
                from sealgate_server.hub import list_model

                return unhashed(list_model(server.model.repo, server.model.commit)[1])
            return list_plain(plain_folder(server)) if server.public else read_manifest(sealed_place(server))
        except SealgateError as error:
            return error

    @property
    def hardware(self) -> Hardware:
        if self.path is None:
            return LocalHardware(**dict(HardwareConfig()))
        return hardware_for(self.server)


@dataclass(frozen=True)
class Finding:
    status: Status
    message: str
    next_step: str = ""
    id: str | None = None  # that of the Check, where the server or the broker would report one
    exit_code: int = 0


Probe = Callable[[Subject], Iterator[Finding]]


def ok(message: str) -> Finding:
    return Finding("ok", message)


def warning(message: str, next_step: str) -> Finding:
    return Finding("warning", message, next_step)


def failed(failure: Failure) -> Finding:
    message = f"{failure.message} (expected {failure.expected}; observed {failure.observed})"
    return Finding("problem", message, failure.next_step, failure.id, refusal([failure]).exit_code)


def problems(error: SealgateError) -> list[Finding]:
    if isinstance(error, Refusal):
        return [failed(failure) for failure in error.failures]
    return [Finding("problem", str(error), error.next_step, exit_code=error.exit_code)]
