"""Ways in which a genuine server can be unwelcome, apart from its hardware."""

from sealgate.errors import Check, Kind

_APPROVE = "If this server is yours to trust, run `sealgate broker approve` on the broker."

NO_RULE = Check(
    "policy.no-rule", Kind.NOT_ALLOWED, "The policy has no rule for this customer and model", _APPROVE
)
EXPIRED = Check(
    "policy.expired", Kind.NOT_ALLOWED, "The rule has expired", "The model's owner can move `expires`."
)
UNSAFE = Check(
    "identity.unsafe",
    Kind.NOT_ALLOWED,
    "The server has an unsafe setting that the rule does not allow",
    "Remove the setting from the server, or allow its exact value in the rule's `unsafe` table.",
)
BROKER_KEY = Check(
    "identity.broker-key",
    Kind.NOT_ALLOWED,
    "The server pins another broker's key",
    "Set `broker.public_key` in the server's config to this broker's `broker.pub`.",
)
UNATTESTED_GPU = Check(
    "identity.unattested-gpu",
    Kind.NOT_ALLOWED,
    "The engine is set to use GPUs, but none was attested",
    'Give the server the NVIDIA driver and its GPUs, or set `engine.device = "cpu"`.',
)
REVOKED = Check(
    "policy.revoked",
    Kind.NOT_ALLOWED,
    "The model's owner has revoked this customer, model or machine",
    "The owner can lift it by removing the entry from the broker's revocations file.",
)
