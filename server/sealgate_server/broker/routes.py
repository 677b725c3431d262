"""The broker's HTTP routes."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

from fastapi import FastAPI, HTTPException, Request, Response
from starlette.requests import ClientDisconnect

from sealgate.documents.model import Document
from sealgate.documents.parsing import parse_json
from sealgate.errors import InputError, SealgateError
from sealgate.policy.weaknesses import grace_notice
from sealgate.protocol import binding
from sealgate.protocol.answer import Answer
from sealgate.protocol.messages import MAX_MESSAGE_BYTES, AttestRequest, Challenge, LogReply, LogRequest
from sealgate_server.broker.customers import Customers
from sealgate_server.broker.ledger import Witnessed
from sealgate_server.broker.live_file import LiveFile
from sealgate_server.broker.metrics import BrokerMetrics
from sealgate_server.broker.quota import BYTES_PER_REQUEST, Quota
from sealgate_server.broker.release import KeyRelease

_Result = TypeVar("_Result")
_Message = TypeVar("_Message", bound=Document)
_MAX_COMMAS = 50_000  # a full upload of log lines has about 10,000
_log = logging.getLogger("sealgate.broker")


def _reply(message: Document) -> Response:
    return Response(message.to_json(), media_type="application/json")


def _require_few_values(body: bytearray) -> None:
    """Validation costs by the value and holds the GIL. Commas within strings count too, which is harmless."""
    if body.count(b",") > _MAX_COMMAS:
        raise InputError(f"the request has more than {_MAX_COMMAS:,} values")


class BrokerRoutes:
    def __init__(
        self,
        release: KeyRelease,
        customers: LiveFile[Customers],
        metrics: BrokerMetrics,
        quota: Quota,
        workers: Executor,
    ) -> None:
        self._release, self._customers, self._metrics, self._workers = release, customers, metrics, workers
        self._quota = quota

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.post("/v1/challenge")(self._challenge)
        app.post("/v1/attest")(self._attest)
        app.post("/v1/log")(self._log_lines)
        return app

    async def _challenge(self, request: Request) -> Response:
        challenge = self._release.challenges.issue(self._customer(request), int(time.time()))
        return _reply(Challenge(version=1, challenge=challenge))

    async def _attest(self, request: Request) -> Response:
        customer = self._customer(request)
        async with self._quota.turn(customer):
            message = await self._message(AttestRequest, request, customer)
            answer, reply = await self._logging(lambda: self._release.answer(customer, message))
        self._report(customer, answer)
        return _reply(reply)

    async def _log_lines(self, request: Request) -> Response:
        customer = self._customer(request)
        async with self._quota.turn(customer):
            message = await self._message(LogRequest, request, customer)
            witnessed = await self._logging(lambda: self._witness(customer, message))
        digest = binding.identity_digest(message.identity)
        return _reply(LogReply.signed_by(self._release.signer, digest, witnessed.size))

    def _witness(self, customer: str, message: LogRequest) -> Witnessed:
        ledger = self._release.ledger
        if not ledger.knows(customer, message.identity, message.last_grant, int(time.time())):
            raise self._turn_away(404, "unknown-server", "This server has had no grant.")
        return ledger.witness(customer, message.identity, message.log)

    def _turn_away(self, status: int, reason: str, message: str) -> HTTPException:
        self._metrics.turned_away.labels(reason).inc()
        return HTTPException(status, message, headers={"Retry-After": "1"} if status == 429 else None)

    def _customer(self, request: Request) -> str:
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        entry = self._customers.last_good().value.by_token(token.encode())
        if entry is None:
            raise self._turn_away(401, "unauthenticated", "Unknown customer token.")
        customer = entry.name
        self._metrics.token_requests.labels(customer, entry.token_id).inc()
        if not (self._quota.requests.has_left(customer) and self._quota.has_room(customer)):
            raise self._turn_away(429, "over-quota", "Too many requests for this customer.")
        self._quota.requests.spend(customer)
        return customer

    async def _message(self, model: type[_Message], request: Request, customer: str) -> _Message:
        if not self._quota.log_bytes.has_left(customer):
            raise self._turn_away(429, "over-log-quota", "This customer has added too much to the audit log.")
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_MESSAGE_BYTES:
                    raise self._turn_away(413, "too-large", f"The limit is {MAX_MESSAGE_BYTES:,} bytes.")
            _require_few_values(body)
            return parse_json(model, bytes(body), "request")
        except (InputError, ClientDisconnect) as error:
            raise self._turn_away(400, "malformed", str(error)) from None
        finally:
            self._quota.requests.spend(customer, len(body) // BYTES_PER_REQUEST)

    async def _logging(self, work: Callable[[], _Result]) -> _Result:
        """Run work that ends in a write to the log."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._workers, work)
        except (OSError, SealgateError) as error:
            _log.error("log not written; nothing released", extra={"fields": {"error": str(error)}})
            raise self._turn_away(503, "log-failed", "The broker cannot write its audit log.") from None

    def _report(self, customer: str, answer: Answer) -> None:
        result = answer.failures[0].kind.value if answer.outcome == "refused" else answer.outcome
        self._metrics.decisions.labels(customer, result).inc()
        fields = {
            "customer": customer,
            "server": answer.identity_digest.hex(),
            "checks": [failure.id for failure in answer.failures],
        }
        if answer.failures:
            fields["next_step"] = answer.failures[0].next_step
        elif answer.grant and answer.grant.lease.grace_until:
            fields["next_step"] = grace_notice(answer.grant.lease.grace_until)
        _log.log(logging.WARNING if "next_step" in fields else logging.INFO, result, extra={"fields": fields})
