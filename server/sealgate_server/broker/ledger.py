"""The broker's logs: one for each customer, with its servers' logs beside it."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sealgate.errors import Refusal
from sealgate.log.blobs import BlobStore
from sealgate.log.notes import Signer, VerifierKey
from sealgate.log.writer import LogCopy, LogWriter
from sealgate.protocol import binding
from sealgate.protocol.identity import parse_identity
from sealgate.protocol.messages import LogLines
from sealgate.protocol.records import (
    LOG_VERSION,
    SERVER_COPIES_FOLDER,
    BrokerOpened,
    Decision,
    broker_origin,
    server_origin,
)
from sealgate_server.process import error_fields

_MAX_OPEN_COPIES = 256
_log = logging.getLogger("sealgate.broker")


@dataclass(frozen=True)
class Witnessed:
    size: int = 0
    checkpoint: str | None = None


class Ledger:
    def __init__(self, log_dir: Path, replica: str, signer: Signer) -> None:
        self._folder, self._replica, self._signer = log_dir / replica, replica, signer
        self._logs: dict[str, LogWriter] = {}
        self._logs_lock = threading.Lock()
        self._copies: OrderedDict[Path, LogCopy] = OrderedDict()
        self._copies_lock = threading.Lock()

    def close(self) -> None:
        for log in (*self._logs.values(), *self._copies.values()):
            log.close()

    def open(self, customer: str, now: int) -> LogWriter:
        with self._logs_lock:
            if customer not in self._logs:
                origin = broker_origin(self._signer.verifier, self._replica, customer)
                self._logs[customer] = LogWriter(self._folder / customer, origin, self._signer)
            log = self._logs[customer]
            if log.size == 0:
                first = BrokerOpened(
                    time=now,
                    version=LOG_VERSION,
                    key=str(self._signer.verifier),
                    replica=self._replica,
                    customer=customer,
                )
                log.append(first.log_fields())
            return log

    def store(self, customer: str, parts: Mapping[str, bytes]) -> dict[str, str]:
        blobs = BlobStore(self._folder / customer)
        return {name: blobs.put(data) for name, data in parts.items()}

    def record(self, customer: str, decision: Decision) -> str:
        """Returns the checkpoint once the decision is on disk."""
        return self.open(customer, decision.time).append(decision.log_fields())

    def witness(self, customer: str, identity: str, upload: LogLines) -> Witnessed:
        """Keep the lines that the server's key signed. Others are reported and dropped."""
        digest = binding.identity_digest(identity)
        folder = self._folder / customer / SERVER_COPIES_FOLDER / digest.hex()
        with self._copies_lock:
            if folder not in self._copies:
                key = VerifierKey.parse(parse_identity(identity).keys.signing)
                self._copies[folder] = LogCopy(folder, server_origin(digest), key)
                if len(self._copies) > _MAX_OPEN_COPIES:
                    self._copies.popitem(last=False)[1].close()
            self._copies.move_to_end(folder)
            copy = self._copies[folder]
            try:
                copy.add(upload.start, upload.lines)
            except Refusal as error:
                _log.warning("server log not taken", extra={"fields": error_fields(error)})
            return Witnessed(copy.size, copy.checkpoint)

    def knows(self, customer: str, identity: str) -> bool:
        """Whether this server has had a grant here. Nothing vouches for the log of any other."""
        digest = binding.identity_digest(identity)
        return (self._folder / customer / SERVER_COPIES_FOLDER / digest.hex()).is_dir()
