"""Ways in which what a server publishes can fail its caller, apart from its evidence and the policy."""

from sealgate.errors import Check, Kind

_ALTERED = "Something between you and the server alters its answers. Send it nothing, and tell its operator."

GRANT_MISSING = Check(
    "grant.missing", Kind.NOT_GENUINE, "The server pins a broker, but shows no grant from it", _ALTERED
)
GRANT_MISMATCH = Check(
    "grant.mismatch",
    Kind.NOT_GENUINE,
    "The grant is not one that the server's broker signed for this bundle",
    _ALTERED,
)
GRANT_EXPIRED = Check(
    "grant.expired",
    Kind.NOT_ALLOWED,
    "The server's lease has ended",
    "Check this machine's clock. If it is right, the model's owner no longer vouches for this server.",
)
GRANT_SIMULATED = Check(
    "grant.simulated",
    Kind.NOT_ALLOWED,
    "The broker granted this to simulated hardware, which protects nothing",
    "For a rehearsal, pass `--allow-simulated`, or `allow_simulated=True` in Python.",
)
OTHER_BROKER = Check(
    "identity.other-broker",
    Kind.NOT_ALLOWED,
    "The server does not answer to the broker whose key you gave",
    "Get `broker.pub` from the model's owner. A public model has no broker: verify it with a policy alone.",
)
OTHER_MODEL = Check(
    "identity.other-model",
    Kind.NOT_ALLOWED,
    "The server has another model than the one you expect",
    "Check the URL, and the digest, which `sealgate model digest` prints.",
)
FROM_THE_FUTURE = Check(
    "bundle.future",
    Kind.COULD_NOT_CHECK,
    "The bundle's issue time is in the future",
    "Check this machine's clock, and then the broker's.",
)
TOO_OLD = Check(
    "bundle.too-old",
    Kind.COULD_NOT_CHECK,
    "The server's evidence is older than you accept",
    "Its renewals are failing: tell its operator. To accept older evidence, raise `max_age` (`--max-age`).",
)
NEVER_RENEWED = Check(
    "bundle.never-renewed",
    Kind.COULD_NOT_CHECK,
    "The server attests only when it starts, and that was longer ago than you accept",
    'Raise `max_age` (`--max-age`), or ask for a restart, or for a rule without lease = "boot".',
)
FRESH_MISSING = Check(
    "fresh.missing",
    Kind.COULD_NOT_CHECK,
    "The server gave no fresh evidence",
    "Check that nothing on the way caches the answer or drops its query, and try again.",
)
FRESH_MISMATCH = Check(
    "fresh.mismatch",
    Kind.NOT_GENUINE,
    "The fresh evidence shows another machine or other measurements than the bundle",
    "Send it nothing. If the machine was updated while it ran, try again after its next renewal.",
)
