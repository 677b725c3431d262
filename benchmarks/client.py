"""What verifying costs a caller, beside a plain httpx2 client that pins the same gateway's certificate.

    python -m benchmarks.client [--rounds 15] [--requests 100]

Times are the CPU time of the calling thread, so the gateway and the engine in this process do not count.
The clients take turns in each round. The evidence is simulated, for eight GPUs.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import httpx2

from sealgate.client import VerifyingClient
from tests.support.fleet import running_fleet
from tests.support.gateway import CHAT, HELLO, trusting

PLAIN = "pinned certificate"
BODIES = {"whole answer": HELLO, "stream of 50 tokens": {**HELLO, "stream": True, "max_tokens": 50}}


def cpu_seconds(work, times=1):
    began = time.thread_time()
    for _ in range(times):
        work()
    return (time.thread_time() - began) / times


def report(title, samples):
    print(title)
    for name, seconds in samples.items():
        ratio = median(ours / plain for ours, plain in zip(seconds, samples[PLAIN], strict=True))
        print(f"  {name:34} {median(seconds) * 1000:7.3f} ms  {ratio:5.2f} x")


def measure(folder, fleet, replica, rounds, requests):
    certificate = folder / "server.pem"
    certificate.write_bytes(replica.boot.tls.certificate_pem)
    verifying = partial(VerifyingClient, policy=fleet.policy)
    makers = {
        PLAIN: lambda: httpx2.Client(verify=trusting(certificate.read_bytes()), trust_env=False, timeout=60),
        "verified": verifying,
        "verified, with EHBP": partial(verifying, ehbp=True, ca_cert=certificate),
        "verified, with receipts on disk": partial(verifying, receipts=folder / "receipts"),
    }

    def ask(client, body=HELLO, **headers):
        headers["authorization"] = f"Bearer {fleet.api_key}"
        client.post(replica.url + CHAT, json=body, headers=headers).raise_for_status()

    with ExitStack() as stack:
        clients = {name: stack.enter_context(make()) for name, make in makers.items()}
        cases = {f"On an open connection: {title}": {"body": body} for title, body in BODIES.items()}
        cases["On a new connection to a known server"] = {"connection": "close"}
        for title, case in cases.items():
            samples = {name: [] for name in clients}
            for _ in range(rounds):
                for name, client in clients.items():
                    ask(client, **case)
                    samples[name].append(cpu_seconds(partial(ask, client, **case), requests))
            report(title, samples)

    samples = {PLAIN: [], "verified": []}
    for _ in range(rounds):
        for name, seconds in samples.items():
            with makers[name]() as client:
                seconds.append(cpu_seconds(partial(ask, client)))
    report(f"The first request, with {len(replica.status.attestation_document):,} bytes of evidence", samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--requests", type=int, default=100)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        running_fleet(Path(folder), gpus=8) as fleet,
        fleet.replica() as replica,
    ):
        fleet.engine.remember = False
        print("SIMULATED evidence. CPU time of the caller for one request, as medians.")
        measure(Path(folder), fleet, replica, options.rounds, options.requests)


if __name__ == "__main__":
    main()
