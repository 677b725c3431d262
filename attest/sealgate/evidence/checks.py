"""Ways in which evidence can be unreadable."""

from sealgate.errors import Check, Kind

TDX_MALFORMED = Check(
    "tdx.malformed",
    Kind.NOT_GENUINE,
    "The TDX quote cannot be read",
    "Collect the quote again. If it is empty, check the host's quote generation service.",
)
EVENT_LOG_MALFORMED = Check(
    "tdx.event-log-malformed",
    Kind.NOT_GENUINE,
    "The event log cannot be read",
    "Give the whole CCEL table, or dstack's JSON event log, as the guest wrote it.",
)
SNP_MALFORMED = Check(
    "snp.malformed",
    Kind.NOT_GENUINE,
    "The SEV-SNP report cannot be read",
    "Collect the report again. A newer CPU or report version needs a newer Sealgate.",
)
SNP_TABLE_MALFORMED = Check(
    "snp.certificate-table",
    Kind.NOT_GENUINE,
    "The host's SEV-SNP certificate table cannot be read",
    "Ask the host's operator to repair the table or to leave it empty.",
)
AZURE_MALFORMED = Check(
    "azure.malformed",
    Kind.NOT_GENUINE,
    "Azure's HCL report or vTPM quote cannot be read",
    "Collect both again, and quote the SHA-256 PCRs. A newer paravisor may need a newer Sealgate.",
)
GPU_MALFORMED = Check(
    "gpu.malformed",
    Kind.NOT_GENUINE,
    "A GPU's or switch's attestation report cannot be read",
    "Collect the report again, as the driver returns it.",
)
GPU_REPORT_FORMAT = Check(
    "gpu.report-format",
    Kind.COULD_NOT_CHECK,
    "The GPU's report has a format that this version of Sealgate does not read",
    "Use an older driver, or a newer Sealgate.",
)
RIM_MALFORMED = Check(
    "rim.malformed",
    Kind.NOT_GENUINE,
    "A reference manifest (RIM) cannot be read",
    "Fetch it again from NVIDIA's RIM service, and keep it as it came.",
)
