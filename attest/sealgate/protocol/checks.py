"""Ways in which a broker's answer can be wrong."""

from sealgate.errors import Check, Kind

SIGNATURE = Check(
    "grant.signature",
    Kind.NOT_GENUINE,
    "The answer is not signed by the pinned broker key",
    "Check `broker.url` and `broker.public_key` in the server's config.",
)
REPLAYED = Check(
    "grant.replayed",
    Kind.NOT_GENUINE,
    "The answer was made for another request",
    "Something between the server and the broker replays answers. Check that path.",
)
CONTENT = Check(
    "grant.content",
    Kind.NOT_GENUINE,
    "The wrapped key or the endorsements are not those that the broker signed",
    "Something between the server and the broker alters answers. Check that path.",
)
VERSION = Check(
    "grant.version",
    Kind.COULD_NOT_CHECK,
    "The broker's answer is in an unknown format",
    "Run the same release of Sealgate on the server and the broker.",
)
