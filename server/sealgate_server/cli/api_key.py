"""`sealgate api-key`."""

from pathlib import Path
from typing import Annotated

import typer

from sealgate_server.cli.output import JsonFlag, command_group, note, print_json

app = command_group("Manage callers' API keys.")


@app.command()
def new(
    tenant: Annotated[str, typer.Argument(help="Whose key it is. A new name makes a new tenant.")],
    file: Annotated[Path, typer.Option(help="The key file that `gateway.api_keys` names.")],
    as_json: JsonFlag = False,
) -> None:
    """Make a key, add its hash to the key file, and print the key."""
    from sealgate_server.gateway.api_keys import add_key, key_hash

    created = not file.exists()
    key = add_key(file, tenant)
    if as_json:
        print_json({"tenant": tenant, "key": key, "hash": key_hash(key.encode()), "file": str(file)})
    else:
        print(key)
        note(f"{'Created' if created else 'Updated'} {file}. It holds only the hash, so save the key now.")
