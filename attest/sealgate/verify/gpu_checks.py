"""Ways in which the evidence of GPUs and switches can fail verification. Both use the `gpu.` ids."""

from sealgate.errors import Check, Kind
from sealgate.verify.checks import DISTRUST, REPLAY, TEST_ROOTS

_POWER_CYCLE = (
    "Stop and start the VM, since a reboot does not reset the GPU; after a change of CC mode, the host may "
    "need a power cycle. If it persists, do not trust the machine."
)
_GATHER = "Gather the endorsements for this machine with `sealgate evidence endorse`."

GPU_ROOT = Check(
    "gpu.root", Kind.NOT_GENUINE, "A device's certificate is not under a trusted root", TEST_ROOTS
)
GPU_CHAIN = Check("gpu.chain", Kind.NOT_GENUINE, "A device's certificates do not form a chain", DISTRUST)
GPU_SIGNATURE = Check("gpu.signature", Kind.NOT_GENUINE, "A device's signature does not verify", DISTRUST)
GPU_NONCE = Check("gpu.nonce", Kind.NOT_GENUINE, "A device signed another nonce than expected", REPLAY)
GPU_DUPLICATE = Check("gpu.duplicate", Kind.NOT_GENUINE, "One device is listed more than once", DISTRUST)
GPU_SIGNED_MODE = Check(
    "gpu.signed-mode",
    Kind.NOT_GENUINE,
    "The GPUs and the driver disagree about the multi-GPU mode",
    DISTRUST,
)
GPU_STATED_ARCH = Check(
    "gpu.stated-arch", Kind.NOT_GENUINE, "The GPUs' certificates name another architecture", DISTRUST
)
GPU_FIRMWARE_ID = Check(
    "gpu.firmware-id", Kind.NOT_GENUINE, "A report names other firmware than its certificate", DISTRUST
)
SWITCH_TOPOLOGY = Check(
    "switch.topology",
    Kind.NOT_GENUINE,
    "The GPUs and the switches are not wired to each other, and to nothing else",
    "Pass all GPUs and switches of one board to the VM. If they are, do not trust this machine.",
)
GPU_DEVTOOLS = Check(
    "gpu.devtools",
    Kind.NOT_ALLOWED,
    "The GPUs are in devtools mode, which lets the host read their memory",
    "Ask the host's operator to set the CC mode to `on`, then stop and start the VM.",
)

NRAS_MISSING = Check(
    "nras.missing",
    Kind.COULD_NOT_CHECK,
    "There is no answer from NRAS, so the devices' firmware was not checked",
    "Send the evidence to NRAS, and give its response and its JWKS too.",
)
NRAS_MALFORMED = Check(
    "nras.malformed",
    Kind.NOT_GENUINE,
    "The NRAS answer cannot be read",
    "Give the response and the JWKS as NRAS sent them.",
)
NRAS_UNKNOWN_KEY = Check(
    "nras.unknown-key",
    Kind.COULD_NOT_CHECK,
    "The key that signed the NRAS answer is not in the JWKS",
    "NRAS drops its keys within days. Use the JWKS from the time of the answer, or attest again.",
)
NRAS_SIGNER = Check(
    "nras.signer", Kind.NOT_GENUINE, "The NRAS signing key is not under a trusted root", TEST_ROOTS
)
NRAS_SIGNATURE = Check("nras.signature", Kind.NOT_GENUINE, "An NRAS token's signature is wrong", DISTRUST)
NRAS_ISSUER = Check(
    "nras.issuer",
    Kind.NOT_GENUINE,
    "The answer is not from NVIDIA's production service",
    "Attest with the production NRAS, not the staging or development one.",
)
NRAS_VALIDITY = Check(
    "nras.validity",
    Kind.COULD_NOT_CHECK,
    "The NRAS answer or its key is not valid at this time",
    "An answer lasts an hour. Attest again and check the clock, or verify as of the time of the recording.",
)
NRAS_NONCE = Check("nras.nonce", Kind.NOT_GENUINE, "NRAS answered for another nonce", REPLAY)
NRAS_DEVICES = Check(
    "nras.devices", Kind.NOT_GENUINE, "The NRAS answer is not for exactly these devices", DISTRUST
)
NRAS_DIGEST = Check(
    "nras.digest", Kind.NOT_GENUINE, "A device's token does not belong to the overall token", DISTRUST
)
NRAS_CLAIMS_VERSION = Check(
    "nras.claims-version",
    Kind.COULD_NOT_CHECK,
    "The NRAS answer has a claims version that this version of Sealgate does not read",
    "Ask NRAS for claims version 3.0 or 4.0.",
)
NRAS_RESULT = Check(
    "nras.result",
    Kind.NOT_GENUINE,
    "NRAS rejected the GPU evidence",
    "Look the code up in NVIDIA's attestation troubleshooting guide. Until then, do not trust this machine.",
)
NRAS_NO_VERDICT = Check(
    "nras.no-verdict",
    Kind.COULD_NOT_CHECK,
    "NRAS could not judge the GPU evidence",
    "NVIDIA's own services failed. Try again later.",
)
NRAS_REVOKED = Check(
    "nras.revoked",
    Kind.NOT_GENUINE,
    "NVIDIA has revoked a certificate of a device or of its firmware",
    "Update the driver and the VBIOS. If it persists, use another machine.",
)
NRAS_ARCHITECTURE = Check(
    "nras.architecture",
    Kind.NOT_ALLOWED,
    "NRAS does not attest devices of this architecture",
    'Use GPUs that NVIDIA supports for confidential computing, and `nras_api = "v4"`.',
)
NRAS_REQUEST = Check(
    "nras.request",
    Kind.COULD_NOT_CHECK,
    "NRAS did not understand the request",
    "Check `nras_url` and `nras_api`, and that no proxy changes the request. Else update Sealgate.",
)
NRAS_RIM_MISSING = Check(
    "nras.rim-missing",
    Kind.COULD_NOT_CHECK,
    "NVIDIA has published no reference manifest (RIM) for this firmware",
    "This is neither tampering nor an outage. Install a driver and VBIOS that NVIDIA supports for "
    "confidential computing, or ask NVIDIA to publish the manifest.",
)
NRAS_RECORDS = Check(
    "nras.records",
    Kind.COULD_NOT_CHECK,
    "A manifest or certificate that NRAS relies on is faulty, expired or unknown",
    "Trying again will not help. Update the driver and the VBIOS, or report the code to NVIDIA.",
)
NRAS_MEASUREMENTS = Check(
    "nras.measurements",
    Kind.NOT_GENUINE,
    "A device's firmware does not match NVIDIA's reference values",
    _POWER_CYCLE,
)
NRAS_CLAIM = Check(
    "nras.claim",
    Kind.NOT_GENUINE,
    "A device's token lacks a required claim, or has a bad value for it",
    "Look the claim up in NVIDIA's attestation claims guide. Until then, do not trust this machine.",
)

