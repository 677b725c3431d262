"""The broker's Prometheus metrics."""

from functools import partial

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Counter, Gauge, generate_latest

from sealgate_server.broker.health import PROBLEMS, Health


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
        self.token_requests = Counter(
            "sealgate_broker_token_requests_total",
            "Requests with each known token, by its id.",
            ["customer", "token"],
            registry=self.registry,
        )
        self.log_bytes = Counter(
            "sealgate_broker_log_bytes_total",
            "Bytes added to the audit logs.",
            ["customer"],
            registry=self.registry,
        )

    def watch(self, health: Health) -> None:
        gauge = partial(Gauge, registry=self.registry)
        problem = gauge("sealgate_broker_problem", "1 while /readyz lists the problem.", ["problem"])
        for name in PROBLEMS:
            problem.labels(name).set_function(partial(health.has, name))
        free = gauge("sealgate_broker_log_free_bytes", "Free space for the audit logs.")
        free.set_function(lambda: health.free_bytes)

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)

        @app.get("/metrics")
        async def metrics() -> Response:
            return Response(generate_latest(self.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

        return app
