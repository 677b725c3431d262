import logging
from contextlib import ExitStack

import pytest

from tests.support.gateway import MARKER, running_gateway
from tests.support.paced_engine import paced_engine


@pytest.fixture
def engine():
    with paced_engine(api_key="engine-secret") as running:
        yield running


@pytest.fixture
def start_gateway(tmp_path, engine, caplog):
    """After each test, no log holds a prompt, a key or a bug of the gateway's."""
    caplog.set_level(logging.DEBUG)
    for client_side in ("openai", "httpx2", "httpcore2"):
        caplog.set_level(logging.WARNING, client_side)
    caplog.handler.setLevel(logging.DEBUG)
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(running_gateway(tmp_path, engine, **settings))
    logged = repr([vars(record) for record in caplog.get_records("call") + caplog.records])
    for forbidden in (MARKER, "sk-sg-", "engine-secret", "failed unexpectedly", "never retrieved"):
        assert forbidden not in logged


@pytest.fixture
def gateway(start_gateway):
    return start_gateway()