RIM_ROOT = Check("rim.root", Kind.NOT_GENUINE, "A manifest's signer is not under a trusted root", TEST_ROOTS)
RIM_CHAIN = Check(
    "rim.chain",
    Kind.NOT_GENUINE,
    "A manifest's certificates do not form a signer's chain",
    "Fetch it from NVIDIA's RIM service yourself, and do not trust the source of this copy.",
)
RIM_SIGNATURE = Check(
    "rim.signature",
    Kind.NOT_GENUINE,
    "A manifest's XML signature does not verify",
    "Fetch it again from NVIDIA's RIM service. Even a change of indentation breaks the signature.",
)
RIM_VALIDITY = Check(
    "rim.validity",
    Kind.COULD_NOT_CHECK,
    "A manifest's signer is not valid at this time",
    "Fetch the manifest again and check the clock. If NVIDIA has not signed it anew, update that firmware.",
)
RIM_MISSING = Check(
    "rim.missing", Kind.COULD_NOT_CHECK, "There is no reference manifest (RIM) for this firmware", _GATHER
)
RIM_VERSION = Check(
    "rim.version", Kind.COULD_NOT_CHECK, "A manifest is for other firmware than the devices run", _GATHER
)
RIM_CONFLICT = Check(
    "rim.conflict",
    Kind.COULD_NOT_CHECK,
    "The driver's and the VBIOS's manifests both claim a measurement",
    "Use a driver and a VBIOS that NVIDIA lists together for confidential computing.",
)
RIM_MEASUREMENTS = Check(
    "rim.measurements",
    Kind.NOT_GENUINE,
    "A device's firmware does not match NVIDIA's reference values",
    _POWER_CYCLE,
)

OCSP_MALFORMED = Check("ocsp.malformed", Kind.NOT_GENUINE, "An OCSP answer cannot be read", _GATHER)
OCSP_SIGNATURE = Check(
    "ocsp.signature",
    Kind.NOT_GENUINE,
    "An OCSP answer is not signed by the certificate's issuer or its responder",
    "Ask NVIDIA's OCSP service yourself, and do not trust the source of this copy.",
)
OCSP_REVOKED = Check(
    "ocsp.revoked",
    Kind.NOT_GENUINE,
    "NVIDIA has revoked a certificate of a device or of its firmware, or put it on hold",
    "For a manifest's signer, update that driver or VBIOS. For a device, use another machine.",
)
OCSP_UNKNOWN = Check(
    "ocsp.unknown",
    Kind.COULD_NOT_CHECK,
    "NVIDIA's OCSP service does not know a certificate",
    "Gather the endorsements again. If it lasts, ask NVIDIA whether this is a production device.",
)
OCSP_VALIDITY = Check(
    "ocsp.validity",
    Kind.COULD_NOT_CHECK,
    "An OCSP answer is from the future, or its responder was not valid when it signed",
    "Check the clock, or verify as of the time of the recording.",
)
OCSP_MISSING = Check(
    "ocsp.missing", Kind.COULD_NOT_CHECK, "A certificate's revocation was not checked", _GATHER
)
OCSP_UNRELATED = Check(
    "ocsp.unrelated",
    Kind.COULD_NOT_CHECK,
    "An OCSP answer is about a certificate that was not given, so its signer cannot be checked",
    "Give the device evidence or the manifest that it is about, or leave it out.",
)
