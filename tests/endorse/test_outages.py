import gzip
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from sealgate.endorse import Endorser, VendorConfig, service
from sealgate.simulate.web import Response, serve
from tests.support.attesting import NONCE, endorser_of, failing, verify

MACHINES = {"nras": ("tdx", 1), "pcs": ("tdx", 0), "kds": ("snp", 0)}
each_vendor = pytest.mark.parametrize("vendor", MACHINES)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(service, "_PAUSES", (0.01, 0.01))


def answer_first(vendors, vendor, *responses):
    """Give these responses, then behave."""
    usual, queue = getattr(vendors, vendor), list(responses)
    setattr(vendors, vendor, lambda request: queue.pop(0) if queue else usual(request))
    return queue


@each_vendor
def test_a_refused_connection(vendors, evidence, vendor):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        with (
            endorser_of(vendors, **{f"{vendor}_url": url}) as endorser,
            failing(f"{vendor}.unreachable", "Connect"),
        ):
            endorser.endorse(evidence(*MACHINES[vendor]), NONCE)


@each_vendor
def test_three_attempts_and_no_more(simulation, vendors, endorser, evidence, vendor):
    machine = evidence(*MACHINES[vendor])
    left = answer_first(vendors, vendor, *[Response(503)] * 5)
    with failing(f"{vendor}.unreachable", "HTTP 503"):
        endorser.endorse(machine, NONCE)
    assert len(left) == 2
    assert verify(machine, endorser.endorse(machine, NONCE), simulation.roots).simulated


@each_vendor
@pytest.mark.parametrize(
    ("response", "observed"),
    [
        (Response(404, b"no such thing"), "HTTP 404 no such thing"),
        (Response(200), "something else"),
        (Response(200, b"<html>Sign in</html>"), "something else"),
        (Response(200, b"[" * 50_000), "something else"),
        (Response(200, b'[["JWT", "a.b.c"], {"GPU-0": 1}]'), "something else"),
        (Response(200, b"plain", {"Content-Encoding": "gzip"}), "compression"),
        (Response(200, gzip.compress(bytes(9 << 20)), {"Content-Encoding": "gzip"}), "more"),
    ],
    ids=["404", "empty", "html", "nested", "bad-tokens", "bad-gzip", "huge"],
)
def test_an_unusable_answer_is_not_tried_again(vendors, endorser, evidence, vendor, response, observed):
    answer_first(vendors, vendor, response)
    with failing(f"{vendor}.bad-answer", observed):
        endorser.endorse(evidence(*MACHINES[vendor]), NONCE)


def test_redirects_are_not_followed(vendors, endorser, evidence):
    answer_first(vendors, "kds", Response(302, headers={"Location": "/elsewhere"}))
    with failing("kds.bad-answer", "HTTP 302"):
        endorser.endorse(evidence("snp"), NONCE)
    assert len(vendors.requests) == 1


@pytest.fixture
def clock(monkeypatch):
    """Sleeping takes no time, and is noted."""
    clock = SimpleNamespace(pauses=[], monotonic=lambda: sum(clock.pauses), time=lambda: 1_800_000_000)
    clock.sleep = clock.pauses.append
    monkeypatch.setattr(service, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("status", "retry_after", "pause"),
    [
        (429, "7", 7),
        (503, "7", 7),
        (429, "Fri, 15 Jan 2027 08:00:12 GMT", 12),
        (429, "Fri Jan 15 08:00:12 2027", 12),
        (429, "Thu, 01 Jan 1970 00:00:00 GMT", 0.01),
        (429, "", 10),
        (429, "soon", 10),
        (503, "", 0.01),
    ],
)
def test_a_short_pause_is_waited_for(vendors, endorser, evidence, clock, status, retry_after, pause):
    answer_first(vendors, "kds", Response(status, headers={"Retry-After": retry_after}))
    assert endorser.endorse(evidence("snp"), NONCE).snp
    assert clock.pauses == [pause]


@pytest.mark.parametrize("retry_after", ["300", "9" * 400])
def test_a_long_pause_is_an_outage_that_all_callers_respect(vendors, endorser, evidence, clock, retry_after):
    answer_first(vendors, "kds", Response(429, headers={"Retry-After": retry_after}))
    for _ in range(2):
        with failing("kds.unreachable", "a pause of 300 s"):
            endorser.endorse(evidence("snp"), NONCE)
    assert (len(vendors.requests), clock.pauses) == (1, [])
    clock.sleep(300)
    assert endorser.endorse(evidence("snp"), NONCE).snp


def test_a_silent_vendor_meets_the_deadline(vendors, endorser, evidence, monkeypatch):
    monkeypatch.setattr(service, "DEADLINE_SECONDS", 0.2)
    released = threading.Event()
    vendors.kds = lambda request: released.wait() and Response(503)
    try:
        with failing("kds.unreachable", "Timeout"):
            endorser.endorse(evidence("snp"), NONCE)
    finally:
        released.set()


@pytest.mark.parametrize(
    ("host", "proxied"), [("127.0.0.1", False), ("localhost", False), ("kds.invalid", True)]
)
def test_only_remote_urls_use_the_environments_proxy(vendors, evidence, monkeypatch, host, proxied):
    through_proxy = []
    with (
        serve(vendors.handle) as direct,
        serve(lambda request: through_proxy.append(request) or vendors.handle(request)) as proxy,
    ):
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        config = VendorConfig(nras_url=direct, pcs_url=direct, kds_url=direct.replace("127.0.0.1", host))
        with closing(Endorser(config)) as endorser:
            assert endorser.endorse(evidence("snp"), NONCE).snp
    assert bool(through_proxy) == proxied


def test_a_bad_proxy_setting_troubles_only_remote_vendors(vendors, evidence, monkeypatch):
    monkeypatch.setenv("http_proxy", "gopher://127.0.0.1")
    monkeypatch.setenv("no_proxy", "")
    with endorser_of(vendors, kds_url="http://kds.invalid") as endorser:
        assert endorser.endorse(evidence("tdx", 1), NONCE).nras
        with failing("kds.unreachable", "ValueError"):
            endorser.endorse(evidence("snp"), NONCE)


def test_many_threads_share_one_endorser(simulation, endorser, evidence):
    machines = [evidence(tee, 1) for tee in ("tdx", "snp") * 6]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda machine: endorser.endorse(machine, NONCE), machines))
    for machine, endorsements in zip(machines, answers, strict=True):
        assert verify(machine, endorsements, simulation.roots).cpu.tee == machine.cpu.tee
