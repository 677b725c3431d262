"""What a server says about itself. Evidence binds the exact text, so it is passed around as text."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, StrictBool, StrictFloat, StrictInt

from sealgate.documents.model import Base64, Document, Hex32, ModelDigest
from sealgate.documents.parsing import parse_json
from sealgate.log.notes import VerifierKey
from sealgate.protocol.wrapping import checked_wrapping_key

MAX_IDENTITY_CHARS = 64 << 10

KeyText = Annotated[str, AfterValidator(lambda text: str(VerifierKey.parse(text)))]


class PublicKeys(Document):
    tls_spki_sha256: Hex32
    signing: KeyText
    wrapping: Annotated[Base64, AfterValidator(checked_wrapping_key)]
    body: Hex32 | None = None  # X25519, for encrypted request bodies


class Identity(Document):
    version: Literal[1]
    sealgate_version: str
    keys: PublicKeys
    model: ModelDigest
    broker_key: KeyText | None = None  # None for a public model
    engine: dict[str, StrictBool | StrictInt | StrictFloat | str]
    unsafe: Annotated[dict[str, str], Field(max_length=100)]


def parse_identity(text: str) -> Identity:
    return parse_json(Identity, text, "identity")


def _checked(text: str) -> str:
    Identity.model_validate_json(text)
    return text


IdentityText = Annotated[str, Field(max_length=MAX_IDENTITY_CHARS), AfterValidator(_checked)]
