"""Ways in which well-formed logs can fail an audit."""

from sealgate.errors import Check, Kind

_TELL_OWNER = "Keep the files. Whoever signed the record ran faulty or altered code, or lost their key."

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
    "A log that was witnessed, or is in an earlier checkpoint, is not among these",
    "Give the broker's whole log folder, with its `servers` folders.",
)
UNVOUCHED = Check(
    "audit.unvouched",
    Kind.COULD_NOT_CHECK,
    "Nothing that the broker signed names this server, so anyone could have written its log",
    "Add the broker's log. A server that never reached the broker has no log that can be checked.",
)
GRANT = Check(
    "audit.grant",
    Kind.NOT_GENUINE,
    "A logged grant does not follow from its evidence and policy",
    _TELL_OWNER,
)
REFUSAL = Check(
    "audit.refusal",
    Kind.NOT_GENUINE,
    "A logged refusal or revocation does not follow from its evidence and policy",
    _TELL_OWNER,
)
RECORD = Check(
    "audit.record",
    Kind.NOT_GENUINE,
    "A signed record contradicts its stored parts or its own log",
    _TELL_OWNER,
)
ANSWER = Check(
    "audit.answer",
    Kind.NOT_GENUINE,
    "An answer in a server's log is not the broker's logged decision, or was used twice",
    _TELL_OWNER,
)
TIME = Check(
    "audit.time",
    Kind.COULD_NOT_CHECK,
    "A decision is dated before an earlier one, so it may have been judged as of the wrong time",
    "Find out why the clock was set back. Evidence that had expired may have passed.",
)
NO_LEASE = Check(
    "audit.no-lease",
    Kind.NOT_ALLOWED,
    "Requests were served without a valid lease",
    "Revoke the customer or the machine, and find out what code the server ran.",
)
POLICY = Check(
    "audit.policy",
    Kind.NOT_ALLOWED,
    "A logged grant does not meet the auditor's policy",
    "Compare --policy with the policy that was in force, which is stored with the decision.",
)
EXCERPT = Check(
    "audit.excerpt",
    Kind.NOT_GENUINE,
    "The archive leaves out records of its own period, or holds another customer's",
    "Ask for a new export, or for the broker's log folder.",
)
NO_BOOT = Check(
    "audit.no-boot",
    Kind.COULD_NOT_CHECK,
    "The logs hold no grant to this server",
    "Give the log folder of every broker replica, or for a public model the server's own.",
)
REPLAY = Check(
    "audit.replay",
    Kind.COULD_NOT_CHECK,
    "Sealgate failed while it made a logged decision again",
    "This is a bug in Sealgate. Report it with the decision and its stored parts.",
)
