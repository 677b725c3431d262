"""The roots of trust."""

from typing import Annotated

from sealgate.documents.model import Document, Hex, Hex32, of_length


class Roots(Document):
    """SHA-256 fingerprints of root certificates (DER). NRAS never sends its root, so that is a P-384 key."""

    intel: tuple[Hex32, ...] = ()
    amd: tuple[Hex32, ...] = ()
    nvidia_device: tuple[Hex32, ...] = ()
    nvidia_rim: tuple[Hex32, ...] = ()
    nras: tuple[Annotated[Hex, of_length(97)], ...] = ()


VENDOR_ROOTS = Roots.model_validate(
    {
        # Intel SGX Root CA
        "intel": ["44a0196b2b99f889b8e149e95b807a350e7424964399e885a7cbb8ccfab674d3"],
        # ARK-Milan, ARK-Genoa, ARK-Turin
        "amd": [
            "69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd",
            "4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1",
            "1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a",
        ],
        # NVIDIA Device Identity CA
        "nvidia_device": ["102bf659d5419614c9d8e6aecebc80454eb26b1df6a769ac720b9a690b167b48"],
        # NVIDIA CoRIM signing Root CA
        "nvidia_rim": ["12977b5115acb0381179279fffeb5a8c4d264971ebb32298023a465fa41df5d1"],
        # NVIDIA Attestation Service CA 001, as an uncompressed point
        "nras": [
            "0490cf59e1e396121e06d242d67df71d18fa2fa5e0790aeec100e3c666696dc1a08e329dd4abd81efe3bcd332690ee079e"
            "bb4ea6c9658912901a5857486e2babf8a09dcaf23086fa3ea64c40705bf3715090a8fb7cd04183ef76bf4757d6b4dfd9"
        ],
    }
)
