"""The ways in which asking a vendor can fail."""

from sealgate.errors import Check, Kind

NRAS_UNREACHABLE = Check(
    "nras.unreachable",
    Kind.COULD_NOT_CHECK,
    "NVIDIA's attestation service (NRAS) is not available",
    "Try again later. If it lasts, check `nras_url` and this machine's route, proxy and CA certificates.",
)
NRAS_BAD_ANSWER = Check(
    "nras.bad-answer",
    Kind.COULD_NOT_CHECK,
    "NVIDIA's attestation service (NRAS) gave no usable answer",
    "Check `nras_url`. HTTP 401 or 403 means that `nras_service_key_file` needs a valid key.",
)
PCS_UNREACHABLE = Check(
    "pcs.unreachable",
    Kind.COULD_NOT_CHECK,
    "Intel's certification service (PCS) is not available",
    "Try again later. If it lasts, check `pcs_url` and this machine's route, proxy and CA certificates.",
)
PCS_BAD_ANSWER = Check(
    "pcs.bad-answer",
    Kind.COULD_NOT_CHECK,
    "Intel's certification service (PCS) gave no usable answer",
    "Check `pcs_url`. HTTP 404 means that it has nothing for this platform: a PCCS may need to be filled.",
)
KDS_UNREACHABLE = Check(
    "kds.unreachable",
    Kind.COULD_NOT_CHECK,
    "AMD's key distribution service (KDS) is not available",
    "Try again later. If it lasts, check `kds_url` and this machine's route, proxy and CA certificates.",
)
KDS_BAD_ANSWER = Check(
    "kds.bad-answer",
    Kind.COULD_NOT_CHECK,
    "AMD's key distribution service (KDS) gave no usable answer",
    "Check `kds_url`. HTTP 404 means that it does not know this chip.",
)
KDS_OVER_QUOTA = Check(
    "kds.over-quota",
    Kind.COULD_NOT_CHECK,
    "This customer has sent too many reports that no AMD chip signed, so AMD is not asked about new chips",
    "Stop whatever sends them with this customer's token. The next chip is looked up within minutes.",
)
KDS_NO_CERTIFICATE = Check(
    "kds.no-certificate",
    Kind.COULD_NOT_CHECK,
    "Only the host can supply the certificate for this SEV-SNP report, and it did not",
    "Ask the host's operator to give guests the VCEK or VLEK in the extended report's certificate table.",
)

_GATHER = (
    "On a connected machine, run `sealgate evidence endorse` on this machine's evidence with `--out DIR`, "
    "and carry that folder to `endorsements_dir`."
)
MISSING = Check(
    "endorsements.missing",
    Kind.COULD_NOT_CHECK,
    "The carried-in folder lacks an endorsement that this machine needs",
    _GATHER,
)
EXPIRED = Check(
    "endorsements.expired",
    Kind.COULD_NOT_CHECK,
    "An endorsement for a closed network is past its signed validity",
    _GATHER,
)
OFFLINE = Check(
    "endorsements.offline",
    Kind.COULD_NOT_CHECK,
    "A vendor's live answer is needed, but `endorsements_dir` rules out the network",
    "NRAS cannot be carried in. Choose local GPU checks in the policy, or unset `endorsements_dir`.",
)
