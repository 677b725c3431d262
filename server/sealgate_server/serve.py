"""The one place that wires the server together."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress

from sealgate.collect import Hardware, LocalHardware
from sealgate.documents.files import write_file
from sealgate_server.boot.attester import Attester
from sealgate_server.boot.broker_client import BrokerClient, read_token
from sealgate_server.boot.grantor import BrokerGrantor, Grantor
from sealgate_server.boot.identity import BootKeys, make_certificate, make_keys
from sealgate_server.boot.journal import Journal
from sealgate_server.boot.machine import Boot
from sealgate_server.boot.models import Model, await_model, model_at_hand
from sealgate_server.boot.own_policy import OwnPolicy, endorser_for, read_policy
from sealgate_server.config.server import ServerConfig
from sealgate_server.engine import preflight
from sealgate_server.gateway import Gateway
from sealgate_server.listener import tls_context
from sealgate_server.overhead.live import LiveOverhead
from sealgate_server.overhead.live_baseline import Baseline
from sealgate_server.process import keep_memory_private, log_as_json, run_until_signalled, started_at
from sealgate_server.status import CERTIFICATE_FILE, Prover, Stage, Status

LOG_FOLDER = "log"
_log = logging.getLogger("sealgate.boot")


def hardware_for(config: ServerConfig) -> Hardware:
    if config.simulate is None:
        return LocalHardware(**dict(config.hardware))
    from sealgate.simulate import SimulatedHardware, Simulation

    machine = config.simulate
    return SimulatedHardware(
        Simulation.load(machine.dir),
        tee=machine.tee,
        gpus=machine.gpus,
        fault=machine.fault,
        protected_pcie=machine.protected_pcie,
    )


async def serve(config: ServerConfig, stop: asyncio.Event) -> None:
    # What can be known to fail fails here, before any key is asked for.
    model = model_at_hand(config)
    preflight(config.engine)
    overhead = LiveOverhead(Baseline(config.overhead) if config.overhead else None)
    hardware, certificate = hardware_for(config), make_certificate(config)
    digest = model.manifest.digest if model else ""
    status = Status(config.engine.served_name, digest, simulated=config.simulate is not None)
    is_attested = config.gateway.tls == "attested"
    tls = tls_context(certificate.certificate_pem, certificate.key_pem) if is_attested else None
    gateway = Gateway(config.gateway, status, tls, overhead)

    async with AsyncExitStack() as stack:
        grantor_for, tenant_secret = _grantor(config, hardware, stack)
        await gateway.start()
        stack.push_async_callback(gateway.stop)
        model = model or await _unless_stopped(await_model(config, status), stop)
        if model is None:
            return
        stack.callback(model.close)

        keys = make_keys(config, model.manifest.digest, certificate)
        status.model_digest = model.manifest.digest
        status.prover = Prover(keys.identity_digest, keys.signer, keys.body, hardware.cpu_evidence)
        log_dir = config.state_dir / LOG_FOLDER
        journal = Journal(log_dir, keys, status, tenant_secret=tenant_secret, began=started_at())
        stack.callback(journal.close)
        write_file(config.state_dir / CERTIFICATE_FILE, certificate.certificate_pem)
        fields = {"server": keys.identity_digest.hex(), "port": config.gateway.port, "log": journal.folder}
        _log.info("listening", extra={"fields": fields})
        boot = Boot(
            config,
            model=model,
            hardware=hardware,
            grantor=grantor_for(keys, journal),
            journal=journal,
            status=status,
            overhead=overhead,
        )
        await _run(boot, gateway, journal, stop)


def _grantor(
    config: ServerConfig, hardware: Hardware, stack: AsyncExitStack
) -> tuple[Callable[[BootKeys, Journal], Grantor], bytes]:
    """How to make it once the identity is known, and the secret that hides tenants' names in the log."""
    if config.broker is not None:
        token = read_token(config.broker.token_file)
        broker = BrokerClient(config.broker, token)
        stack.push_async_callback(broker.aclose)
        return lambda keys, journal: BrokerGrantor(Attester(keys, hardware, broker), journal), token.encode()

    assert config.public is not None
    read_policy(policy_file := config.public.policy)
    endorser = stack.enter_context(endorser_for(config))

    def own_policy(keys: BootKeys, journal: Journal) -> Grantor:
        return OwnPolicy(
            config, policy_file, identity=keys.identity, hardware=hardware, endorser=endorser, journal=journal
        )

    return own_policy, secrets.token_bytes(32)


async def _unless_stopped(work: Coroutine[None, None, Model], stop: asyncio.Event) -> Model | None:
    working, stopping = asyncio.create_task(work), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
    finally:
        stopping.cancel()
        working.cancel()
    await asyncio.wait([working])
    return None if working.cancelled() else working.result()


async def _run(boot: Boot, gateway: Gateway, journal: Journal, stop: asyncio.Event) -> None:
    running = asyncio.create_task(boot.run())
    running.add_done_callback(lambda _: stop.set())
    await stop.wait()
    journal.enter(Stage.STOPPING)
    await gateway.stop()  # requests in progress finish first, still under the lease
    running.cancel()
    try:
        with suppress(asyncio.CancelledError):
            await running
    finally:
        await boot.sign_off()


def run_server(config: ServerConfig) -> None:
    keep_memory_private()
    log_as_json(simulated=config.simulate is not None)
    run_until_signalled(lambda stop: serve(config, stop))
