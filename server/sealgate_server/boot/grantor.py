"""Who decides whether the server may serve: its broker or, for a public model, the server itself."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from sealgate.errors import Failure, SealgateError
from sealgate.protocol.records import Answered
from sealgate_server.boot.attester import Attester, Release
from sealgate_server.boot.journal import Journal


@dataclass(frozen=True)
class Verdict:
    """A release, or else the failed checks."""

    release: Release | None
    simulated: bool
    failures: tuple[Failure, ...] = ()
    revoked: bool = False


class Grantor(Protocol):
    async def decide(self, asked_at: float) -> Verdict:
        """Attests afresh and logs the verdict, a release durably. Raises if there is no verdict."""

    async def hand_over_log(self) -> None:
        """Gives the rest of the log to its witness, if it has one."""


class BrokerGrantor:
    def __init__(self, attester: Attester, journal: Journal) -> None:
        self._attester, self._journal = attester, journal

    async def decide(self, asked_at: float) -> Verdict:
        journal = self._journal
        with suppress(SealgateError):  # a full disk must not keep a revocation away
            await journal.record_requests()
        logged = await journal.size()
        result = await self._attester.attest(await journal.unwitnessed())
        answer, journal.witnessed = result.answer, result.answer.witnessed
        if result.release is None:
            journal.note(Answered, asked_at=journal.uptime(asked_at), answer=result.signed)
        else:
            # Else the operator could keep request counts from the broker, and still keep the lease.
            await journal.hand_over(logged, self._attester.send_log)
            await journal.record(Answered, asked_at=journal.uptime(asked_at), answer=result.signed)
        return Verdict(result.release, answer.simulated, answer.failures, answer.outcome == "revoked")

    async def hand_over_log(self) -> None:
        if self._journal.witnessed:  # the broker keeps no log of a server that never got a grant
            await self._journal.hand_over(await self._journal.size(), self._attester.send_log)
