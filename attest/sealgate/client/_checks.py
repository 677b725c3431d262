"""Ways in which a connection can fail to lead to a verified server."""

from sealgate.errors import Check, Kind

TLS_KEY = Check(
    "connection.tls-key",
    Kind.NOT_GENUINE,
    "The connection's TLS key is not the attested one, so something else ends TLS",
    "If that is a load balancer that you expect, use `--ehbp`, or `ehbp=True` in Python. "
    "If not, you are being intercepted.",
)
CERTIFICATE = Check(
    "connection.certificate",
    Kind.COULD_NOT_CHECK,
    "The load balancer's certificate is not trusted",
    "Give its authority's certificate with `--ca-cert`, or `ca_cert=` in Python.",
)
UNREACHABLE = Check(
    "connection.unreachable",
    Kind.COULD_NOT_CHECK,
    "The server cannot be reached over TLS",
    "Check the URL, and that the server is running.",
)
NOT_READY = Check(
    "connection.not-ready",
    Kind.COULD_NOT_CHECK,
    "The server cannot show its evidence at the moment",
    "Try again shortly. If it lasts, the server's `/readyz` tells its operator why.",
)
NO_EVIDENCE = Check(
    "connection.no-evidence",
    Kind.COULD_NOT_CHECK,
    "The server shows no evidence that can be read",
    "Check that the URL is that of a Sealgate server.",
)
BODY_KEY = Check(
    "connection.body-key",
    Kind.COULD_NOT_CHECK,
    "The request never reached the replica that it was encrypted for",
    "Have the load balancer keep each connection on one replica.",
)
