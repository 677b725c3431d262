"""`sealgate broker`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sealgate_server.cli.output import JsonFlag, command_group, note, print_json

if TYPE_CHECKING:
    from sealgate_server.config.broker import BrokerConfig

app = command_group("Run the key broker and edit what it allows.")

_Config = Annotated[Path, typer.Option("--config", metavar="F", help="The broker's config file.")]


def _load(path: Path) -> "BrokerConfig":
    from sealgate.documents.parsing import load_toml
    from sealgate_server.config.broker import BrokerConfig

    return load_toml(BrokerConfig, path)


@app.command()
def serve(
    config: _Config,
    replica: Annotated[
        str | None, typer.Option(metavar="NAME", help="Names this process's logs, in place of `replica`.")
    ] = None,
) -> None:
    """Release model keys to servers that pass attestation and the policy."""
    import re

    from sealgate.documents.model import NAME_PATTERN
    from sealgate.errors import InputError
    from sealgate_server.broker.service import run_broker

    broker = _load(config)
    if replica is not None:
        if not re.fullmatch(NAME_PATTERN, replica):
            raise InputError("--replica must be 1 to 64 letters, digits, dots, dashes and underscores")
        broker = broker.model_copy(update={"replica": replica})
    run_broker(broker)


@app.command("add-customer")
def add_customer(
    name: Annotated[str, typer.Argument(help="Letters, digits, dots, dashes and underscores.")],
    config: _Config,
    as_json: JsonFlag = False,
) -> None:
    """Print a new token for a customer's servers. Only its hash is kept."""
    from sealgate_server.broker import customers

    token = customers.add_customer(_load(config).customers, name)
    if as_json:
        print_json({"customer": name, "token": token})
    else:
        print(token)
        note("This is shown once. It goes in the file that `broker.token_file` names on the server.")


@app.command()
def approve(
    config: _Config,
    server: Annotated[
        str | None, typer.Argument(help="The start of a server's id, if different ones are waiting.")
    ] = None,
    workload: Annotated[
        Literal["trust-guest-root", "measured-image", "init-data"],
        typer.Option(help="What ties Sealgate's code to the VM's measurement."),
    ] = "trust-guest-root",
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show how a refused, genuine server differs from the policy, and add a rule for it."""
    from sealgate_server.cli.approval import approve_server

    approve_server(_load(config), server, workload, yes=yes, as_json=as_json)


@app.command()
def revoke(
    config: _Config,
    customer: Annotated[str | None, typer.Option(metavar="NAME", help="This customer's servers.")] = None,
    model: Annotated[str | None, typer.Option(metavar="DIGEST", help="Servers of this model.")] = None,
    machine: Annotated[str | None, typer.Option(metavar="HEX", help="The CPU with this hardware id.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Stop the servers that match all the given options, at their next renewal."""
    from sealgate_server.broker.revoking import add_revocation

    broker = _load(config)
    entry = add_revocation(broker, customer=customer, model=model, machine=machine)
    if as_json:
        print_json({"revoked": entry, "file": str(broker.revocations)})
    else:
        print(f"Revoked. To lift it, remove the entry from {broker.revocations}.")
