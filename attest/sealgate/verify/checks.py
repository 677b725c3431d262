"""Ways in which evidence can fail verification."""

from sealgate.errors import Check, Kind

_DISTRUST = "Do not trust this machine. If the evidence was copied by hand, check that it is whole."
_TEST_ROOTS = "Simulated evidence needs a policy that lists its `test_roots`. Trust no other root."
_REPLAY = "The evidence is replayed or was made for something else. Attest again."

REPORT_DATA = Check(
    "binding.report-data", Kind.NOT_GENUINE, "The CPU signed other report data than expected", _REPLAY
)
CPU_ROOT = Check("cpu.root", Kind.NOT_GENUINE, "The CPU's evidence is not under a trusted root", _TEST_ROOTS)
CPU_ENDORSEMENT_MISSING = Check(
    "cpu.endorsement-missing",
    Kind.COULD_NOT_CHECK,
    "A document from the CPU's vendor is missing",
    "Fetch it from Intel PCS or AMD KDS, and give it with the evidence.",
)
CPU_VALIDITY = Check(
    "cpu.validity",
    Kind.COULD_NOT_CHECK,
    "A document from the CPU's vendor is not valid at this time",
    "Fetch it again and check the clock, or verify as of the time of the recording.",
)

TDX_COLLATERAL = Check(
    "tdx.collateral",
    Kind.NOT_GENUINE,
    "Intel's collateral is damaged or altered",
    "Fetch it again, and keep the signed JSON byte for byte.",
)
TDX_COLLATERAL_SIGNER = Check(
    "tdx.collateral-signer",
    Kind.NOT_GENUINE,
    "The collateral is not signed by Intel's TCB signing key",
    "Fetch the collateral from Intel PCS yourself, and do not trust the source of this copy.",
)
TDX_FMSPC = Check(
    "tdx.fmspc",
    Kind.COULD_NOT_CHECK,
    "The TCB info is for another kind of platform",
    "Fetch the TCB info for the quote's FMSPC.",
)
TDX_PCK_CRL = Check(
    "tdx.pck-crl",
    Kind.COULD_NOT_CHECK,
    "The PCK revocation list is from another CA",
    "Fetch the list of the CA that issued the quote's PCK certificate.",
)
TDX_QUOTING_ENCLAVE = Check(
    "tdx.quoting-enclave",
    Kind.COULD_NOT_CHECK,
    "The quoting enclave is older than any that Intel still lists",
    "Ask the host's operator to update Intel's quote generation service.",
)
TDX_REVOKED = Check(
    "tdx.revoked", Kind.NOT_GENUINE, "Intel has revoked a certificate of this quote", "Use another machine."
)
TDX_QUOTE = Check("tdx.quote", Kind.NOT_GENUINE, "The TDX quote does not verify", _DISTRUST)
TDX_EVENT_LOG = Check(
    "tdx.event-log",
    Kind.NOT_GENUINE,
    "The event log does not replay to the quote's RTMRs",
    "The log is altered or from another boot. Collect the log and the quote together.",
)

SNP_CHAIN = Check(
    "snp.chain",
    Kind.NOT_GENUINE,
    "AMD's certificates do not form the chain for this report",
    "Give the VCEK with the ASK and ARK of its product, or the VLEK with the ASVK and ARK.",
)
SNP_SIGNATURE = Check("snp.signature", Kind.NOT_GENUINE, "The report's signature does not verify", _DISTRUST)
SNP_CHIP_ID = Check(
    "snp.chip-id",
    Kind.NOT_GENUINE,
    "The VCEK belongs to another chip",
    "Fetch the VCEK for the report's chip id.",
)
SNP_CERTIFICATE_TCB = Check(
    "snp.certificate-tcb",
    Kind.NOT_GENUINE,
    "The certificate is for other firmware levels than the report's",
    "Fetch the certificate for the reported TCB. After a firmware update, the host's copy may be stale.",
)
SNP_CRL = Check(
    "snp.crl",
    Kind.COULD_NOT_CHECK,
    "The revocation list is not one that this chain's root signed",
    "Fetch the list for this product from AMD KDS.",
)
SNP_REVOKED = Check(
    "snp.revoked",
    Kind.NOT_GENUINE,
    "AMD has revoked the intermediate certificate",
    "Fetch the current chain and VCEK from AMD KDS.",
)

GPU_ROOT = Check("gpu.root", Kind.NOT_GENUINE, "A GPU's certificate is not under a trusted root", _TEST_ROOTS)
GPU_CHAIN = Check("gpu.chain", Kind.NOT_GENUINE, "A GPU's certificates do not form a chain", _DISTRUST)
GPU_SIGNATURE = Check("gpu.signature", Kind.NOT_GENUINE, "A GPU's signature does not verify", _DISTRUST)
GPU_NONCE = Check("gpu.nonce", Kind.NOT_GENUINE, "A GPU signed another nonce than expected", _REPLAY)
GPU_DUPLICATE = Check("gpu.duplicate", Kind.NOT_GENUINE, "One GPU is listed more than once", _DISTRUST)
GPU_SIGNED_MODE = Check(
    "gpu.signed-mode",
    Kind.NOT_GENUINE,
    "The GPUs and the driver disagree about the multi-GPU mode",
    _DISTRUST,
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
    "There is no answer from NRAS, so the GPUs' firmware was not checked",
    "Send the GPU evidence to NRAS, and give its response and its JWKS too.",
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
    "nras.signer", Kind.NOT_GENUINE, "The NRAS signing key is not under a trusted root", _TEST_ROOTS
)
NRAS_SIGNATURE = Check("nras.signature", Kind.NOT_GENUINE, "An NRAS token's signature is wrong", _DISTRUST)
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
NRAS_NONCE = Check("nras.nonce", Kind.NOT_GENUINE, "NRAS answered for another nonce", _REPLAY)
NRAS_DEVICES = Check(
    "nras.devices", Kind.NOT_GENUINE, "The NRAS answer is not for exactly these GPUs", _DISTRUST
)
NRAS_DIGEST = Check(
    "nras.digest", Kind.NOT_GENUINE, "A GPU's token does not belong to the overall token", _DISTRUST
)
NRAS_CLAIMS_VERSION = Check(
    "nras.claims-version",
    Kind.COULD_NOT_CHECK,
    "The NRAS answer has a claims version that this version of Sealgate does not read",
    "Ask NRAS for claims version 3.0.",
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
    "Try again later. Code 5009 means that NVIDIA has no reference values for this driver or VBIOS.",
)
NRAS_MEASUREMENTS = Check(
    "nras.measurements",
    Kind.NOT_GENUINE,
    "A GPU's firmware does not match NVIDIA's reference values",
    "Stop and start the VM, since a reboot does not reset the GPU. If it persists, do not trust the machine.",
)
NRAS_CLAIM = Check(
    "nras.claim",
    Kind.NOT_GENUINE,
    "A GPU's token lacks a required claim, or has a bad value for it",
    "Look the claim up in NVIDIA's attestation claims guide. Until then, do not trust this machine.",
)
