"""`sealgate audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sealgate.errors import printable
from sealgate_server.cli.output import SIMULATED_NOTICE, JsonFlag, command_group, print_json

if TYPE_CHECKING:
    from sealgate.audit.verification import LogSummary

app = command_group("Check the audit logs.")


def _line(log: "LogSummary") -> str:
    facts = [f"{log.records:,} records, {log.witnessed:,} witnessed"]
    facts += [f"{count:,} {outcome}" for outcome, count in sorted(log.outcomes.items())]
    if log.side == "server":
        facts.append(f"{log.requests:,} requests")
    if not log.vouched:
        facts.append("never got a grant, so this is only its own word")
    if log.torn_last_line:
        facts.append("an unfinished last line, as a crash leaves")
    return f"{log.side} log {printable(log.folder)}\n    {'; '.join(facts)}"


def _not_checked(logs: "list[LogSummary]") -> list[str]:
    gaps = ["whether each decision follows from its stored evidence"]
    if not all(log.witnessed for log in logs):
        gaps.append("whether the logs are complete, where no record is witnessed by the other side")
    elif any(log.witnessed < log.records for log in logs):
        gaps.append("whether records were cut after the witnessed ones")
    return gaps


@app.command()
def verify(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Folders that hold logs.")],
    key: Annotated[Path, typer.Option(metavar="F", help="The broker's public key, broker.pub.")],
    allow_simulated: Annotated[
        bool, typer.Option("--allow-simulated", help="Accept logs of simulated hardware.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check every signature, tree and stored part, and each side's log against the other's."""
    from sealgate.audit import verify_logs
    from sealgate.log.notes import VerifierKey

    logs = verify_logs(paths, VerifierKey.load(key), allow_simulated=allow_simulated)
    simulated = any(log.simulated for log in logs)
    if as_json:
        documents = [vars(log) for log in logs]
        print_json(
            {"verdict": "ok", "simulated": simulated, "logs": documents, "not_checked": _not_checked(logs)}
        )
        return
    print("The logs are intact.", *map(_line, logs), sep="\n")
    for gap in _not_checked(logs):
        print(f"Not checked: {gap}.")
    if simulated:
        print(SIMULATED_NOTICE)
