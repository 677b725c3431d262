"""`sealgate proxy`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from sealgate.errors import CouldNotCheck
from sealgate_server.cli import caller_options as options
from sealgate_server.cli.output import SIMULATED_NOTICE, explain, note


def proxy(
    url: options.Url,
    policy: options.PolicyFile = None,
    key: options.KeyFile = None,
    model_digest: options.ModelDigest = None,
    max_age: options.MaxAge = options.DEFAULT_MAX_AGE,
    allow_simulated: options.AllowSimulated = False,
    ehbp: options.Ehbp = False,
    ca_cert: options.CaCert = None,
    receipts: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Demand a receipt for each answer, and keep it here.")
    ] = None,
    listen: Annotated[
        str, typer.Option(metavar="[HOST:]PORT", help="Where to take plain HTTP.")
    ] = "127.0.0.1:8080",
) -> None:
    """Serve the API locally, and pass requests on only to a server that passes verification."""
    import asyncio

    from sealgate.client._examination import look_at
    from sealgate.client._settings import Settings, load_trust, server_url
    from sealgate.documents.urls import is_loopback
    from sealgate_server.proxy import listen_address, serve_proxy

    server, address = server_url(url), listen_address(listen)
    trust = load_trust(
        policy, key, model_digest=model_digest, max_age=max_age, allow_simulated=allow_simulated
    )
    settings = Settings.of(trust, ehbp=ehbp, ca_cert=ca_cert, receipts=receipts)
    try:
        verdict = look_at(server, settings).judged(settings)
        note(f"Verified {server}: model {verdict.identity.model}, workload {verdict.workload}.")
        simulated = verdict.simulated
    except CouldNotCheck as error:  # a sidecar may start before its server
        note(f"{explain(error)}\nStarting anyway. No request is passed on until the server is verified.")
        simulated = trust.policy.test_roots is not None if trust.policy else allow_simulated
    if simulated:
        note(SIMULATED_NOTICE)

    def announce(own_url: str) -> None:
        if not is_loopback(own_url):
            note("Prompts and API keys reach this port unencrypted. Keep it within one pod or machine.")
        print(f"Listening on {own_url}/v1", flush=True)

    logging.basicConfig(format="%(asctime)s %(message)s")
    asyncio.run(serve_proxy(server, settings, address, announce))
