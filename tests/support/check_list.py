"""Writes docs/checks.md from the checks that the source declares."""

import importlib
import pkgutil

import sealgate
import sealgate_server
from sealgate.errors import Check
from tests.support import needs

PAGE = needs.CHECKOUT / "docs" / "checks.md"
_HEAD = """\
# Exit codes and checks

| Code | Verdict | Means |
|---|---|---|
| 0 | `ok` | |
| 1 | `error` | any other error, or a failed `--min-retained` |
| 2 | `error` | a bad argument or input file |
| 3 | `not-genuine` | something is forged, altered or replayed |
| 4 | `not-allowed` | it is genuine, and the policy does not accept it |
| 5 | `could-not-check` | something needed for a verdict is missing, expired or unreachable |
| 130 | | Ctrl-C ended a command before it was done |

With `--json`, a refusal has `verdict` and `failures`, each with `id`, `kind`, `message`, `expected`,
`observed` and `next_step`. If checks of several kinds fail, the lowest code wins. Ids are stable; texts may
change.

| Id | Code | Fails when | Next step |
|---|---|---|---|
"""


def declared_checks():
    checks = set()
    for package in (sealgate, sealgate_server):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if module.name.endswith("checks"):
                members = vars(importlib.import_module(module.name)).values()
                checks.update(member for member in members if isinstance(member, Check))
    return sorted(checks, key=lambda check: check.id)


def page():
    rows = [
        f"| `{check.id}` | {check.error('', '').exit_code} | {check.message} | {check.next_step} |\n"
        for check in declared_checks()
    ]
    return _HEAD + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page())
