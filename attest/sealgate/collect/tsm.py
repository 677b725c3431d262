"""TDX quotes and SEV-SNP reports through the kernel's configfs-tsm interface."""

import errno
import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sealgate.collect import checks
from sealgate.errors import Check, Refusal
from sealgate.evidence import snp, tdx
from sealgate.evidence.types import CpuEvidence, Tee

_MAX_BLOB_BYTES = 256 << 10
_PROVIDERS: dict[str, Tee] = {"tdx_guest": "tdx", "sev_guest": "snp"}

_DENIED = dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), checks.TSM_PERMISSION)
_ON_MKDIR = {
    **_DENIED,
    **dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.ENXIO), checks.TSM_UNAVAILABLE),
}
_ON_REPORT: dict[Tee, dict[int, Check]] = {
    "tdx": {
        **_DENIED,
        errno.EIO: checks.TSM_QUOTE_SERVICE,
        errno.ETIMEDOUT: checks.TSM_QUOTE_SERVICE,
        errno.EBUSY: checks.TSM_BUSY,
    },
    "snp": {
        **_DENIED,
        errno.ENOTTY: checks.TSM_DISABLED,
        # Hosts throttle requests, and in the end the driver gives up.
        errno.EAGAIN: checks.TSM_BUSY,
        errno.ETIMEDOUT: checks.TSM_BUSY,
        errno.EBUSY: checks.TSM_BUSY,
    },
}

# The kernel makes one report at a time, and hosts throttle guests that ask for many.
_lock = threading.Lock()


def cpu_evidence(tsm_dir: Path, report_data: bytes) -> CpuEvidence:
    with _lock, _own_entry(tsm_dir) as entry:
        with _explained(_ON_MKDIR, f"a configfs-tsm provider in {tsm_dir}"):
            provider = _read(entry / "provider").decode(errors="replace").strip()
        if provider not in _PROVIDERS:
            # What was read is not shown: in a folder that is not configfs, it could be any file.
            raise checks.TSM_PROVIDER.error(" or ".join(_PROVIDERS), "another provider")
        tee = _PROVIDERS[provider]
        with _explained(_ON_REPORT[tee], f"a report from {provider}"):
            (entry / "inblob").write_bytes(report_data)  # takes effect on closing
            report = _read(entry / "outblob")
            table = _read(entry / "auxblob") if tee == "snp" and (entry / "auxblob").exists() else b""
            generation = _read(entry / "generation").decode(errors="replace").strip()
    if generation != "1":
        raise checks.TSM_INTERFERENCE.error("generation 1, after our one write", "another")
    if _signed_data(tee, report) != report_data:
        raise checks.TSM_INTERFERENCE.error(report_data, "other report data")
    return CpuEvidence(tee=tee, report=report, certificate_table=table or None)


@contextmanager
def _own_entry(tsm_dir: Path) -> Iterator[Path]:
    entry = tsm_dir / f"sealgate-{secrets.token_hex(8)}"
    with _explained(_ON_MKDIR, f"to make an entry in {tsm_dir}"):
        entry.mkdir(mode=0o700)
    try:
        yield entry
    finally:
        with suppress(OSError):
            entry.rmdir()


@contextmanager
def _explained(advice: dict[int, Check], expected: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        number = error.errno or 0
        observed = f"{errno.errorcode.get(number, number)} ({os.strerror(number)})"
        raise advice.get(number, checks.TSM_FAILED).error(expected, observed) from None


def _read(path: Path) -> bytes:
    # Unlike a file object, os.read reports EAGAIN. It repeats a read that EINTR cut short.
    data = b""
    with path.open("rb", buffering=0) as file:
        while chunk := os.read(file.fileno(), _MAX_BLOB_BYTES):
            data += chunk
            if len(data) > _MAX_BLOB_BYTES:
                raise checks.TSM_FAILED.error(f"at most {_MAX_BLOB_BYTES:,} bytes in {path.name}", "more")
    return data


def _signed_data(tee: Tee, report: bytes) -> bytes:
    if tee == "tdx" and not any(report):
        # The read succeeds like this when the host's quote service is misconfigured.
        raise checks.TSM_QUOTE_SERVICE.error("a quote", "an empty one")
    try:
        return (tdx.parse_quote(report) if tee == "tdx" else snp.parse_report(report)).report_data
    except Refusal as refusal:
        raise checks.TSM_FAILED.error(refusal.failures[0].expected, f"{len(report)} other bytes") from None
