"""The demo's deployment: as `init` makes one, with the sound machine already approved."""

import time
from contextlib import closing
from pathlib import Path

from sealgate.documents.editing import append_table
from sealgate.documents.files import write_file
from sealgate.endorse import Endorser
from sealgate.policy import Policy, verify_bundle
from sealgate.policy.proposal import propose_rule, rule_table
from sealgate.protocol.identity import parse_identity
from sealgate.simulate import SimulatedHardware, SimulatedVendors, Simulation
from sealgate_server.boot.attester import collect
from sealgate_server.boot.identity import make_keys
from sealgate_server.config.server import ServerConfig, SimulatedMachine
from sealgate_server.deployment import templates
from sealgate_server.deployment.creation import FIRST_CUSTOMER


def approve_sound_machine(
    config: ServerConfig, machine: SimulatedMachine, model_digest: str, *, policy: Path, client_policy: Path
) -> None:
    """Write the rule that `broker approve` would, for this machine without its fault."""
    simulation, now = Simulation.load(machine.dir), int(time.time())
    identity = make_keys(config, model_digest).identity
    attestation = collect(SimulatedHardware(simulation, tee=machine.tee, gpus=machine.gpus), identity, b"")
    with SimulatedVendors(simulation).serving() as vendors, closing(Endorser(vendors)) as endorser:
        bundle = attestation.bundled(endorser.endorse(attestation.evidence, attestation.gpu_nonce), now)
    claims = verify_bundle(bundle, simulation.roots, at=int(time.time()))
    rule = propose_rule(parse_identity(identity), claims, customer=None, workload="trust-guest-root", at=now)

    append_table(Policy, policy, "allow", {"customer": FIRST_CUSTOMER, **rule_table(rule)})
    content = {"test_roots": simulation.roots.model_dump(mode="json"), "allow": [rule_table(rule)]}
    write_file(client_policy, templates.toml_file(templates.CLIENT_POLICY, content))


def flip_a_weight(model: Path) -> None:
    largest = max(
        (path for path in model.rglob("*") if path.is_file() and path.name != "manifest.json"),
        key=lambda path: path.stat().st_size,
    )
    with largest.open("r+b") as file:
        middle = file.seek(largest.stat().st_size // 2)
        byte = file.read(1)[0]
        file.seek(middle)
        file.write(bytes([byte ^ 1]))
