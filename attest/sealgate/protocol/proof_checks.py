"""Ways in which what a server sends its caller can be wrong: its format, an encrypted body, a receipt."""

from sealgate.errors import Check, Kind

_PATH = "Something between the caller and the server alters traffic. Check that path."

BUNDLE_VERSION = Check(
    "bundle.version",
    Kind.COULD_NOT_CHECK,
    "The server's evidence is in the format of a later release",
    "Upgrade Sealgate on this machine to the server's release or a later one.",
)
EHBP_KEY = Check(
    "ehbp.key",
    Kind.COULD_NOT_CHECK,
    "The server has no usable key for encrypted bodies, or not the one that was used",
    "Verify the server again: each start and each replica has its own key.",
)
EHBP_HEADER = Check(
    "ehbp.header",
    Kind.NOT_GENUINE,
    "A body that must be encrypted comes without a valid EHBP header",
    _PATH,
)
EHBP_DECRYPTION = Check(
    "ehbp.decryption", Kind.NOT_GENUINE, "A part of an encrypted body does not open", _PATH
)
EHBP_TRUNCATED = Check(
    "ehbp.truncated",
    Kind.COULD_NOT_CHECK,
    "An encrypted body was cut short",
    "Send the request again.",
)
EHBP_SIZE = Check(
    "ehbp.size",
    Kind.COULD_NOT_CHECK,
    "A part of an encrypted body is too large",
    _PATH,
)
RECEIPT_MISSING = Check(
    "receipt.missing",
    Kind.COULD_NOT_CHECK,
    "The answer has no receipt",
    "Send the request again. A stream that breaks gets none; a proxy must pass on headers and comments.",
)
RECEIPT_SIZE = Check(
    "receipt.size",
    Kind.COULD_NOT_CHECK,
    "The answer is too large to keep in a receipt",
    "Ask for less in one request.",
)
RECEIPT_VERSION = Check(
    "receipt.version",
    Kind.COULD_NOT_CHECK,
    "The receipt is in an unknown format",
    "Use a release of Sealgate that is as new as the server's.",
)
RECEIPT_SIGNATURE = Check(
    "receipt.signature",
    Kind.NOT_GENUINE,
    "The receipt is not signed by the attested server",
    "Do not rely on this answer: the receipt was altered, or another server made it.",
)
RECEIPT_REQUEST = Check(
    "receipt.request",
    Kind.NOT_GENUINE,
    "The receipt is for another request",
    "Do not rely on this answer: the server received something else than this request.",
)
RECEIPT_RESPONSE = Check(
    "receipt.response",
    Kind.NOT_GENUINE,
    "The receipt is for another answer",
    "Do not rely on this answer: the server sent something else.",
)
