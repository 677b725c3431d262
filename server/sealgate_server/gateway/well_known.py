"""What anyone may fetch without a key. It bypasses FastAPI, so that a flood costs the loop little."""

import asyncio
import re

from starlette.types import Scope

from sealgate.protocol import ehbp
from sealgate_server.gateway.errors import ApiError, not_confidential, not_ready
from sealgate_server.gateway.exchange import CLIENT_LEFT, Exchange
from sealgate_server.gateway.fresh import FreshEvidence
from sealgate_server.gateway.web import wrong_method
from sealgate_server.status import Stage, Status

ATTESTATION_ROUTE = "/.well-known/sealgate"
WELL_KNOWN_ROUTES = frozenset({ATTESTATION_ROUTE, ehbp.KEYS_ROUTE})

_NONCE = re.compile(rb"&nonce(?![^=&])=?([^&]*)")


class WellKnown:
    def __init__(self, status: Status, fresh: FreshEvidence) -> None:
        self._status = status
        self._fresh = fresh

    async def serve(self, scope: Scope, exchange: Exchange) -> None:
        try:
            if scope["method"] != "GET":
                raise wrong_method("GET")
            if self._status.is_baseline:
                raise not_confidential(404)
            if scope["path"] == ATTESTATION_ROUTE:
                await exchange.send_whole(200, await self._attestation(scope))
            else:
                await exchange.send_whole(200, self._key_config(), media_type=ehbp.KEYS_MEDIA_TYPE.encode())
        except ApiError as error:
            await exchange.send_error(error)
        except asyncio.CancelledError:
            if not scope["peer"].left:  # the time for draining is over
                if not exchange.status:
                    await exchange.send_error(not_ready(Stage.STOPPING))
                raise
            exchange.status = CLIENT_LEFT

    async def _attestation(self, scope: Scope) -> bytes:
        nonce = _nonce_in(scope["query_string"])
        if self._status.attestation_document is None:
            raise not_ready(self._status.stage)
        if nonce is None:
            return self._status.attestation_document
        with scope["peer"]:  # no quote is made for a caller that has left
            return await self._fresh.document(nonce)

    def _key_config(self) -> bytes:
        if self._status.prover is None:
            raise not_ready(self._status.stage)
        return ehbp.key_config(self._status.prover.body_key.public_key().public_bytes_raw())


def _nonce_in(query: bytes) -> bytes | None:
    if not (given := _NONCE.findall(b"&" + query)):
        return None
    if len(given) > 1 or not re.fullmatch(rb"[0-9a-fA-F]{64}", given[0]):
        raise ApiError(400, "invalid_value", "Send one `nonce` of 64 hex digits.", param="nonce")
    return bytes.fromhex(given[0].decode())
