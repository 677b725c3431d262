"""The few TPM 2.0 commands that Azure's vTPM needs, sent straight to the kernel's device."""

import errno
import os
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sealgate.collect import checks
from sealgate.evidence.azure import TPM_SHA256, TPM_SIGNATURE_HEADER
from sealgate.evidence.reader import Reader

_NV_DEFINE_SPACE, _NV_WRITE, _NV_READ, _NV_READ_PUBLIC = 0x12A, 0x137, 0x14E, 0x169
_QUOTE, _PCR_READ = 0x158, 0x17E
_NO_SESSIONS, _SESSIONS = 0x8001, 0x8002
_OWNER = 0x40000001
_EMPTY_PASSWORD = struct.pack(">IIHBH", 9, 0x40000009, 0, 0, 0)
_OWNER_READS_AND_WRITES = 1 << 17 | 1 << 1
_RSASSA = 0x0014
_NO_SUCH_HANDLE = 0x18B
_TRY_AGAIN = (0x908, 0x90A, 0x922)  # yielded, testing, retry
_ATTEMPTS = 5
_HEADER = struct.Struct(">HII")
_MAX_RESPONSE_BYTES = 4096
_NV_BYTES_AT_ONCE = 1024
_PCRS_AT_ONCE = 8


def _sized(data: bytes) -> bytes:
    return struct.pack(">H", len(data)) + data


def _selection(pcrs: Sequence[int]) -> bytes:
    return struct.pack(">IHB", 1, TPM_SHA256, 3) + sum(1 << index for index in pcrs).to_bytes(3, "little")


class Tpm:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def nv_size(self, index: int) -> int | None:
        """None if the index is not defined."""
        code, answer = self._exchange(_NV_READ_PUBLIC, [index], b"", authorised=False)
        if code == _NO_SUCH_HANDLE:
            return None
        _require_success(_NV_READ_PUBLIC, code)
        return int.from_bytes(answer.sized(2, "the index's description")[-2:])

    def nv_define(self, index: int, size: int) -> None:
        public = struct.pack(">IHIHH", index, TPM_SHA256, _OWNER_READS_AND_WRITES, 0, size)
        self._run(_NV_DEFINE_SPACE, [_OWNER], _sized(b"") + _sized(public))

    def nv_write(self, index: int, data: bytes) -> None:
        self._run(_NV_WRITE, [_OWNER, index], _sized(data) + bytes(2))

    def nv_read(self, index: int, size: int) -> bytes:
        spans = (
            struct.pack(">HH", min(_NV_BYTES_AT_ONCE, size - at), at)
            for at in range(0, size, _NV_BYTES_AT_ONCE)
        )
        return b"".join(self._run(_NV_READ, [_OWNER, index], span).sized(2, "data") for span in spans)

    def read_pcrs(self, pcrs: Sequence[int]) -> tuple[bytes, ...]:
        values = []
        for start in range(0, len(pcrs), _PCRS_AT_ONCE):
            batch = pcrs[start : start + _PCRS_AT_ONCE]
            answer = self._run(_PCR_READ, [], _selection(batch), authorised=False)
            answer.take(4 + len(_selection(batch)) + 4, "the counter, selection and count")
            for _ in batch:
                answer.take(2, "a PCR's size")
                values.append(answer.take(32, "a PCR"))
        return tuple(values)

    def quote(self, key: int, nonce: bytes, pcrs: Sequence[int]) -> tuple[bytes, bytes]:
        """The message, and its RSA signature."""
        scheme = struct.pack(">HH", _RSASSA, TPM_SHA256)
        answer = self._run(_QUOTE, [key], _sized(nonce) + scheme + _selection(pcrs))
        message = answer.sized(2, "the quote")
        answer.take(len(TPM_SIGNATURE_HEADER) - 2, "the signature's scheme")
        return message, answer.sized(2, "the signature")

    def _run(self, command: int, handles: list[int], parameters: bytes, *, authorised: bool = True) -> Reader:
        code, answer = self._exchange(command, handles, parameters, authorised=authorised)
        _require_success(command, code)
        if authorised:
            answer.take(4, "the parameters' size")
        return answer

    def _exchange(
        self, command: int, handles: list[int], parameters: bytes, *, authorised: bool
    ) -> tuple[int, Reader]:
        body = struct.pack(f">{len(handles)}I", *handles) + _EMPTY_PASSWORD * authorised + parameters
        header = _HEADER.pack(_SESSIONS if authorised else _NO_SESSIONS, _HEADER.size + len(body), command)
        for _ in range(_ATTEMPTS):
            os.write(self._descriptor, header + body)
            response = self._response()
            answer = Reader(response, checks.VTPM_FAILED, "big")
            tag, size, code = _HEADER.unpack(answer.take(_HEADER.size, "a TPM's header"))
            if tag not in (_NO_SESSIONS, _SESSIONS) or size != len(response):
                raise checks.VTPM_FAILED.error("a TPM's response", "something else")
            if code not in _TRY_AGAIN:
                break
        return code, answer

    def _response(self) -> bytes:
        response = b""
        while chunk := os.read(self._descriptor, _MAX_RESPONSE_BYTES - len(response)):
            response += chunk
            if len(response) >= max(_HEADER.size, int.from_bytes(response[2:6])):
                break
        return response


def _require_success(command: int, code: int) -> None:
    if code:
        raise checks.VTPM_FAILED.error(f"success for TPM command {command:#x}", f"response code {code:#x}")


@contextmanager
def open_tpm(device: Path) -> Iterator[Tpm]:
    try:
        # Commands are writes, which would damage a file or a disk.
        if not stat.S_ISCHR(device.stat().st_mode):
            raise checks.VTPM_UNAVAILABLE.error(f"a TPM at {device}", "not a character device")
        descriptor = os.open(device, os.O_RDWR | os.O_NOCTTY)
    except OSError as error:
        raise checks.VTPM_UNAVAILABLE.error(f"a TPM at {device}", _named(error)) from None
    try:
        yield Tpm(descriptor)
    except OSError as error:
        raise checks.VTPM_FAILED.error(f"an answer from {device}", _named(error)) from None
    finally:
        os.close(descriptor)


def _named(error: OSError) -> str:
    return f"{errno.errorcode.get(error.errno or 0)} ({error.strerror})"
