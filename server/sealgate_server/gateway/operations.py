"""The operator's port: health and metrics."""

import asyncio
from dataclasses import dataclass

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from prometheus_client import Metric, ProcessCollector, generate_latest

from sealgate_server.gateway import engine_metrics
from sealgate_server.gateway.engine_client import EngineClient
from sealgate_server.gateway.metrics import Metrics, gauge
from sealgate_server.gateway.web import new_app
from sealgate_server.overhead.live_metrics import graph_share
from sealgate_server.status import Status


@dataclass
class _Snapshot:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def operations_app(
    status: Status, metrics: Metrics, engine: EngineClient, draining: asyncio.Event
) -> FastAPI:
    app = new_app()
    process = ProcessCollector("sealgate", registry=None)

    @app.api_route("/healthz", methods=["GET", "HEAD"])
    async def liveness() -> Response:
        return JSONResponse({"stage": status.stage, **status.caveats()})

    @app.api_route("/readyz", methods=["GET", "HEAD"])
    async def readiness() -> Response:
        ready = status.is_ready() and not draining.is_set()
        report: dict[str, object] = {"ready": ready, "stage": status.stage, **status.caveats()}
        if status.error is not None:
            report["error"] = status.error.as_dict()
        return JSONResponse(report, 200 if ready else 503)

    @app.get("/metrics")
    async def scrape() -> Response:
        theirs = await engine_metrics.scrape(engine, status.upstream)
        included = gauge("engine_metrics_up", "1 if SGLang's metrics are part of this scrape.", bool(theirs))
        snapshot = _Snapshot([*metrics.collect(), included, graph_share(theirs), *process.collect()])
        ours = await asyncio.to_thread(generate_latest, snapshot)
        return Response(ours + theirs, media_type="text/plain; version=0.0.4")

    return app
