"""TDX quotes and PCK certificates."""

import hashlib
import struct
from collections.abc import Sequence

from cryptography import x509
from cryptography.hazmat import asn1
from cryptography.hazmat.primitives.asymmetric import ec

from sealgate.simulate.pki import (
    LIFETIME,
    Period,
    Signer,
    der,
    extension,
    issue,
    public_point,
    raw_signature,
    stable_bytes,
)
from sealgate.simulate.simulation import Simulation

FMSPC = bytes.fromhex("51a51a000000")
PPID = stable_bytes("PPID", 16)
MRTD = stable_bytes("MRTD", 48)
RTMRS = (*(stable_bytes(f"RTMR{index}", 48) for index in range(3)), bytes(48))

CPU_SVN = bytes([3, 3, 2, 2, 4, 1, 0, 5]).ljust(16, b"\0")
OUTDATED_CPU_SVN = bytes([2, 2, 2, 2, 3, 1, 0, 5]).ljust(16, b"\0")
PCE_SVN = 11
TEE_TCB_SVN = bytes([6, 1, 3]).ljust(16, b"\0")  # module version, module generation, microcode

QE_SIGNER = stable_bytes("quoting enclave signer", 32)
QE_ATTRIBUTES = b"\x11".ljust(16, b"\0")
QE_PRODUCT = 2
QE_SVN = 4

DEBUG = 1 << 0
SEPT_VE_DISABLE = 1 << 28

_INTEL_QE_VENDOR = bytes.fromhex("939a7233f79c4ca9940a0db3957f0607")
_SGX_EXTENSION = "1.2.840.113741.1.13.1"
_XFAM = 0x602E7
_SEQUENCE, _ENUMERATED = 0x30, 0x0A


def _sgx_field(suffix: str, value: bytes) -> bytes:
    return der(_SEQUENCE, asn1.encode_der(x509.ObjectIdentifier(f"{_SGX_EXTENSION}.{suffix}")) + value)


def mint_pck(
    simulation: Simulation,
    *,
    cpu_svn: bytes = CPU_SVN,
    fmspc: bytes = FMSPC,
    ppid: bytes = PPID,
    valid: Period = LIFETIME,
) -> Signer:
    """The platform's key and certificate, which states its firmware levels."""
    levels: list[int | bytes] = [*cpu_svn, PCE_SVN, cpu_svn]
    tcb = [_sgx_field(f"2.{number}", asn1.encode_der(level)) for number, level in enumerate(levels, 1)]
    # Dynamic platform, cached keys and SMT: all are set on real cloud machines.
    flags = [_sgx_field(f"7.{number}", asn1.encode_der(True)) for number in (1, 2, 3)]
    fields = [
        _sgx_field("1", asn1.encode_der(ppid)),
        _sgx_field("2", der(_SEQUENCE, b"".join(tcb))),
        _sgx_field("3", asn1.encode_der(bytes(2))),
        _sgx_field("4", asn1.encode_der(fmspc)),
        _sgx_field("5", der(_ENUMERATED, b"\x01")),
        _sgx_field("6", asn1.encode_der(stable_bytes(f"platform instance {ppid.hex()}", 16))),
        _sgx_field("7", der(_SEQUENCE, b"".join(flags))),
    ]
    key = simulation.device_key(f"PCK {ppid.hex()} {cpu_svn.hex()}", ec.SECP256R1())
    sgx = extension(_SGX_EXTENSION, der(_SEQUENCE, b"".join(fields)))
    return issue("Simulated SGX PCK Certificate", key, simulation.pck_ca, valid=valid, extensions=[sgx])


def mint_quote(
    pck: Signer,
    report_data: bytes,
    *,
    version: int = 4,
    attributes: int = SEPT_VE_DISABLE,
    mrtd: bytes = MRTD,
    rtmrs: Sequence[bytes] = RTMRS,
    mrconfigid: bytes = bytes(48),
    tee_tcb_svn: bytes = TEE_TCB_SVN,
    qe_svn: int = QE_SVN,
) -> bytes:
    """A quote of version 4, or of version 5 with a TDX 1.5 body."""
    header = struct.pack("<HHI4x16s20x", version, 2, 0x81, _INTEL_QE_VENDOR)
    body = struct.pack(
        "<16s48s56xQQ48s48s96x192s64s",
        tee_tcb_svn,
        stable_bytes("MRSEAM", 48),
        attributes,
        _XFAM,
        mrtd,
        mrconfigid,
        b"".join(rtmrs),
        report_data,
    )
    if version == 5:
        body += tee_tcb_svn + bytes(48)
        body = struct.pack("<HI", 3, len(body)) + body

    attestation_key = ec.generate_private_key(ec.SECP256R1())
    point = public_point(attestation_key)[1:]
    auth_data = bytes(range(32))
    qe_report = struct.pack(
        "<48x16s32s32x32s96xHH60x64s",
        QE_ATTRIBUTES,
        stable_bytes("quoting enclave", 32),
        QE_SIGNER,
        QE_PRODUCT,
        qe_svn,
        hashlib.sha256(point + auth_data).digest(),
    )
    certification = (
        qe_report
        + raw_signature(pck.key, qe_report)
        + struct.pack("<H", len(auth_data))
        + auth_data
        + _certification_data(5, pck.chain_pem.encode() + b"\0")
    )
    signature = raw_signature(attestation_key, header + body) + point + _certification_data(6, certification)
    return header + body + struct.pack("<I", len(signature)) + signature


def _certification_data(kind: int, content: bytes) -> bytes:
    return struct.pack("<HI", kind, len(content)) + content
