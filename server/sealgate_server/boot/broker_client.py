"""HTTP to the broker. Nothing that comes back is trusted until its signature is checked."""

import asyncio
import re
import ssl
from pathlib import Path
from typing import TypeVar

import httpx2

from sealgate.documents.files import read_text
from sealgate.documents.model import Document
from sealgate.documents.parsing import parse_json
from sealgate.documents.urls import is_loopback
from sealgate.errors import InputError
from sealgate.protocol.messages import (
    MAX_MESSAGE_BYTES,
    TOKEN_PATTERN,
    AttestReply,
    AttestRequest,
    Challenge,
    LogReply,
    LogRequest,
)
from sealgate_server.boot import checks
from sealgate_server.config.broker_link import BrokerLink

_Reply = TypeVar("_Reply", bound=Document)

_CONNECT_SECONDS = 10
_ANSWER_SECONDS = 180  # the broker may have to wait for three vendors


def read_token(path: Path) -> str:
    token = read_text(path, 4096).strip()
    # The operator chooses both the file and the URL, so nothing but a token may be sent.
    if not re.fullmatch(TOKEN_PATTERN, token):
        raise InputError(
            f"{path} does not hold a customer token",
            next_step="A token starts with sgc_ and comes from `sealgate broker add-customer`.",
        )
    return token


def _trusting(certificate: Path | None) -> ssl.SSLContext:
    if certificate is None:
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(cadata=read_text(certificate))
    except (ssl.SSLError, ValueError, TypeError):
        raise InputError(f"{certificate} is not a PEM certificate") from None
    return context


class BrokerClient:
    def __init__(self, link: BrokerLink, token: str) -> None:
        self._url = link.url
        self._http = httpx2.AsyncClient(
            headers={
                "authorization": f"Bearer {token}",
                "content-type": "application/json",
                "accept-encoding": "identity",
            },
            verify=_trusting(link.certificate),
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            # Long enough that the calls of one round reach the same replica, and no longer.
            limits=httpx2.Limits(keepalive_expiry=_CONNECT_SECONDS),
            trust_env=not is_loopback(link.url),
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def challenge(self) -> bytes:
        return (await self._post("/v1/challenge", b"", Challenge)).challenge

    async def attest(self, request: AttestRequest) -> AttestReply:
        return await self._post("/v1/attest", request.to_json(), AttestReply)

    async def send_log(self, request: LogRequest) -> LogReply:
        return await self._post("/v1/log", request.to_json(), LogReply)

    async def _post(self, route: str, body: bytes, reply: type[_Reply]) -> _Reply:
        url, content = self._url + route, bytearray()
        expected = f"an answer from {url}"
        try:
            async with (
                asyncio.timeout(_ANSWER_SECONDS),
                self._http.stream("POST", url, content=body) as response,
            ):
                async for chunk in response.aiter_raw():
                    content += chunk
                    if len(content) > MAX_MESSAGE_BYTES:
                        raise checks.UNREACHABLE.error(expected, f"more than {MAX_MESSAGE_BYTES:,} bytes")
        except (httpx2.HTTPError, OSError) as error:
            raise checks.UNREACHABLE.error(expected, f"{type(error).__name__}: {error}") from None
        if response.status_code == 401:
            raise checks.TOKEN.error("a known token", "HTTP 401")
        if response.status_code != 200:
            detail = content[:300].decode(errors="replace")
            raise checks.UNREACHABLE.error(expected, f"HTTP {response.status_code} {detail}")
        try:
            return parse_json(reply, bytes(content), "another kind of answer")
        except InputError as error:
            raise checks.UNREACHABLE.error(expected, error) from None
