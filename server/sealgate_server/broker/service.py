"""Wires the broker together and runs it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing
from typing import Any

from sealgate.documents.files import read_text
from sealgate.endorse import Endorser
from sealgate.errors import InputError
from sealgate.policy import Policy
from sealgate.policy.revocations import Revocations
from sealgate_server.broker.challenges import Challenges
from sealgate_server.broker.customers import Customers
from sealgate_server.broker.excerpts import PolicyExcerpts
from sealgate_server.broker.health import Health
from sealgate_server.broker.ledger import Ledger
from sealgate_server.broker.live_file import LiveFile
from sealgate_server.broker.metrics import BrokerMetrics
from sealgate_server.broker.quota import Quota
from sealgate_server.broker.release import KeyRelease
from sealgate_server.broker.routes import BrokerRoutes
from sealgate_server.broker.signing_key import load_signer
from sealgate_server.broker.vault import open_key_store
from sealgate_server.config.broker import BrokerConfig
from sealgate_server.listener import Listener, tls_context
from sealgate_server.process import allow_many_sockets, keep_memory_private, log_as_json, run_until_signalled

_BUSY_CUSTOMERS = 4  # that can all use their `at_once`. A thread mostly waits for NRAS
_DRAIN_SECONDS = 25  # within the 30 s that Kubernetes gives by default
_log = logging.getLogger("sealgate.broker")


@asynccontextmanager
async def running_broker(config: BrokerConfig) -> AsyncIterator[None]:
    signer = load_signer(config.signing_key)
    customers = LiveFile(Customers, config.customers)
    policy = LiveFile(Policy, config.policy)
    tls = None
    if config.tls is not None:
        tls = tls_context(read_text(config.tls.certificate).encode(), read_text(config.tls.key).encode())

    metrics, quota = BrokerMetrics(), Quota(config.limits)

    def log_grew(customer: str, size: int) -> None:
        metrics.log_bytes.labels(customer).inc(size)
        quota.log_bytes.spend(customer, size)

    async with AsyncExitStack() as stack:
        try:
            ledger = stack.enter_context(closing(Ledger(config.log_dir, config.replica, signer, log_grew)))
            # A damaged or locked log is found now, and not by the first server that asks.
            for customer in customers.last_good().value.customer:
                ledger.open(customer.name, int(time.time()))
        except OSError as error:
            raise InputError(f"cannot write the audit logs in {config.log_dir}: {error.strerror}") from None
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
            keys=stack.enter_context(open_key_store(config)),
            ledger=ledger,
        )
        files: dict[str, LiveFile[Any]] = {
            "policy": policy,
            "revocations": release.revocations,
            "customers": customers,
        }
        health = Health(ledger, release.keys, files)
        metrics.watch(health)
        stack.callback(asyncio.create_task(health.watch()).cancel)

        workers = stack.enter_context(ThreadPoolExecutor(_BUSY_CUSTOMERS * config.limits.at_once))
        routes = BrokerRoutes(release, customers, metrics, quota, workers)
        for app, host, port, context in (
            (routes.app(), config.host, config.port, tls),
            (metrics.app(), config.metrics_host, config.metrics_port, None),
        ):
            if port is not None:
                health.add_routes(app)
                listener = Listener(app, host=host, port=port, tls=context)
                await listener.start()
                stack.push_async_callback(listener.stop, _DRAIN_SECONDS)
        fields = {"host": config.host, "port": config.port, "replica": config.replica}
        _log.info("listening", extra={"fields": fields})
        yield


def run_broker(config: BrokerConfig) -> None:
    async def service(stop: asyncio.Event) -> None:
        async with running_broker(config):
            await stop.wait()

    keep_memory_private()
    allow_many_sockets()  # or strangers' idle connections would leave no descriptor for the logs
    log_as_json(simulated=config.simulate is not None)
    run_until_signalled(service)
