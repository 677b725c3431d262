"""Ways in which well-formed logs can fail an audit."""

from sealgate.errors import Check, Kind

SIMULATED = Check(
    "audit.simulated",
    Kind.NOT_ALLOWED,
    "The logs come from simulated hardware, which proves nothing about confidentiality",
    "Pass --allow-simulated if that is what you expect.",
)
OTHER_BROKER = Check(
    "audit.other-broker",
    Kind.NOT_GENUINE,
    "The server pinned another broker's key",
    "Check that --key is the key of the broker that this server used.",
)
MISSING_LOG = Check(
    "audit.missing-log",
    Kind.NOT_GENUINE,
    "The broker witnessed a server's log that is not among these",
    "Give the broker's whole log folder, with its `servers` folders.",
)
UNVOUCHED = Check(
    "audit.unvouched",
    Kind.COULD_NOT_CHECK,
    "Nothing that the broker signed names this server, so anyone could have written its log",
    "Add the broker's log. A server that never reached the broker has no log that can be checked.",
)
