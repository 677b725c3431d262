"""The one place that wires the server together."""

import asyncio
import logging
from contextlib import aclosing, closing, suppress

from sealgate.collect import Hardware, LocalHardware
from sealgate.documents.files import write_file
from sealgate.sealed import check_memory, read_manifest
from sealgate_server.boot.broker_client import BrokerClient, read_token
from sealgate_server.boot.identity import make_keys
from sealgate_server.boot.journal import Journal
from sealgate_server.boot.machine import Boot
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
    manifest = read_manifest(config.model)
    check_memory(manifest)
    preflight(config.engine)
    overhead = LiveOverhead(Baseline(config.overhead) if config.overhead else None)
    token, hardware = read_token(config.broker.token_file), hardware_for(config)

    keys = make_keys(config, manifest.digest)
    status = Status(config.engine.served_name, manifest.digest, simulated=config.simulate is not None)
    status.prover = Prover(keys.identity_digest, keys.signer, keys.body, hardware.cpu_evidence)
    tls = (
        tls_context(keys.tls.certificate_pem, keys.tls.key_pem) if config.gateway.tls == "attested" else None
    )
    gateway = Gateway(config.gateway, status, tls, overhead)
    async with aclosing(BrokerClient(config.broker, token)) as broker:
        await gateway.start()
        try:
            log_dir = config.state_dir / LOG_FOLDER
            with closing(
                Journal(log_dir, keys, status, tenant_secret=token.encode(), began=started_at())
            ) as journal:
                write_file(config.state_dir / CERTIFICATE_FILE, keys.tls.certificate_pem)
                fields = {
                    "server": keys.identity_digest.hex(),
                    "port": config.gateway.port,
                    "log": journal.folder,
                }
                _log.info("listening", extra={"fields": fields})
                boot = Boot(
                    config,
                    manifest=manifest,
                    keys=keys,
                    hardware=hardware,
                    broker=broker,
                    journal=journal,
                    status=status,
                    overhead=overhead,
                )
                await _run(boot, gateway, journal, stop)
        finally:
            await gateway.stop()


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
