"""Ways in which the server can fail to get a verdict or its model. None of them ends a lease."""

from sealgate.errors import Check, Kind

UNREACHABLE = Check(
    "broker.unreachable",
    Kind.COULD_NOT_CHECK,
    "The broker gave no answer",
    "Check that the broker is running, and `broker.url` and `broker.certificate` in the server's config.",
)
TOKEN = Check(
    "broker.token",
    Kind.NOT_ALLOWED,
    "The broker does not know this customer token",
    "Get a token from `sealgate broker add-customer`, and put it in `broker.token_file`.",
)
UNWITNESSED = Check(
    "broker.unwitnessed",
    Kind.COULD_NOT_CHECK,
    "The broker did not take the server's log, so its grant is not used",
    "The broker's output says why. If the log in `state_dir` was changed, restart the server.",
)
NO_POLICY = Check(
    "public.no-policy",
    Kind.NOT_ALLOWED,
    "The public model's server has no policy yet",
    "Write one with `sealgate policy new`, from refused.json in the server's `state_dir`.",
)
HUB = Check(
    "public.download",
    Kind.COULD_NOT_CHECK,
    "The public model could not be downloaded",
    "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, and that HF_HOME is writable and has room.",
)
