"""NVIDIA's reference integrity manifests, and a stand-in for the service that publishes them."""

import base64
from collections.abc import Mapping, Sequence

from cryptography.hazmat.primitives.asymmetric import ec
from lxml import etree
from signxml.algorithms import DigestAlgorithm, SignatureMethod
from signxml.signer import XMLSigner

from sealgate.simulate import gpu, switch
from sealgate.simulate.pki import LIFETIME, Period, Signer, issue
from sealgate.simulate.simulation import Simulation
from sealgate.simulate.web import Request, Response, json_response

# The active indexes of real Hopper manifests.
DRIVER_INDEXES = (7, *range(21, 41))
VBIOS_INDEXES = (*range(7), *range(8, 13))

_NAMESPACES = {
    "ns0": "http://standards.iso.org/iso/19770/-2/2015/schema.xsd",
    "ns2": "http://www.w3.org/2001/04/xmlenc#sha384",
    "ns3": "https://docs.nvidia.com/attestation/specs/latest/opaque-data.html",
}
_SWID, _HASH, _OPAQUE = (f"{{{uri}}}" for uri in _NAMESPACES.values())


def mint_signer(simulation: Simulation, *, valid: Period = LIFETIME) -> Signer:
    key = simulation.device_key("manifest signer", ec.SECP384R1())
    return issue("Simulated RIM Signer", key, simulation.rim_ca, serial=4, valid=valid)


def mint_rim(
    signer: Signer,
    version: str,
    active: Sequence[int],
    *,
    measurements: Sequence[bytes] = gpu.MEASUREMENTS,
    minimum_versions: Mapping[int, int] | None = None,
) -> bytes:
    """Each active measurement is the second of two alternatives."""
    root = etree.Element(f"{_SWID}SoftwareIdentity", nsmap=_NAMESPACES, name="Simulated")
    etree.SubElement(root, f"{_SWID}Meta", colloquialVersion=version, product="Simulated")
    payload = etree.SubElement(root, f"{_SWID}Payload")

    def resource(index: int, is_active: bool, values: dict[str, str]) -> None:
        common = {"type": "Measurement", "index": str(index), "active": str(is_active)}
        etree.SubElement(payload, f"{_SWID}Resource", common | values)

    for index, value in enumerate(measurements):
        values = ["ee" * 48, value.hex()] if index in active else ["00" * 48]
        hashes = {f"{_HASH}Hash{number}": each for number, each in enumerate(values)}
        resource(index, index in active, {"alternatives": str(len(values)), "size": "48", **hashes})
    for kind, minimum in (minimum_versions or {}).items():
        resource(0x1000 + kind, True, {f"{_OPAQUE}minSvn": str(minimum)})
    xml_signer = XMLSigner(
        signature_algorithm=SignatureMethod.ECDSA_SHA384, digest_algorithm=DigestAlgorithm.SHA384
    )
    return etree.tostring(xml_signer.sign(root, key=signer.key, cert=list(signer.chain)))


def published(simulation: Simulation, rim_id: str) -> bytes | None:
    signer = mint_signer(simulation)
    if rim_id in (f"NV_GPU_{name}_{gpu.DRIVER_VERSION}" for name in ("DRIVER_GH100", "CC_DRIVER_GB100")):
        return mint_rim(signer, gpu.DRIVER_VERSION, DRIVER_INDEXES)
    for version in gpu.VBIOS_VERSIONS.values():
        if rim_id == f"NV_GPU_VBIOS_{'_'.join(gpu.BOARD)}_{version.replace('.', '')}":
            return mint_rim(signer, version, VBIOS_INDEXES)
    if rim_id == f"NV_SWITCH_BIOS_5612_0002_890_{switch.BIOS_VERSION.replace('.', '')}":
        every_index = range(len(switch.MEASUREMENTS))
        return mint_rim(signer, switch.BIOS_VERSION, every_index, measurements=switch.MEASUREMENTS)
    return None


def answer(request: Request, simulation: Simulation) -> Response:
    rim_id = request.path.removeprefix("/v1/rim/")
    if (xml := published(simulation, rim_id)) is None:
        return Response(404)
    return json_response({"id": rim_id, "rim": base64.b64encode(xml).decode()})
