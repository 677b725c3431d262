"""The three questions that the page opens with, and the findings behind a failure."""

from collections import defaultdict
from typing import Literal

from sealgate.audit import checks
from sealgate.audit.results import Audit, Finding

Reply = Literal["good", "bad", "open"]

_OF_DECISIONS = {check.id for check in (checks.GRANT, checks.REFUSAL, checks.POLICY, checks.TIME)}


def replies(audit: Audit) -> dict[str, Reply]:
    """Records that do not hold up leave the other questions open, however good the rest looks."""
    found = {id: findings[0].failure.kind for id, findings in findings_by_check(audit).items()}

    def reply(ids: set[str], otherwise: Reply) -> Reply:
        kinds = {found.get(id) for id in ids & audit.finding_counts.keys()}
        return otherwise if not kinds else "open" if kinds == {"could-not-check"} else "bad"

    others = audit.finding_counts.keys() - _OF_DECISIONS - {checks.NO_LEASE.id, checks.SIMULATED.id}
    records = reply(others, "good")
    rest: Reply = "good" if records == "good" else "open"
    return {
        "records": records,
        "decisions": reply(_OF_DECISIONS, rest if audit.replays.total() else "open"),
        "requests": reply(
            {checks.NO_LEASE.id}, rest if any(log.side == "server" for log in audit.logs) else "open"
        ),
    }


def findings_by_check(audit: Audit) -> dict[str, list[Finding]]:
    grouped = defaultdict(list)
    for finding in audit.findings:
        grouped[finding.failure.id].append(finding)
    return dict(grouped)
