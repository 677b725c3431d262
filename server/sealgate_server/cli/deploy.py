"""`sealgate init`, `sealgate serve` and `sealgate baseline`."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sealgate.errors import InputError, printable
from sealgate_server.cli.output import SIMULATED_NOTICE, JsonFlag, own_command, print_json
from sealgate_server.cli.progress import byte_progress
from sealgate_server.cli.signals import unwind_on_sigterm

if TYPE_CHECKING:
    from sealgate_server.deployment import Layout


def init(
    model: Annotated[str, typer.Argument(help="A model's folder, or a Hugging Face id.")],
    folder: Annotated[Path, typer.Option("--dir", metavar="D", help="A new folder for all files.")] = Path(
        "sealgate-deployment"
    ),
    broker_url: Annotated[
        str, typer.Option(metavar="URL", help="Where the server will reach the broker.")
    ] = "https://127.0.0.1:8444",
    simulate: Annotated[
        Literal["tdx", "snp"] | None, typer.Option(help="Simulate this CPU and one GPU, to try the steps.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Seal a model, and make a broker, a customer token, an API key and a server config."""
    from dataclasses import asdict

    from sealgate_server.deployment import Layout, Plan, create_deployment

    unwind_on_sigterm()
    plan, layout = Plan(model, broker_url, tee=simulate), Layout(folder)
    with byte_progress("Sealing") as progress:
        sealed = create_deployment(folder, plan, progress).sealed
    if as_json:
        paths = ("broker_config", "server_config", "broker_key", "api_key")
        print_json(
            {
                "model": plan.served_name,
                "digest": sealed.manifest.digest,
                "simulated": simulate is not None,
                "skipped": [asdict(file) for file in sealed.skipped],
                "files": {name: str(getattr(layout, name).absolute()) for name in paths},
            }
        )
        return
    for file in sealed.skipped:
        print(f"Skipped {printable(file.path)} ({file.reason})")
    print(f"Sealed {plan.served_name} as {sealed.manifest.digest}\n")
    print(f"{layout.broker}/  holds the model's key. Keep it off the VM, and back it up.")
    print(f"{layout.server}/  goes to the confidential VM.")
    print(f"{layout.api_key}  is a caller's API key.\n")
    print(_next_steps(layout, broker_url, simulated=simulate is not None))


def _next_steps(layout: "Layout", broker_url: str, *, simulated: bool) -> str:

    from sealgate.documents.urls import is_loopback

    command = shlex.quote(own_command())
    broker, server = shlex.quote(str(layout.broker_config)), shlex.quote(str(layout.server_config))
    steps = [
        f"Start the broker:\n     {command} broker serve --config {broker}",
        f"Start the server. It is refused, and waits:\n     {command} serve --config {server}",
        f"Approve it, and it becomes ready:\n     {command} broker approve --config {broker}",
    ]
    if simulated:
        steps.insert(0, f"Install SGLang for the CPU:\n     {command} engine install")
    lines = [f"{number}. {step}" for number, step in enumerate(steps, 1)]
    if simulated:
        lines.append(f"\n{SIMULATED_NOTICE}")
    elif is_loopback(broker_url):
        lines.append(
            "\nThe broker's URL is on loopback, and a broker on the VM keeps no key from that VM's operator."
            "\nUse a tunnel, or run init again with --broker-url https://HOST:8444."
        )
    return "\n".join(lines)


def serve(
    config: Annotated[Path, typer.Option(metavar="F", help="The server's config file.")],
) -> None:
    """Attest, get the model's key, and serve for as long as the lease lasts."""
    _require_linux()

    from sealgate.documents.parsing import load_toml
    from sealgate_server.config.server import ServerConfig
    from sealgate_server.serve import run_server

    run_server(load_toml(ServerConfig, config))


def baseline(
    config: Annotated[Path, typer.Option(metavar="F", help="The confidential server's own config file.")],
    model: Annotated[Path, typer.Option(metavar="D", help="The plain model's folder.")],
    dummy_weights: Annotated[
        bool, typer.Option("--dummy-weights", help="Random weights: D needs only the config and tokenizer.")
    ] = False,
) -> None:
    """Serve WITHOUT confidentiality on a CC-off machine, to measure what CC costs."""
    _require_linux()

    from sealgate.documents.parsing import load_toml
    from sealgate_server.baseline import BaselineConfig, run_baseline

    run_baseline(load_toml(BaselineConfig, config), model, dummy_weights=dummy_weights)


def _require_linux() -> None:
    if sys.platform != "linux":
        raise InputError("the server runs only on Linux")
