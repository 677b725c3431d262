"""A public model's server has no broker. It asks the vendors, and applies a policy to itself."""

import asyncio
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from sealgate.collect import Hardware
from sealgate.documents.files import read_text, write_file
from sealgate.documents.parsing import parse_toml
from sealgate.endorse import Endorser
from sealgate.errors import Failure, Refusal, SealgateError, refusal
from sealgate.log.blobs import BlobStore
from sealgate.policy import Policy, decide
from sealgate.protocol.answer import Lease
from sealgate.protocol.archive import bundle_parts
from sealgate.protocol.binding import labelled
from sealgate.protocol.bundle import Bundle, Published
from sealgate.protocol.identity import parse_identity
from sealgate.protocol.records import Decision, SelfDecided
from sealgate_server.boot import checks
from sealgate_server.boot.attester import Release, collect
from sealgate_server.boot.grantor import Verdict
from sealgate_server.boot.journal import Journal
from sealgate_server.boot.threads import detached
from sealgate_server.config.server import ServerConfig

REFUSED_BUNDLE = "refused.json"  # in the state folder

# No broker issues this one, so the evidence gets no key. The server's random bytes make each nonce new.
_CHALLENGE = labelled("self-decision")
_MAX_FAILURES = 20


def read_policy(path: Path) -> tuple[str, Policy] | None:
    """None until the file is written, which takes this machine's evidence."""
    if not os.path.lexists(path):
        return None
    text = read_text(path)
    return text, parse_toml(Policy, text, path)


def policy_command(bundle: Path, policy: Path, simulation: Path | None) -> str:
    """The arguments of `sealgate` that write a policy for the machine in `bundle`."""
    roots = ["--test-roots", str(simulation)] if simulation else []
    return shlex.join(["policy", "new", str(bundle), "--out", str(policy), *roots])


@contextmanager
def endorser_for(config: ServerConfig) -> Iterator[Endorser]:
    with ExitStack() as stack:
        vendors = config.vendors
        if config.simulate is not None:
            from sealgate.simulate import SimulatedVendors, Simulation

            stand_ins = SimulatedVendors(Simulation.load(config.simulate.dir), fault=config.simulate.fault)
            vendors = stack.enter_context(stand_ins.serving())
        yield stack.enter_context(closing(Endorser(vendors)))


class OwnPolicy:
    def __init__(
        self,
        config: ServerConfig,
        policy_file: Path,
        *,
        identity: str,
        hardware: Hardware,
        endorser: Endorser,
        journal: Journal,
    ) -> None:
        self._policy_file, self._refused_file = policy_file, config.state_dir / REFUSED_BUNDLE
        self._simulation = config.simulate.dir if config.simulate else None
        self._identity, self._hardware, self._endorser, self._journal = identity, hardware, endorser, journal

    async def decide(self, asked_at: float) -> Verdict:
        attestation = await asyncio.to_thread(collect, self._hardware, self._identity, _CHALLENGE)
        endorsements = await detached(
            lambda: self._endorser.endorse(attestation.evidence, attestation.gpu_nonce)
        )
        bundle = attestation.bundled(endorsements, int(time.time()))
        decision = await asyncio.to_thread(self._judge, bundle)
        await self._journal.record(SelfDecided, asked_at=self._journal.uptime(asked_at), decision=decision)
        if decision.lease is None:
            return Verdict(None, decision.simulated, decision.failures)
        return Verdict(Release(b"", decision.lease, Published(version=1, bundle=bundle)), decision.simulated)

    async def hand_over_log(self) -> None:
        """Nobody witnesses this log."""

    def _judge(self, bundle: Bundle) -> Decision:
        if (found := read_policy(self._policy_file)) is None:
            self._show_refused(bundle)
            command = policy_command(self._refused_file, self._policy_file, self._simulation)
            failure = checks.NO_POLICY.failure(self._policy_file, "no such file")
            raise refusal([replace(failure, next_step=f"If you trust this machine: sealgate {command}")])
        text, policy = found
        lease: Lease | None = None
        failures: tuple[Failure, ...] = ()
        try:
            lease = decide(bundle, policy, at=bundle.issued_at).lease_at(bundle.issued_at)
        except Refusal as error:
            failures = error.failures[:_MAX_FAILURES]
        self._show_refused(None if lease else bundle)
        return Decision(
            time=bundle.issued_at,
            outcome="granted" if lease else "refused",
            simulated=policy.test_roots is not None,
            model=parse_identity(bundle.identity).model,
            identity_digest=bundle.identity_digest,
            challenge=bundle.challenge,
            server_random=bundle.server_random,
            blobs=self._store({**bundle_parts(bundle), "policy": text.encode()}),
            failures=failures,
            lease=lease,
        )

    def _show_refused(self, bundle: Bundle | None) -> None:
        with suppress(OSError):  # the log, on the same disk, reports it
            if bundle is None:
                self._refused_file.unlink(missing_ok=True)
            else:
                write_file(self._refused_file, bundle.to_json() + b"\n")

    def _store(self, parts: dict[str, bytes]) -> dict[str, str]:
        blobs = BlobStore(self._journal.folder)
        try:
            return {name: blobs.put(data) for name, data in parts.items()}
        except OSError as error:
            raise SealgateError(
                f"cannot keep the evidence in {self._journal.folder}: {error.strerror}",
                next_step="Free some space in `state_dir`.",
            ) from None
