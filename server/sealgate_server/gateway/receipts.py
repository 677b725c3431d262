"""The receipt for one request. Only hashes are held, and only until the answer is out."""

import re
import time

from sealgate.protocol.receipt import RECEIPT_HEADER, BodyHashes, Receipt, SignedReceipt, effective_salt
from sealgate_server.gateway.errors import ApiError, not_ready
from sealgate_server.gateway.exchange import Exchange
from sealgate_server.status import Prover, Status

_HEADER = RECEIPT_HEADER.encode()


class PendingReceipt:
    def __init__(
        self, status: Status, prover: Prover, route: str, salt_header: str, exchange: Exchange
    ) -> None:
        if not re.fullmatch(r"[0-9a-fA-F]{64}", salt_header):
            raise ApiError(400, "invalid_receipt_salt", "Send one `Sealgate-Receipt-Salt` of 64 hex digits.")
        self._status, self._prover, self._route, self._exchange = status, prover, route, exchange
        self._sent_salt = bytes.fromhex(salt_header)
        self._hashes: BodyHashes | None = None
        self._taken: tuple[bytes, int] | None = None

    def note_request(self, plaintext: bytes) -> None:
        if plaintext:  # under EHBP, the salt's secret exists only once a frame has opened
            self._body_hashes().request.update(plaintext)

    def note_response(self, plaintext: bytes) -> None:
        self._body_hashes().response.update(plaintext)

    def take(self) -> None:
        """Call when the whole request is in, and again when it goes to the engine."""
        if self._status.bundle_digest is None:
            raise not_ready(self._status.stage)
        self._taken = self._status.bundle_digest, int(time.time())

    def headers_for(self, status: int, body: bytes) -> list[tuple[bytes, bytes]]:
        if self._taken is None:
            return []
        self.note_response(body)
        return [(_HEADER, self._signed(status, *self._taken).as_header())]

    def within(self, last: bytes, terminal_bytes: int) -> bytes:
        """A stream's last bytes, with the receipt before the terminal event."""
        assert self._taken is not None
        self.note_response(last)
        return last[:-terminal_bytes] + self._signed(200, *self._taken).as_event() + last[-terminal_bytes:]

    def _body_hashes(self) -> BodyHashes:
        if self._hashes is None:
            cipher = self._exchange.cipher
            self._hashes = BodyHashes(effective_salt(self._sent_salt, cipher.secret if cipher else None))
        return self._hashes

    def _signed(self, status: int, bundle_digest: bytes, taken_at: int) -> SignedReceipt:
        hashes = self._body_hashes()
        self._exchange.has_receipt = True
        return Receipt(
            version=1,
            identity_digest=self._prover.identity_digest,
            bundle_digest=bundle_digest,
            route=self._route,
            status=status,
            time=taken_at,
            simulated=self._status.simulated,
            request_hash=hashes.request.digest(),
            response_hash=hashes.response.digest(),
        ).signed_by(self._prover.signer)
