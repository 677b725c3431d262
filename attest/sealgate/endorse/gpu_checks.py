"""The ways in which asking NVIDIA can fail, other than an outage of NRAS."""

from sealgate.errors import Check, Kind

_ROUTE = "Try again later. If it lasts, check `{}` and this machine's route, proxy and CA certificates."


def _check(id: str, message: str, next_step: str) -> Check:
    return Check(id, Kind.COULD_NOT_CHECK, message, next_step)


NRAS_API = _check(
    "nras.api",
    "Version 3 of the NRAS API cannot read the reports of drivers from CUDA 13.5 on",
    'Set `nras_api = "v4"` under `[vendors]`.',
)
RIM_UNREACHABLE = _check("rim.unreachable", "NVIDIA's RIM service is not available", _ROUTE.format("rim_url"))
RIM_BAD_ANSWER = _check(
    "rim.bad-answer",
    "NVIDIA's RIM service gave no usable answer",
    "Check `rim_url`. HTTP 401 or 403 means that `nras_service_key_file` needs a valid key.",
)
RIM_UNPUBLISHED = _check(
    "rim.unpublished",
    "NVIDIA has published no reference manifest (RIM) for this firmware",
    "This is neither tampering nor an outage. Install a driver and VBIOS that NVIDIA supports for "
    "confidential computing, or ask NVIDIA to publish the manifest.",
)
OCSP_UNREACHABLE = _check(
    "ocsp.unreachable", "NVIDIA's OCSP service is not available", _ROUTE.format("ocsp_url")
)
OCSP_BAD_ANSWER = _check(
    "ocsp.bad-answer",
    "NVIDIA's OCSP service gave no usable answer",
    "Check `ocsp_url`. UNAUTHORIZED means that it does not answer for this issuer.",
)
