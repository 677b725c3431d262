"""Judges loose manifests and OCSP answers, and the devices' firmware as far as those reach."""

from contextlib import suppress

from sealgate.documents.model import Document
from sealgate.errors import Refusal
from sealgate.inspection.findings import Inspection
from sealgate.inspection.nvidia_files import NvidiaFiles
from sealgate.policy.gpu import stale_ocsp
from sealgate.verify import certificates, local, ocsp, rim
from sealgate.verify import gpu_checks as checks
from sealgate.verify.devices import Board


class _Manifest(Document):
    product: str
    version: str
    active_indexes: tuple[int, ...]
    not_before: int
    expires_at: int


class _Manifests(Document):
    manifests: tuple[_Manifest, ...]


class _Answer(Document):
    about: str
    status: str
    responder: str
    hash_algorithm: str
    not_before: int
    expires_at: int


class _Answers(Document):
    answers: tuple[_Answer, ...]


def judge_references(board: Board, given: NvidiaFiles, inspection: Inspection) -> None:
    findings = inspection.findings
    try:
        found = local.appraise(board, given.rims, given.ocsp, roots=inspection.roots, at=findings.at)
    except Refusal as refused:
        inspection.failures += refused.failures
        return
    findings.simulated |= found.simulated
    inspection.failures += found.failures
    rule_decides = inspection.for_policy and given.requests and not given.responses
    if not rule_decides:
        inspection.failures += stale_ocsp(found.stale_seconds, allowed=0)
    for check, what in (
        (checks.RIM_MISSING, "the firmware: no NRAS answer, and no"),
        (checks.OCSP_MISSING, "revocation: no OCSP answer on"),
    ):
        if lacking := [
            each.expected.removeprefix("an OCSP answer on ") for each in found.missing if each.id == check.id
        ]:
            inspection.skip(f"{what} {', '.join(lacking)}")

    manifests, answers = [], []
    for data in given.rims:
        with suppress(Refusal), certificates.unreadable_as(checks.RIM_CHAIN):
            manifests.append(_manifest(rim.read_rim(data)))
    subjects = {answer.serial_number: link[0].subject for answer, link in found.answers}
    for der in given.ocsp:
        with suppress(Refusal):
            answer = ocsp.read_answer(der)
            subject = subjects.get(answer.serial_number)
            about = (
                certificates.common_name(subject) if subject else f"serial number {answer.serial_number:x}"
            )
            shown = {name: getattr(answer, name) for name in _Answer.model_fields if name != "about"}
            answers.append(_Answer(about=about, **shown))

    failed = {failure.id for failure in found.failures}
    if manifests:
        sound = len(found.rims) == len(given.rims) and checks.RIM_VALIDITY.id not in failed
        (findings.claims if sound else findings.unverified)["rims"] = _Manifests(manifests=tuple(manifests))
    if answers:
        sound = not inspection.failures
        (findings.claims if sound else findings.unverified)["ocsp"] = _Answers(answers=tuple(answers))


def _manifest(signed: rim.SignedRim) -> _Manifest:
    return _Manifest(
        product=signed.rim.product,
        version=signed.rim.version,
        active_indexes=tuple(sorted(signed.rim.measurements)),
        not_before=int(max(each.not_valid_before_utc for each in signed.chain).timestamp()),
        expires_at=int(min(each.not_valid_after_utc for each in signed.chain).timestamp()),
    )
