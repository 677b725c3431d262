"""What changed between two stored policies, for one customer."""

from collections.abc import Iterator
from pathlib import Path

from sealgate.audit.report.wording import duration, fingerprint
from sealgate.audit.results import count_of
from sealgate.documents.parsing import parse_toml
from sealgate.errors import SealgateError
from sealgate.log.blobs import BlobStore
from sealgate.policy import Policy, Rule

_MAX_PHRASES = 6
_SETTINGS = {
    "lease": "length of a permission",
    "renew_every": "time between checks",
    "expires": "end date of the rule",
    "workload": "what binds the software",
    "gpu.count": "number of GPUs",
}


def _settings(value: object, prefix: str = "") -> dict[str, object]:
    if not isinstance(value, dict):
        return {prefix.removesuffix("."): value}
    return {
        key: leaf for name, part in value.items() for key, leaf in _settings(part, f"{prefix}{name}.").items()
    }


def _shown(name: str, value: object) -> str:
    if name in ("lease", "renew_every") and isinstance(value, int):
        return duration(value)
    text = "not set" if value is None else str(value)
    return text if len(text) <= 40 else f"{text[:24]}\u2026"


def _edits(old: Rule, new: Rule) -> Iterator[str]:
    before, after = (_settings(rule.model_dump(mode="json")) for rule in (old, new))
    for name in dict.fromkeys([*before, *after]):
        if before.get(name) != after.get(name):
            was, now = (_shown(name, side.get(name)) for side in (before, after))
            yield f"Changed the {_SETTINGS.get(name, f'setting {name}')} from {was} to {now}."


def _differences(old: Policy | None, new: Policy, customer: str | None) -> Iterator[str]:
    before, after = (
        [rule for rule in (policy.allow if policy else ()) if customer in (None, rule.customer)]
        for policy in (old, new)
    )
    if old is None:
        yield f"The first version seen. It has {count_of(len(after), 'rule')}."
        return
    if old.test_roots != new.test_roots:
        yield (
            "It now trusts simulated hardware."
            if new.test_roots
            else "It no longer trusts simulated hardware."
        )
    removed, added = (
        [rule for rule in before if rule not in after],
        [rule for rule in after if rule not in before],
    )
    if len(removed) == len(added) == 1:
        yield from _edits(removed[0], added[0])
        return
    yield from (f"Added a rule that allows model {fingerprint(rule.model)}." for rule in added)
    yield from (f"Removed a rule that allowed model {fingerprint(rule.model)}." for rule in removed)


def describe_change(folder: Path, old: str | None, new: str, customer: str | None) -> str:
    """`old` and `new` are blobs of the log in `folder`."""

    def load(digest: str) -> Policy:
        return parse_toml(Policy, BlobStore(folder).get(digest).decode(), Path("stored policy"))

    try:
        phrases = list(_differences(load(old) if old else None, load(new), customer))
    except (SealgateError, ValueError):  # the audit has a finding for it
        return "This version, or the one before, could not be read."
    if len(phrases) > _MAX_PHRASES:
        phrases[_MAX_PHRASES:] = [f"And {count_of(len(phrases) - _MAX_PHRASES, 'more change')}."]
    return " ".join(phrases) or "The same rules as before, in another order or wording."
