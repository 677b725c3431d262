"""Wires the baseline server together: the same gateway and engine, with no attestation and no lease."""

import asyncio
import logging
import math
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from sealgate.documents.files import make_folder, write_file
from sealgate.errors import SealgateError
from sealgate_server.baseline.machine import require_cc_off
from sealgate_server.baseline.plain_model import PlainModel
from sealgate_server.certificates import self_signed
from sealgate_server.config.engine import EngineConfig
from sealgate_server.config.server import ServerConfig
from sealgate_server.engine import Engine, preflight
from sealgate_server.gateway import Gateway
from sealgate_server.listener import tls_context
from sealgate_server.overhead.live import LiveOverhead
from sealgate_server.overhead.live_setup import Survey
from sealgate_server.process import log_as_json, run_until_signalled
from sealgate_server.status import CERTIFICATE_FILE, Stage, Status

_log = logging.getLogger("sealgate.baseline")


class BaselineConfig(ServerConfig):
    """The server's own file. Only `state_dir`, `gateway`, `engine` and `hardware` are used."""

    broker: object = Field(None, repr=False)  # type: ignore[assignment]

    @model_validator(mode="after")
    def _is_sealed_or_public(self) -> Self:
        return self


class _Stopped(Exception):
    pass


class _Run:
    """One engine. If it ends, so does the server, since a measurement across a restart is worthless."""

    def __init__(self, config: EngineConfig, model: PlainModel, *, dummy_weights: bool) -> None:
        self.status = Status(config.served_name, "", simulated=False, is_baseline=True, lease_ends=math.inf)
        self.overhead = LiveOverhead()
        self._config, self._model, self._stage_began = config, model, time.monotonic()
        dummy = {"extra_args": (*config.extra_args, "--load-format=dummy")} if dummy_weights else {}
        self.engine = Engine(config.model_copy(update=dummy), confidential_gpus=False)

    def enter(self, stage: Stage) -> None:
        status, now = self.status, time.monotonic()
        if status.stage is not Stage.STOPPING:
            status.stage_seconds[status.stage] = round(now - self._stage_began, 3)
            status.stage, self._stage_began = stage, now
            _log.info("stage", extra={"fields": {"stage": stage.value}})

    def _keep_going(self) -> None:
        if self.status.stage is Stage.STOPPING:
            raise _Stopped

    async def load_model(self) -> None:
        with suppress(_Stopped):
            self.status.model_digest = await asyncio.to_thread(self._model.load, self._keep_going)

    async def serve(self) -> None:
        status, engine = self.status, self.engine
        self.enter(Stage.LOADING)
        with closing(Survey(self._config, confidential_gpus=False)) as survey:
            with closing(self._model) as model:
                await survey.read_model(model.descriptors)
                await engine.start(model.descriptors)
            self.enter(Stage.SELF_TEST)
            await engine.self_test()
            self.overhead.describe(setup := await survey.finish(engine, status))
        status.upstream, status.adaptations = engine.upstream, setup.adaptations
        status.gpu_modes = ("off",) * len(setup.gpus or ())
        self.enter(Stage.SERVING)
        raise SealgateError(f"the engine ended with status {await engine.wait()}")


async def serve_baseline(
    config: BaselineConfig, folder: Path, stop: asyncio.Event, *, dummy_weights: bool
) -> None:
    require_cc_off(config.hardware.tsm_dir, config.hardware.tpm_device)
    model = PlainModel(folder, dummy_weights=dummy_weights)
    preflight(config.engine)
    run = _Run(config.engine, model, dummy_weights=dummy_weights)
    keys = self_signed("Sealgate baseline (NOT CONFIDENTIAL)", config.gateway.hostnames)
    tls = tls_context(keys.certificate_pem, keys.key_pem) if config.gateway.tls == "attested" else None
    gateway = Gateway(config.gateway, run.status, tls, run.overhead)
    await gateway.start()
    loading = asyncio.create_task(run.load_model())

    async def serve() -> None:
        await asyncio.shield(loading)
        await run.serve()

    serving = asyncio.create_task(serve())
    serving.add_done_callback(lambda _: stop.set())
    try:
        make_folder(config.state_dir)
        write_file(config.state_dir / CERTIFICATE_FILE, keys.certificate_pem)
        fields = {"port": config.gateway.port, "dummy_weights": dummy_weights}
        _log.warning("listening as a baseline: NOTHING HERE IS CONFIDENTIAL", extra={"fields": fields})
        await stop.wait()
    finally:
        run.enter(Stage.STOPPING)
        await gateway.stop()
        serving.cancel()
        await asyncio.wait([loading, serving])
        model.close()
        await run.engine.stop()
    if not serving.cancelled():
        serving.result()


def _mark_as_not_confidential(record: logging.LogRecord) -> bool:
    record.fields = {**getattr(record, "fields", {}), "confidential": False}
    return True


def run_baseline(config: BaselineConfig, folder: Path, *, dummy_weights: bool) -> None:
    log_as_json(simulated=False)
    for handler in logging.getLogger().handlers:
        handler.addFilter(_mark_as_not_confidential)
    run_until_signalled(lambda stop: serve_baseline(config, folder, stop, dummy_weights=dummy_weights))
