"""`sealgate receipt`."""

from pathlib import Path
from typing import Annotated

import typer

from sealgate.errors import InputError, Refusal, SealgateError, printable, refusal
from sealgate_server.cli import caller_options as options
from sealgate_server.cli.output import JsonFlag, command_group, explain, note, print_json

app = command_group("Check the receipts that a verifying client has kept.")


@app.command()
def verify(
    paths: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Receipts, or folders of them.")],
    policy: options.PolicyFile = None,
    key: options.KeyFile = None,
    model_digest: options.ModelDigest = None,
    allow_simulated: options.AllowSimulated = False,
    logs: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Audit logs in which to find the decision. May be repeated."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check, with no network, which machine and model gave each answer."""
    from sealgate.client._settings import load_trust
    from sealgate_server.cli.receipt_tracing import Tracer

    trust = load_trust(policy, key, model_digest=model_digest, allow_simulated=allow_simulated)
    tracer = Tracer(trust, logs or [])
    documents, errors = [], []
    for file in _files(paths):
        try:
            trace = tracer.trace(file)
        except SealgateError as error:
            errors.append(error)
            documents.append({"file": str(file), **error.as_dict()})
            if not as_json:
                note(f"{printable(file)}\n{explain(error)}")
        else:
            if as_json:
                documents.append({"file": str(file), "verdict": "ok", **trace.as_dict()})
            else:
                print(trace.as_text(f"Verified {printable(file)}"))

    failures = [failure for error in errors if isinstance(error, Refusal) for failure in error.failures]
    gravest = refusal(dict.fromkeys(failures)) if failures else next(iter(errors), None)
    if as_json:
        print_json({**(gravest.as_dict() if gravest else {"verdict": "ok"}), "receipts": documents})
    if gravest:
        raise typer.Exit(gravest.exit_code)


def _files(paths: list[Path]) -> list[Path]:
    files = []
    for path in paths:
        if not (found := sorted(path.glob("*.json")) if path.is_dir() else [path]):
            raise InputError(f"{printable(path)} holds no receipt")
        files += found
    return files
