"""What commands print. Results go to standard output; progress and errors to standard error."""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from sealgate.errors import Refusal, SealgateError

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]

SIMULATED_NOTICE = "SIMULATED hardware under test roots: nothing here is confidential."


def command_group(summary: str) -> typer.Typer:
    # Typer's own tracebacks can show local variables, and those can hold keys.
    return typer.Typer(help=summary, no_args_is_help=True, pretty_exceptions_enable=False)


def own_command() -> str:
    """How to run this program again, for commands that we print."""
    script = Path(sys.executable).with_name("sealgate")
    # `uv run` puts the environment on our PATH, but not on that of the user's next terminal.
    on_path = shutil.which("sealgate") and "UV_RUN_RECURSION_DEPTH" not in os.environ
    return "sealgate" if on_path or not script.exists() else str(script)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def explain(error: SealgateError) -> str:
    if not isinstance(error, Refusal):
        return f"Error: {error}" + (f"\n  next: {error.next_step}" if error.next_step else "")
    lines = [f"Refused: {error.kind.replace('-', ' ')}"]
    for failure in error.failures:
        lines += [
            f"  [{failure.id}] {failure.message}",
            f"      expected: {failure.expected}",
            f"      observed: {failure.observed}",
            f"      next:     {failure.next_step}",
        ]
    return "\n".join(lines)


def show_error(error: SealgateError, *, as_json: bool) -> None:
    if as_json:
        print_json(error.as_dict())
    else:
        note(explain(error))
