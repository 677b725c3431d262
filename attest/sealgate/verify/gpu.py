"""NVIDIA GPUs and switches: each signed report, and NVIDIA's word on the firmware that it measures."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sealgate.errors import Failure, Refusal, raise_if_any
from sealgate.evidence.claims import GpuClaims
from sealgate.evidence.gpu import GpuMode
from sealgate.evidence.roots import Roots
from sealgate.evidence.types import DeviceKind, Endorsements, GpuEvidence, NrasAnswer
from sealgate.verify import gpu_checks as checks
from sealgate.verify.devices import Board, read_board, verify_board
from sealgate.verify.nras import verify_nras

_NVML_MODES: dict[int, GpuMode] = {0: "single-gpu", 1: "protected-pcie", 2: "encrypted-nvlink"}


def verify_gpus(
    evidence: GpuEvidence, endorsements: Endorsements, *, roots: Roots, at: int, nonce: bytes
) -> GpuClaims:
    """The caller must first have checked that the CPU's report covers `evidence`: its state is unsigned."""
    state = evidence.state
    if not evidence.devices:
        return GpuClaims(simulated=False, arch=evidence.arch, state=state, devices=())
    board = read_board(evidence.devices, evidence.switches or ())
    if state.devtools_mode:
        # Such firmware is expected to mismatch. No rule allows it, and the policy names the real cause.
        claims = verify_board(board, roots=roots, at=at, nonce=nonce)
    elif endorsements.nras is None and endorsements.rims is not None:
        answers = endorsements.ocsp.answers if endorsements.ocsp else ()
        claims = verify_locally(board, endorsements.rims.manifests, answers, roots=roots, at=at, nonce=nonce)
    else:
        verdicts: dict[DeviceKind, NrasAnswer | None] = {"GPU": endorsements.nras}
        if board.switches:
            verdicts["SWITCH"] = endorsements.nras_switches
        claims = verify_with_nras(board, verdicts, roots=roots, at=at, nonce=nonce)
    if claims.arch is None or claims.arch != evidence.arch:
        raise checks.GPU_STATED_ARCH.error(evidence.arch, claims.arch or "another architecture")
    mode = _NVML_MODES.get(state.multi_gpu_mode)
    if mode is None or claims.mode not in (None, mode):
        raise checks.GPU_SIGNED_MODE.error(claims.mode or "a known mode", mode or state.multi_gpu_mode)
    return claims.model_copy(update={"state": state, "mode": mode})


def verify_locally(
    board: Board, rims: Sequence[bytes], answers: Sequence[bytes], *, roots: Roots, at: int, nonce: bytes
) -> GpuClaims:
    """The claims say that NRAS had no part, and how stale the OCSP answers are. A rule must allow both."""
    from sealgate.verify import local  # the XML libraries are slow to import

    claims = verify_board(board, roots=roots, at=at, nonce=nonce)
    found = local.appraise(board, rims, answers, roots=roots, at=at)
    raise_if_any(found.failures + found.missing)
    simulated = claims.simulated or found.simulated
    return claims.model_copy(
        update={"verifier": "local", "ocsp_stale_seconds": found.stale_seconds, "simulated": simulated}
    )


def verify_with_nras(
    board: Board, answers: Mapping[DeviceKind, NrasAnswer | None], *, roots: Roots, at: int, nonce: bytes
) -> GpuClaims:
    endorsed, failures = dict[DeviceKind, GpuClaims](), list[Failure]()
    try:
        signed = verify_board(board, roots=roots, at=at, nonce=nonce)
    except Refusal as refused:
        failures += refused.failures
    for kind, answer in answers.items():
        try:
            if answer is None:
                raise checks.NRAS_MISSING.error(f"an answer for {kind}-0 and up", "none")
            endorsed[kind] = verify_nras(answer, kind, roots=roots, at=at, nonce=nonce)
        except Refusal as refused:
            failures += (_with_rim_ids(failure, board, kind) for failure in refused.failures)
    raise_if_any(dict.fromkeys(failures))

    for kind, claims in endorsed.items():
        if _listed(signed, kind) != _listed(claims, kind):
            raise checks.NRAS_DEVICES.error(_listed(signed, kind), _listed(claims, kind))
    simulated = any(claims.simulated for claims in (signed, *endorsed.values()))
    return signed.model_copy(update={"verifier": "nras", "simulated": simulated})


def _with_rim_ids(failure: Failure, board: Board, kind: DeviceKind) -> Failure:
    """NRAS does not say which manifest it lacks, and NVIDIA's support will ask."""
    if failure.id != checks.NRAS_RIM_MISSING.id:
        return failure
    ids = dict.fromkeys(
        each for device in board.devices if device.name.startswith(kind) for each in device.rims
    )
    return replace(failure, expected=checks.NRAS_RIM_MISSING.failure(", ".join(ids), "").expected)


def _listed(claims: GpuClaims, kind: DeviceKind) -> list[object]:
    if kind == "SWITCH":
        return [(each.ueid, each.bios_version) for each in claims.switches]
    return [claims.arch, *((each.ueid, each.driver_version, each.vbios_version) for each in claims.devices)]
