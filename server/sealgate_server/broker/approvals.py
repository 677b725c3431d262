"""Refused, genuine servers that the owner could approve, found in the broker's log."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import ValidationError

from sealgate.audit import broker_logs, decisions_in
from sealgate.documents.parsing import describe
from sealgate.errors import Failure, InputError, Kind, NotAllowed, Refusal, raise_if_any
from sealgate.evidence.claims import Claims
from sealgate.log.blobs import BlobStore
from sealgate.log.notes import VerifierKey
from sealgate.policy import Asker, Policy, Rule, decide, verify_bundle
from sealgate.policy.checks import BROKER_KEY
from sealgate.policy.decision import mismatches, nearest_rule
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
    nearest: Rule | None  # the rule that it differs from

    @property
    def id(self) -> str:
        return self.bundle.identity_digest.hex()

    def rule(self, workload: Workload) -> Rule:
        """Raises NotAllowed if no rule can let this server in."""
        if any(failure.id == BROKER_KEY.id for failure in self.differences):
            raise NotAllowed(self.differences)
        identity, now = parse_identity(self.bundle.identity), int(time.time())
        rule = propose_rule(identity, self.claims, customer=self.customer, workload=workload, at=now)
        if _covers_kernel(rule) and not _covers_kernel(self.nearest):
            raise InputError(
                f'workload "{workload}" needs your statement that the measurement covers the kernel, '
                "which no report shows. It is untrue on Google Cloud and AWS",
                next_step="Approve it as trust-guest-root. Then, if it is true, set `workload` and "
                "`snp.measurement_covers_kernel = true` in that rule. Later approvals keep the statement.",
            )
        if self.nearest is not None:
            rule = self._with_limits_of(self.nearest, rule)
            raise_if_any(mismatches(rule, identity, self.claims, at=now))
        return rule

    def _with_limits_of(self, old: Rule, new: Rule) -> Rule:
        """Approving a new image must not also lift the owner's expiry, lease, grace or lists of machines."""
        fields = new.model_dump() | old.model_dump(include={"expires", "lease", "renew_every"})
        cpu, old_cpu = self.claims.cpu, old.tdx or old.snp
        if old_cpu and old_cpu.hardware_ids:
            listed = cpu.hardware_id in old_cpu.hardware_ids
            fields[cpu.tee]["hardware_ids"] = old_cpu.hardware_ids if listed else [cpu.hardware_id]
        if old.tdx and new.tdx:
            fields["tdx"]["tcb_grace"] = old.tdx.tcb_grace
        if old.gpu.hardware_ids and self.claims.gpu:
            own = [device.ueid for device in self.claims.gpu.devices]
            fields["gpu"]["hardware_ids"] = old.gpu.hardware_ids if {*own} <= {*old.gpu.hardware_ids} else own
        try:
            return Rule.model_validate(fields)
        except ValidationError as error:
            raise InputError(f"no rule keeps the nearest one's limits: {describe(Rule, error)}") from None


def _covers_kernel(rule: Rule | None) -> bool:
    return bool(rule and rule.snp and rule.snp.measurement_covers_kernel)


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
            identity = parse_identity(bundle.identity)
            nearest = nearest_rule(policy, identity, claims, customer=customer, at=decision.time)
            rule = nearest[0] if nearest else None
            waiting.append(WaitingServer(customer, bundle, claims, error.failures, rule))
        except Refusal:  # a rule was added since, and no further one would help
            continue
    return waiting
