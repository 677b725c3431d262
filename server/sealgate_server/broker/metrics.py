"""The broker's Prometheus metrics."""

from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Counter, Gauge, generate_latest

from sealgate_server.broker.live_file import LiveFile


class BrokerMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.decisions = Counter(
            "sealgate_broker_decisions_total",
            "Logged decisions: granted, revoked, or the kind of refusal.",
            ["customer", "result"],
            registry=self.registry,
        )
        self.turned_away = Counter(
            "sealgate_broker_turned_away_total",
            "Requests that got no decision and no log record.",
            ["reason"],
            registry=self.registry,
        )

    def watch(self, **files: LiveFile[Any]) -> None:
        stale = Gauge(
            "sealgate_broker_file_broken",
            "1 if the file could not be used when it was last read.",
            ["file"],
            registry=self.registry,
        )
        for name, file in files.items():
            stale.labels(name).set_function(file.is_broken)

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)

        @app.get("/metrics")
        async def metrics() -> Response:
            return Response(generate_latest(self.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

        return app
