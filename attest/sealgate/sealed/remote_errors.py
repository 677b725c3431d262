"""What a failed request to object storage means.

The library's messages quote whole URLs and the store's answer, which can repeat a signature. So they are
searched for known signs, and never passed on.
"""

import re
from typing import NamedTuple

from sealgate.errors import Check
from sealgate.sealed import checks


class Trouble(NamedTuple):
    check: Check
    observed: str
    may_pass: bool = False


_WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "PermanentRedirect")
_PASSING_STATUSES = (408, 429)
_SIGNS = {
    "latest/api/token|latest/meta-data|AssumeRoleWithWebIdentity": Trouble(
        checks.STORE_DENIED, "no credentials in AWS_*, and none from the machine's or pod's role", True
    ),
    "BareRedirect": Trouble(checks.STORE_REGION, "a redirect to another region"),
    r"InvalidCertificate\(": Trouble(
        checks.STORE_UNREACHABLE, "a TLS certificate that is not trusted for this host"
    ),
    "MissingContentLength": Trouble(checks.STORE_UNREACHABLE, "an answer with no Content-Length"),
    "kind: Redirect": Trouble(checks.STORE_UNREACHABLE, "a redirect to http://, or too many redirects"),
    "dns error": Trouble(checks.STORE_UNREACHABLE, "a host name that has no address", True),
    "kind: Timeout|TimedOut": Trouble(checks.STORE_UNREACHABLE, "no answer in time", True),
    "ConnectionRefused": Trouble(checks.STORE_UNREACHABLE, "a refused connection", True),
    "kind: Connect": Trouble(checks.STORE_UNREACHABLE, "no connection, or no TLS on it", True),
}


def http_status(error: Exception) -> int | None:
    found = re.search(r"non-2xx status code: (\d{3})", str(error))
    return int(found[1]) if found else None


def trouble_from(error: Exception) -> Trouble:
    text, status = str(error), http_status(error)
    if trouble := next((trouble for sign, trouble in _SIGNS.items() if re.search(sign, text)), None):
        return trouble
    if status is None:
        return Trouble(checks.STORE_UNREACHABLE, "a dropped connection or a broken answer", True)
    code = found[1] if (found := re.search(r"<Code>([A-Za-z]{1,48})</Code>", text)) else ""
    observed = f"HTTP {status} {code}".strip()
    if code in _WRONG_REGION:
        region = re.search(r"<Region>([a-z0-9-]{1,32})</Region>", text)
        return Trouble(checks.STORE_REGION, f"a bucket in {region[1]}" if region else observed)
    if isinstance(error, FileNotFoundError):
        return Trouble(checks.MISSING_FILE, observed)
    if status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
        return Trouble(checks.STORE_DENIED, observed)
    may_pass = status >= 500 or status in _PASSING_STATUSES or code == "RequestTimeout"
    return Trouble(checks.STORE_UNREACHABLE, observed, may_pass)
