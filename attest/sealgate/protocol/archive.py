"""A bundle as blobs of a log. Parts that repeat, such as Intel's collateral, are stored once."""

from sealgate.documents.parsing import parse_json
from sealgate.errors import InputError, printable
from sealgate.evidence.types import Endorsements, Evidence
from sealgate.log.blobs import BlobStore
from sealgate.protocol.bundle import Attestation, Bundle
from sealgate.protocol.records import Decision

_ENDORSEMENT = "endorsements."
_EVENT_LOG = "event_log"


def _with_event_log(evidence: Evidence, event_log: bytes | None) -> Evidence:
    return evidence.model_copy(update={"cpu": evidence.cpu.model_copy(update={"event_log": event_log})})


def bundle_parts(bundle: Bundle) -> dict[str, bytes]:
    evidence = _with_event_log(bundle.evidence, None)
    parts = {"identity": bundle.identity.encode(), "evidence": evidence.to_json()}
    if bundle.evidence.cpu.event_log is not None:  # the same at each renewal, and up to a third of the size
        parts[_EVENT_LOG] = bundle.evidence.cpu.event_log
    for name, endorsement in bundle.endorsements:
        if endorsement is not None:
            parts[_ENDORSEMENT + name] = endorsement.to_json()
    return parts


def has_endorsements(decision: Decision) -> bool:
    """Else the server was turned away before the vendors were heard, as in an outage."""
    return any(name.startswith(_ENDORSEMENT) for name in decision.blobs)


def stored_bundle(decision: Decision, blobs: BlobStore) -> Bundle:
    names = [name.removeprefix(_ENDORSEMENT) for name in decision.blobs if name.startswith(_ENDORSEMENT)]
    if unknown := sorted(set(names) - Endorsements.model_fields.keys()):  # before anything is loaded
        raise InputError(f"unknown stored part `{printable(_ENDORSEMENT + unknown[0])}`")
    members = [b'"%s":%s' % (name.encode(), blobs.get(decision.blobs[_ENDORSEMENT + name])) for name in names]
    evidence = parse_json(Evidence, blobs.get(decision.blobs["evidence"]), "stored evidence")
    if _EVENT_LOG in decision.blobs:
        evidence = _with_event_log(evidence, blobs.get(decision.blobs[_EVENT_LOG]))
    return Attestation(
        challenge=decision.challenge,
        server_random=decision.server_random,
        identity=blobs.get(decision.blobs["identity"]).decode(),
        evidence=evidence,
    ).bundled(parse_json(Endorsements, b"{%s}" % b",".join(members), "stored endorsements"), decision.time)
