"""Ways in which a CPU's evidence can fail verification."""

from sealgate.errors import Check, Kind

DISTRUST = "Do not trust this machine. If the evidence was copied by hand, check that it is whole."
TEST_ROOTS = "Simulated evidence needs a policy that lists its `test_roots`. Trust no other root."
REPLAY = "The evidence is replayed or was made for something else. Attest again."

REPORT_DATA = Check(
    "binding.report-data", Kind.NOT_GENUINE, "The CPU signed other report data than expected", REPLAY
)
CPU_ROOT = Check("cpu.root", Kind.NOT_GENUINE, "The CPU's evidence is not under a trusted root", TEST_ROOTS)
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
TDX_QUOTE = Check("tdx.quote", Kind.NOT_GENUINE, "The TDX quote does not verify", DISTRUST)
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
SNP_SIGNATURE = Check("snp.signature", Kind.NOT_GENUINE, "The report's signature does not verify", DISTRUST)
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

AZURE_RUNTIME_CLAIMS = Check(
    "azure.runtime-claims",
    Kind.NOT_GENUINE,
    "The CPU did not sign the runtime claims in Azure's HCL report",
    "Give the HCL report from which the TD quote was made, unaltered.",
)
AZURE_QUOTE_SIGNATURE = Check(
    "azure.quote-signature", Kind.NOT_GENUINE, "The vTPM quote is not signed by this VM's key", DISTRUST
)
AZURE_PCRS = Check(
    "azure.pcrs",
    Kind.NOT_GENUINE,
    "The PCR values are not those that the vTPM quoted",
    "Collect the values and the quote together.",
)
