"""The options with which a caller says whom it trusts."""

from pathlib import Path
from typing import Annotated

import typer

Url = Annotated[str, typer.Argument(metavar="URL", help="The server, as https://HOST:PORT.")]
PolicyFile = Annotated[
    Path | None, typer.Option("--policy", metavar="F", help="Your policy: which servers you trust.")
]
KeyFile = Annotated[
    Path | None,
    typer.Option("--key", metavar="F", help="The broker's public key, broker.pub: trust what it grants."),
]
ModelDigest = Annotated[
    str | None, typer.Option("--model-digest", metavar="DIGEST", help="Accept only this model.")
]
MaxAge = Annotated[str, typer.Option("--max-age", metavar="DURATION", help="The oldest evidence to accept.")]
AllowSimulated = Annotated[
    bool, typer.Option("--allow-simulated", help="With --key alone, accept simulated hardware.")
]
Ehbp = Annotated[
    bool, typer.Option("--ehbp", help="A load balancer ends TLS: rely on the attested body key.")
]
CaCert = Annotated[
    Path | None,
    typer.Option(
        "--ca-cert", metavar="F", help="With --ehbp: the balancer's authority, if it is a private one."
    ),
]

DEFAULT_MAX_AGE = "24h"
