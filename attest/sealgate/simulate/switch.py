"""NVSwitch attestation reports, for the one board that the simulator has."""

from collections.abc import Iterable

from sealgate.evidence.types import BOARD_GPUS, DeviceEvidence
from sealgate.simulate import gpu
from sealgate.simulate.pki import Signer, stable_bytes
from sealgate.simulate.simulation import Simulation

CHIP = "LS_10"
BIOS_VERSION = "96.10.73.00.01"
MEASUREMENTS = tuple(stable_bytes(f"switch measurement {index}", 48) for index in range(31))


def mint_device(simulation: Simulation, index: int = 0) -> Signer:
    return gpu.mint_chip(simulation, CHIP, index)


def mint_evidence(
    device: Signer,
    nonce: bytes,
    *,
    gpus: Iterable[int] = range(BOARD_GPUS),
    measurements: tuple[bytes, ...] = MEASUREMENTS,
) -> DeviceEvidence:
    """`gpus` are the indexes of the Hopper GPUs that it is wired to."""
    linked = b"".join(gpu.chip_id(gpu.CHIPS["hopper"], index) for index in gpus)
    fields = {
        6: BIOS_VERSION.encode(),
        22: gpu.chip_id_of(device),
        26: linked.ljust(64, b"\0") + b"\xff" * 64,
    }
    return gpu.signed_report(device, nonce, measurements, gpu.opaque_data(fields))
