"""Ways in which the broker itself can keep a key back."""

from sealgate.errors import Check, Kind

CHALLENGE = Check(
    "broker.challenge",
    Kind.NOT_GENUINE,
    "The challenge is too old, or was not issued to this customer",
    "The server asks again by itself. If this lasts, check the clocks of the broker's replicas.",
)
NO_KEY = Check(
    "broker.no-key",
    Kind.COULD_NOT_CHECK,
    "The broker has no usable key for this model",
    "Seal the model with `--keys` set to the broker's key folder, or run `sealgate broker import-key`. "
    "The broker's output has the details.",
)
KEY_STORE = Check(
    "broker.key-store",
    Kind.COULD_NOT_CHECK,
    "The broker cannot read its keys from Vault",
    "Check that Vault is up and unsealed, and the broker's `[vault]` table and token. "
    "The broker's output has the details.",
)
REVOCATIONS = Check(
    "broker.revocations",
    Kind.COULD_NOT_CHECK,
    "The broker cannot read its revocations, so it grants nothing",
    "Mend the revocations file. The broker's output has the details.",
)
INTERNAL = Check(
    "broker.internal",
    Kind.COULD_NOT_CHECK,
    "The broker failed while it judged the evidence",
    "This is a bug in Sealgate. Report it with the line from the broker's output.",
)
