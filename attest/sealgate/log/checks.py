"""Ways in which a log can be wrong."""

from sealgate.errors import Check, Kind

_COMPARE = "Keep the files as they are, and compare them with a backup or the other side's copy."
_CHECK_KEY = f"Check that the key is this broker's. {_COMPARE}"

FORMAT = Check("log.format", Kind.NOT_GENUINE, "A line of the log is not a log record", _COMPARE)
VERSION = Check(
    "log.version", Kind.COULD_NOT_CHECK, "The log is in an unknown format", "Use a newer Sealgate."
)
ORDER = Check("log.order", Kind.NOT_GENUINE, "A record was removed, inserted or moved", _COMPARE)
SIGNATURE = Check(
    "log.signature",
    Kind.NOT_GENUINE,
    "A record was changed, or another key signed it",
    _CHECK_KEY,
)
CHECKPOINT = Check(
    "log.checkpoint", Kind.NOT_GENUINE, "A checkpoint is malformed or signed by another key", _CHECK_KEY
)
CUT = Check("log.cut", Kind.NOT_GENUINE, "The log is shorter than a signed checkpoint of it", _COMPARE)
FORK = Check("log.fork", Kind.NOT_GENUINE, "The log differs from a signed checkpoint of it", _COMPARE)
BLOB = Check("log.blob", Kind.NOT_GENUINE, "A stored part of a record is missing or changed", _COMPARE)
