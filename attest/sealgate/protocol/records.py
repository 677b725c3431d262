"""The records of the two audit logs."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from sealgate.documents.model import Base64, Document, Hex32, ModelDigest, Name
from sealgate.errors import Failure, NotGenuine
from sealgate.log import checks
from sealgate.log.notes import VerifierKey
from sealgate.log.reader import Entry
from sealgate.protocol.answer import Lease, Outcome, SignedAnswer
from sealgate.protocol.identity import IdentityText, KeyText

LOG_VERSION = 1
SERVER_COPIES_FOLDER = "servers"


def broker_origin(key: VerifierKey, replica: str, customer: str) -> str:
    return f"sealgate/broker/{key.public_bytes[:16].hex()}/{replica}/{customer}"


def replica_and_customer(origin: str) -> tuple[str, str]:
    """Of a broker's log."""
    *_, replica, customer = f"/{origin}".split("/")
    return replica, customer


def server_origin(identity_digest: bytes) -> str:
    return f"sealgate/server/{identity_digest.hex()}"


class Record(Document):
    """A later release may add fields. What a reader must not ignore gets a new `type` or `version`."""

    model_config = ConfigDict(extra="ignore")

    time: int  # on the writer's clock, which for a server is the host's

    def log_fields(self) -> dict[str, object]:
        return self.model_dump(mode="json", exclude_none=True)


class BrokerOpened(Record):
    type: Literal["broker"] = "broker"
    version: int
    key: KeyText
    replica: Name
    customer: Name


class Decision(Record):
    type: Literal["decision"] = "decision"
    outcome: Outcome
    simulated: bool
    model: ModelDigest
    identity_digest: Hex32
    challenge: Base64
    server_random: Hex32
    blobs: dict[str, str]  # identity, evidence, each endorsement, policy and revocations, by SHA-256
    failures: tuple[Failure, ...] = ()
    lease: Lease | None = None
    server_checkpoint: str | None = None  # how far the broker has witnessed the server's log


class ServerRecord(Record):
    uptime: float  # seconds since the boot began, on the clock that leases run on


class Booted(ServerRecord):
    type: Literal["boot"] = "boot"
    version: int
    identity: IdentityText
    simulated: bool


class StageEntered(ServerRecord):
    type: Literal["stage"] = "stage"
    stage: str


class Answered(ServerRecord):
    type: Literal["answer"] = "answer"
    asked_at: float  # the uptime from which a lease counts
    answer: SignedAnswer


class SelfDecided(ServerRecord):
    """A public model's server applied its own policy. The blobs are in this log's folder."""

    type: Literal["self-decision"] = "self-decision"
    asked_at: float
    decision: Decision


class Failed(ServerRecord):
    """An attestation that got no signed answer, or a model or engine that did not start."""

    type: Literal["failure"] = "failure"
    message: str
    failures: tuple[Failure, ...] = ()


class Served(ServerRecord):
    type: Literal["requests"] = "requests"
    since: float  # uptime
    counts: dict[str, int]  # by opaque tenant id


class Stopped(ServerRecord):
    type: Literal["stop"] = "stop"
    reason: Literal["revoked", "lease-expired", "shutdown"]


AnyRecord = (
    BrokerOpened | Decision | Booted | StageEntered | Answered | SelfDecided | Failed | Served | Stopped
)
_RECORD: TypeAdapter[AnyRecord] = TypeAdapter(Annotated[AnyRecord, Field(discriminator="type")])


def parse_record(fields: dict[str, object], where: str) -> AnyRecord:
    if fields.get("version", LOG_VERSION) != LOG_VERSION:
        raise checks.VERSION.error(f"version {LOG_VERSION}", f"{fields['version']} at {where}")
    try:
        return _RECORD.validate_python(fields)
    except ValidationError:
        raise checks.FORMAT.error("a known kind of record", f"something else at {where}") from None


def record_of(entry: Entry) -> AnyRecord:
    """The entry is signed, so what we cannot read is a newer release's record and not tampering."""
    try:
        return parse_record(entry.fields, entry.where)
    except NotGenuine:
        raise checks.VERSION.error("a record that this release knows", f"another at {entry.where}") from None
