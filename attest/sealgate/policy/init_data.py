"""Confidential Containers' init-data, and the digest of it that a host puts into a VM's launch."""

import base64
import binascii
import hashlib
import re
import tomllib
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from sealgate.documents.files import decode_text
from sealgate.documents.model import Document
from sealgate.documents.parsing import parse_toml
from sealgate.errors import InputError

ANNOTATION = "io.katacontainers.config.hypervisor.cc_init_data"
MAX_TOML_BYTES = 16 << 20  # the agent's own limit on a policy

# In YAML, in JSON, and in JSON inside a string, as kubectl keeps the last applied manifest.
_IN_MANIFEST = re.compile(re.escape(ANNOTATION) + r"""[\\"']*+:[\s\\"'|>-]*+([A-Za-z0-9+/=]*+)""")
_GZIP_IN_BASE64 = "H4sI"
_GZIP_WINDOW = 16 + zlib.MAX_WBITS


class _Contents(Document):
    version: Literal["0.1.0"]
    algorithm: Literal["sha256", "sha384", "sha512"]
    data: dict[str, str]


@dataclass(frozen=True)
class InitData:
    algorithm: str
    digest: bytes
    files: dict[str, str]
    is_bare_toml: bool = False  # an editor may have changed it since it went into the annotation

    @property
    def mr_config_id(self) -> bytes:
        return self.digest[:48].ljust(48, b"\0")

    @property
    def host_data(self) -> bytes:
        return self.digest[:32]


def read_init_data(data: bytes, source: str) -> InitData:
    """From Kubernetes manifests, from the annotation's value alone, or from the TOML itself."""
    text = decode_text(data, source)
    value = "".join(text.split()).strip("\"'")
    if value.startswith(_GZIP_IN_BASE64):
        return _parse(_unpack(value, source), source)
    if (values := set(_IN_MANIFEST.findall(text))) and not _is_toml(text):
        unpacked = _unpack(values.pop(), source)
        if any(_unpack(other, source) != unpacked for other in values):
            raise InputError(
                f"{source} has pods with different init-data", next_step="Give one pod or deployment."
            )
        return _parse(unpacked, source)
    if not re.search(r"""(?m)^[ \t]*["']?algorithm["']?[ \t]*=""", text):
        raise InputError(
            f"{source} has no init-data: it is not the TOML, and has no annotation {ANNOTATION}",
            next_step="Give the output of `helm template` or `helm get manifest`, with server.enabled.",
        )
    if text.encode() != data:
        raise InputError(
            f"{source} has CRLF line ends, a byte order mark or UTF-16, and each changes the digest",
            next_step="Give the manifests or the annotation instead: they carry the exact bytes.",
        )
    return replace(_parse(data, source), is_bare_toml=True)


def _is_toml(text: str) -> bool:
    try:
        tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError):
        return False
    return True


def _unpack(value: str, source: str) -> bytes:
    stream = zlib.decompressobj(_GZIP_WINDOW)
    try:
        toml = stream.decompress(base64.b64decode(value.encode(), validate=True), MAX_TOML_BYTES + 1)
    except (binascii.Error, zlib.error):
        toml = b""
    if len(toml) > MAX_TOML_BYTES:
        raise InputError(f"{source}: the init-data is larger than the limit of {MAX_TOML_BYTES:,} bytes")
    # Kata's two runtimes disagree about what follows a first gzip stream.
    if not (toml and stream.eof) or stream.unused_data:
        raise InputError(
            f"{source}: the annotation is not base64 of one whole gzip stream",
            next_step="Check that it was not cut short or wrapped.",
        )
    return toml


def _parse(toml: bytes, source: str) -> InitData:
    try:
        contents = parse_toml(_Contents, toml.decode(), Path(source))
    except UnicodeDecodeError:
        raise InputError(f"{source}: the init-data is not UTF-8") from None
    return InitData(contents.algorithm, hashlib.new(contents.algorithm, toml).digest(), contents.data)
