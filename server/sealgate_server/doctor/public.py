"""What a public model's server does in place of a broker."""

from collections.abc import Iterator

from sealgate.errors import Refusal
from sealgate.evidence.types import Evidence
from sealgate_server.boot.own_policy import REFUSED_BUNDLE, endorser_for, policy_command, read_policy
from sealgate_server.config.model import PublicConfig
from sealgate_server.doctor.findings import Finding, Skipped, Subject, ok, warning
from sealgate_server.doctor.hardware import GPU_NONCE, REPORT_DATA


def _public(subject: Subject) -> PublicConfig:
    if subject.server.public is None:
        raise Skipped("the broker sees to this for a sealed model")
    return subject.server.public


def policy(subject: Subject) -> Iterator[Finding]:
    path, server = _public(subject).policy, subject.server
    found = read_policy(path)
    if found and (rules := found[1].allow):
        yield ok(f"{path} is valid, with {len(rules)} rule(s)")
        return
    simulation = server.simulate.dir if server.simulate else None
    command = policy_command(server.state_dir / REFUSED_BUNDLE, path, simulation)
    yield warning(
        f"{path} {'has no rule' if found else 'is not there yet'}, so the server will refuse itself and wait",
        f"{'Remove it, start' if found else 'Start'} the server, and run: sealgate {command}",
    )


def vendors(subject: Subject) -> Iterator[Finding]:
    _public(subject)
    hardware = subject.hardware
    try:
        evidence = Evidence(cpu=hardware.cpu_evidence(REPORT_DATA), gpu=hardware.gpu_evidence(GPU_NONCE))
    except Refusal:
        raise Skipped("needs the hardware's reports") from None
    with endorser_for(subject.server) as endorser:
        endorser.endorse(evidence, GPU_NONCE)
    yield ok("they answer for this machine's hardware")
