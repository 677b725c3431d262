"""`sealgate doctor`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from sealgate.errors import InputError
from sealgate_server.cli.output import SIMULATED_NOTICE, JsonFlag, print_json


def doctor(
    config: Annotated[
        Path | None, typer.Option(metavar="F", help="The server's config. Default: check only the machine.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Say what would keep this machine from serving, and how to mend it. Asks for no key."""
    if sys.platform != "linux":
        raise InputError("the server runs only on Linux")

    from sealgate_server.doctor import examine

    report = examine(config)
    if as_json:
        print_json(report.as_dict())
    else:
        print(report.as_text())
        if report.simulated:
            print(SIMULATED_NOTICE)
    raise typer.Exit(report.exit_code)
