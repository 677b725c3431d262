"""Wires the broker together and runs it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing

from sealgate.documents.files import read_text
from sealgate.endorse import Endorser
from sealgate.policy import Policy
from sealgate.policy.revocations import Revocations
from sealgate_server.broker.challenges import Challenges
from sealgate_server.broker.customers import Customers
from sealgate_server.broker.excerpts import PolicyExcerpts
from sealgate_server.broker.keystore import FolderKeyStore
from sealgate_server.broker.ledger import Ledger
from sealgate_server.broker.live_file import LiveFile
from sealgate_server.broker.metrics import BrokerMetrics
from sealgate_server.broker.release import KeyRelease
from sealgate_server.broker.routes import BrokerRoutes
from sealgate_server.broker.signing_key import load_signer
from sealgate_server.config.broker import BrokerConfig
from sealgate_server.listener import Listener, tls_context
from sealgate_server.process import keep_memory_private, log_as_json, run_until_signalled

# A decision mostly waits for NRAS.
_WORKER_THREADS = 64
_DRAIN_SECONDS = 10
_log = logging.getLogger("sealgate.broker")


@asynccontextmanager
async def running_broker(config: BrokerConfig) -> AsyncIterator[None]:
    signer = load_signer(config.signing_key)
    customers = LiveFile(Customers, config.customers)
    policy = LiveFile(Policy, config.policy)
    tls = None
    if config.tls is not None:
        tls = tls_context(read_text(config.tls.certificate).encode(), read_text(config.tls.key).encode())

    async with AsyncExitStack() as stack:
        vendors = config.vendors
        if config.simulate is not None:
            from sealgate.simulate import SimulatedVendors, Simulation

            stand_ins = SimulatedVendors(Simulation.load(config.simulate.dir), fault=config.simulate.fault)
            vendors = stack.enter_context(stand_ins.serving())
        release = KeyRelease(
            signer=signer,
            challenges=Challenges(signer),
            policy=PolicyExcerpts(policy),
            revocations=LiveFile(Revocations, config.revocations),
            endorser=stack.enter_context(closing(Endorser(vendors))),
            keys=FolderKeyStore(config.keys),
            ledger=stack.enter_context(closing(Ledger(config.log_dir, config.replica, signer))),
        )
        # A damaged or locked log is found now, and not by the first server that asks.
        for customer in customers.last_good().value.customer:
            release.ledger.open(customer.name, int(time.time()))

        metrics = BrokerMetrics()
        metrics.watch(policy=policy, revocations=release.revocations, customers=customers)
        workers = stack.enter_context(ThreadPoolExecutor(_WORKER_THREADS))
        routes = BrokerRoutes(release, customers, metrics, workers)
        listeners = [Listener(routes.app(), host=config.host, port=config.port, tls=tls)]
        if config.metrics_port is not None:
            listeners.append(
                Listener(metrics.app(), host=config.metrics_host, port=config.metrics_port, tls=None)
            )
        for listener in listeners:
            await listener.start()
            stack.push_async_callback(listener.stop, _DRAIN_SECONDS)
        _log.info("listening", extra={"fields": {"host": config.host, "port": config.port}})
        yield


def run_broker(config: BrokerConfig) -> None:
    async def service(stop: asyncio.Event) -> None:
        async with running_broker(config):
            await stop.wait()

    keep_memory_private()
    log_as_json(simulated=config.simulate is not None)
    run_until_signalled(service)
