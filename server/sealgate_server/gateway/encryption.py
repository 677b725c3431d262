"""A request whose body comes encrypted with EHBP. Its answer is encrypted from the first frame that opens."""

import orjson

from sealgate.errors import Refusal
from sealgate.protocol import ehbp, proof_checks
from sealgate_server.gateway.errors import ApiError, too_large
from sealgate_server.gateway.exchange import Exchange
from sealgate_server.status import Prover

MAX_FRAMES = 1 << 16  # each costs time on the loop, however little it holds
MAX_OVERHEAD_BYTES = MAX_FRAMES * ehbp.FRAME_OVERHEAD_BYTES
RESULTS = ("opened", "stale-key", "malformed", "missing")


class _StaleKey(ApiError):
    """EHBP's problem document, with OpenAI's `error` in it for clients that show that."""

    media_type = b"application/problem+json"

    def __init__(self) -> None:
        message = "The body does not open with this server's key. Verify the server again, and resend it."
        super().__init__(ehbp.STALE_KEY_STATUS, "stale_ehbp_key", message)

    def body(self) -> bytes:
        return orjson.dumps({"type": ehbp.STALE_KEY_PROBLEM, "title": str(self), "error": self.as_dict()})


def plain_body_refused(exchange: Exchange) -> ApiError:
    exchange.ehbp = "missing"
    return ApiError(400, "ehbp_required", "This server takes only bodies that are encrypted with EHBP.")


class EncryptedRequest:
    def __init__(self, prover: Prover, key_header: str, exchange: Exchange, max_bytes: int) -> None:
        self._exchange = exchange
        self._max_bytes = max_bytes
        try:
            self.recipient = ehbp.Recipient(prover.body_key, key_header, max_bytes)
        except Refusal:
            raise self._malformed("Send one `Ehbp-Encapsulated-Key` of 64 hex digits.") from None

    def open(self, data: bytes, *, more: bool) -> bytes:
        reader = self.recipient.reader
        try:
            plaintext = reader.feed(data)
            if not more:
                reader.finish()
        except Refusal as refusal:
            raise self._explained(refusal.failures[0].id) from None
        finally:
            if reader.opened and self._exchange.cipher is None:
                self._exchange.cipher = self.recipient.response_cipher()
        if reader.frames > MAX_FRAMES:
            raise self._malformed(f"The encrypted body has more than {MAX_FRAMES:,} frames.")
        if not more:
            self._exchange.ehbp = "opened"
        return plaintext

    def _explained(self, check: str) -> ApiError:
        if check == proof_checks.EHBP_SIZE.id:
            return too_large(self._max_bytes)
        if check == proof_checks.EHBP_DECRYPTION.id and not self.recipient.reader.opened:
            self._exchange.ehbp = "stale-key"
            return _StaleKey()
        return self._malformed("The encrypted body is damaged or cut short.")

    def _malformed(self, message: str) -> ApiError:
        self._exchange.ehbp = "malformed"
        return ApiError(400, "invalid_ehbp", message)
