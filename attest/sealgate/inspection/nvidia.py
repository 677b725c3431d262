"""Judges loose GPU and switch evidence, and what NRAS says of it."""

from contextlib import suppress
from functools import partial

from sealgate.documents.model import Document, Hex
from sealgate.errors import InputError, Refusal
from sealgate.evidence.claims import GpuClaims
from sealgate.evidence.types import DeviceKind, NrasAnswer
from sealgate.inspection.findings import Inspection
from sealgate.inspection.nvidia_files import NvidiaFiles
from sealgate.verify import gpu, nras, nras_tokens
from sealgate.verify import gpu_checks as checks
from sealgate.verify.devices import Board, read_board, verify_board

_NO_KEYS = '{"keys": []}'
_SUMMARIES: dict[DeviceKind, str] = {"GPU": "nras", "SWITCH": "nras_switches"}


class _SigningKeys(Document):
    kids: tuple[str, ...]


class _Roots(Document):
    sha256: dict[str, Hex]


class _Reports(Document):
    nonce: Hex
    models: tuple[str, ...]
    rim_ids: tuple[str, ...]


def judge_nvidia(given: NvidiaFiles, inspection: Inspection) -> GpuClaims | None:
    findings, claims, board = inspection.findings, None, Board()
    if given.has_evidence:
        inspection.skip("the driver's CC and devtools state: only a bundle records it")
    if given.requests:
        if lone := given.responses.keys() - given.requests.keys():
            raise InputError(f"the NRAS response for {lone.pop()}-0 and up was given without its request")
        try:
            board = read_board(given.devices("GPU"), given.devices("SWITCH"))
        except Refusal as refused:
            inspection.failures += refused.failures
            return None
        claims = inspection.attempt("gpu", partial(_verify, board, given, inspection), board.stated_claims)
        (findings.claims if claims else findings.unverified)["reports"] = _described(board)
    elif given.responses:
        inspection.skip("the devices' own reports and their mode: no NRAS request")
        first = next(iter(given.responses))
        stated = partial(nras.unverified_claims, given.responses[first], first)
        claims = inspection.attempt("gpu", partial(_verify_answers, given, inspection), stated)

    for kind, response in given.responses.items():
        with suppress(Refusal):
            (findings.claims if claims else findings.unverified)[_SUMMARIES[kind]] = nras.summary(response)
    if given.rims or given.ocsp or given.requests.keys() - given.responses.keys():
        from sealgate.inspection.references import judge_references  # the XML libraries are slow to import

        judge_references(board, given, inspection)
    if given.jwks and not given.responses:
        _judge_keys(given.jwks, inspection)
    if given.roots:
        findings.claims["roots"] = _Roots(sha256=given.roots)
    return claims


def _answer(given: NvidiaFiles, kind: DeviceKind) -> NrasAnswer:
    return NrasAnswer(response=given.responses[kind], jwks=given.jwks or _NO_KEYS)


def _verify(board: Board, given: NvidiaFiles, inspection: Inspection) -> GpuClaims:
    roots, at = inspection.roots, inspection.findings.at
    nonce = inspection.nonce or next(iter(given.requests.values())).nonce
    if not (given.responses or inspection.for_policy):
        claims = verify_board(board, roots=roots, at=at, nonce=nonce)
    elif given.rims and not given.responses:
        claims = gpu.verify_locally(board, given.rims, given.ocsp, roots=roots, at=at, nonce=nonce)
    else:
        wanted = given.requests if inspection.for_policy else given.responses
        answers = {kind: _answer(given, kind) if kind in given.responses else None for kind in wanted}
        claims = gpu.verify_with_nras(board, answers, roots=roots, at=at, nonce=nonce)
    if "GPU" in given.requests and claims.arch != (stated := given.requests["GPU"].arch):
        raise checks.GPU_STATED_ARCH.error(stated, claims.arch or "another architecture")
    return claims


def _verify_answers(given: NvidiaFiles, inspection: Inspection) -> GpuClaims:
    roots, at = inspection.roots, inspection.findings.at
    nonce = inspection.nonce or nras.stated_nonce(next(iter(given.responses.values())))
    found = [
        nras.verify_nras(_answer(given, kind), kind, roots=roots, at=at, nonce=nonce)
        for kind in sorted(given.responses)
    ]
    simulated = any(claims.simulated for claims in found)
    return found[0].model_copy(update={"switches": found[-1].switches, "simulated": simulated})


def _described(board: Board) -> _Reports:
    return _Reports(
        nonce=board.devices[0].report.nonce,
        models=tuple(dict.fromkeys(device.model for device in board.devices)),
        rim_ids=tuple(dict.fromkeys(rim_id for device in board.devices for rim_id in device.rims)),
    )


def _judge_keys(jwks: str, inspection: Inspection) -> None:
    def listed() -> _SigningKeys:
        return _SigningKeys(kids=tuple(nras_tokens.parse_keys(jwks)))

    def verify() -> _SigningKeys:
        if not (keys := nras_tokens.parse_keys(jwks)):
            raise InputError("the JWKS has no keys")
        for key in keys.values():
            inspection.findings.simulated |= nras_tokens.verify_key(
                key, inspection.roots, inspection.findings.at
            )
        return listed()

    inspection.attempt("jwks", verify, listed)
