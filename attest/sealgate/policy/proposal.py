"""A rule that would allow a given server."""

from typing import Any

from sealgate.documents.model import duration_text
from sealgate.errors import raise_if_any
from sealgate.evidence.claims import Claims
from sealgate.policy.decision import mismatches
from sealgate.policy.platform import Workload, rule_for
from sealgate.policy.rules import Rule
from sealgate.protocol.identity import Identity


def propose_rule(
    identity: Identity, claims: Claims, *, customer: str | None, workload: Workload, at: int
) -> Rule:
    """Raises NotAllowed for a machine that no rule should allow, such as one in debug mode."""
    fields = {"customer": customer, "model": identity.model, "unsafe": identity.unsafe}
    rule = Rule.model_validate({**dict(rule_for(claims, workload)), **fields})
    raise_if_any(mismatches(rule, identity, claims, at=at))
    return rule


def rule_table(rule: Rule) -> dict[str, Any]:
    """The rule as a person would write it: who and what first, defaults left out."""
    table = rule.model_dump(mode="json", exclude_defaults=True)
    for name in ("lease", "renew_every"):
        if isinstance(table.get(name), int):
            table[name] = duration_text(table[name])
    return {**{name: table[name] for name in ("customer", "model") if name in table}, **table}
