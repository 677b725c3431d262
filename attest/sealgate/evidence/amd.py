"""What AMD's VCEK and VLEK certificates state."""

import threading
import warnings

from cryptography import x509
from cryptography.hazmat import asn1

_AMD = "1.3.6.1.4.1.3704.1"
_HARDWARE_ID = f"{_AMD}.4"
_LEVELS = {
    "fmc": f"{_AMD}.3.9",
    "bootloader": f"{_AMD}.3.1",
    "tee": f"{_AMD}.3.2",
    "snp": f"{_AMD}.3.3",
    "microcode": f"{_AMD}.3.8",
}
_warning_filters = threading.Lock()


def load_der(data: bytes) -> x509.Certificate:
    # Every VCEK and VLEK has serial number 0. cryptography warns of it, and a user can do nothing about it.
    with _warning_filters, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Parsed a serial number")
        return x509.load_der_x509_certificate(data)


def certified_levels(leaf: x509.Certificate, reported: dict[str, int]) -> dict[str, int]:
    """The certificate's level of each reported component that it names."""
    stated = _extensions(leaf)
    return {name: asn1.decode_der(int, stated[_LEVELS[name]]) for name in reported if _LEVELS[name] in stated}


def certified_chip_id(leaf: x509.Certificate) -> bytes:
    """Empty in a VLEK, which belongs to a cloud. Turin's ids are 8 bytes."""
    return _extensions(leaf).get(_HARDWARE_ID, b"")


def _extensions(leaf: x509.Certificate) -> dict[str, bytes]:
    return {
        extension.oid.dotted_string: extension.value.value
        for extension in leaf.extensions
        if isinstance(extension.value, x509.UnrecognizedExtension)
    }
