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
KDS_NO_CERTIFICATE = Check(
    "kds.no-certificate",
    Kind.COULD_NOT_CHECK,
    "Only the host can supply the certificate for this SEV-SNP report, and it did not",
    "Ask the host's operator to give guests the VCEK or VLEK in the extended report's certificate table.",
)
