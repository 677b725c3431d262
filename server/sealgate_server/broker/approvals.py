"""Refused, genuine servers that the owner could approve, found in the broker's log."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from sealgate.audit import broker_logs, decisions_in
from sealgate.errors import Failure, Kind, NotAllowed, Refusal
from sealgate.evidence.claims import Claims
from sealgate.log.blobs import BlobStore
from sealgate.log.notes import VerifierKey
from sealgate.policy import Asker, Policy, Rule, decide, verify_bundle
from sealgate.policy.checks import BROKER_KEY
from sealgate.policy.platform import Workload
from sealgate.policy.proposal import propose_rule
from sealgate.policy.revocations import Revocations
from sealgate.protocol.archive import stored_bundle
from sealgate.protocol.bundle import Bundle
from sealgate.protocol.identity import parse_identity
from sealgate.protocol.records import Decision
from sealgate_server.config.broker import BrokerConfig

MAX_AGE_SECONDS = 24 * 3600


@dataclass(frozen=True)
class WaitingServer:
    customer: str
    bundle: Bundle
    claims: Claims
    differences: tuple[Failure, ...]  # from the policy as it is now

    @property
    def id(self) -> str:
        return self.bundle.identity_digest.hex()

    def rule(self, workload: Workload) -> Rule:
        """Raises NotAllowed if no rule can let this server in."""
        if any(failure.id == BROKER_KEY.id for failure in self.differences):
            raise NotAllowed(self.differences)
        identity = parse_identity(self.bundle.identity)
        return propose_rule(
            identity, self.claims, customer=self.customer, workload=workload, at=int(time.time())
        )


def _latest_verdicts(config: BrokerConfig, key: VerifierKey) -> Iterator[tuple[str, Decision, BlobStore]]:
    """Each recent server's last decision, leaving out outages, which say nothing about the server."""
    latest: dict[tuple[str, bytes], tuple[Decision, BlobStore]] = {}
    for log in broker_logs(config.log_dir):
        for decision in decisions_in(log, key):
            outage = bool(decision.failures) and decision.failures[0].kind is Kind.COULD_NOT_CHECK
            server = (log.customer, decision.identity_digest)
            newest = latest[server][0].time if server in latest else time.time() - MAX_AGE_SECONDS
            if not outage and decision.time >= newest:
                latest[server] = decision, BlobStore(log.folder)
    for (customer, _), (decision, blobs) in sorted(latest.items(), key=lambda item: -item[1][0].time):
        yield customer, decision, blobs


def waiting_servers(config: BrokerConfig, policy: Policy, key: VerifierKey) -> list[WaitingServer]:
    """Newest first. The evidence is verified again, as of when it came."""
    waiting = []
    for customer, decision, blobs in _latest_verdicts(config, key):
        if decision.outcome != "refused" or decision.failures[0].kind is not Kind.NOT_ALLOWED:
            continue
        bundle = stored_bundle(decision, blobs)
        try:
            claims = verify_bundle(bundle, policy.roots, at=decision.time)
        except Refusal:
            continue
        try:
            decide(bundle, policy, at=decision.time, asker=Asker(customer, key, Revocations(version=1)))
        except NotAllowed as error:
            waiting.append(WaitingServer(customer, bundle, claims, error.failures))
    return waiting
