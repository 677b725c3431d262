"""The parts of the policy and revocations that go in one customer's log, and tell of no other."""

import threading
from pathlib import Path

import tomlkit

from sealgate.documents.model import Document
from sealgate.documents.parsing import parse_toml
from sealgate.policy import Policy
from sealgate_server.broker.live_file import LiveFile, Version


def as_toml(document: Document) -> str:
    """The same text for the same meaning. It has none of the owner's comments, which may name anyone."""
    return tomlkit.dumps(document.model_dump(mode="json", exclude_defaults=True))


class PolicyExcerpts:
    def __init__(self, file: LiveFile[Policy]) -> None:
        self._file = file
        self._whole: Version[Policy] | None = None
        self._excerpts: dict[str, Version[Policy]] = {}
        self._lock = threading.Lock()

    def of(self, customer: str) -> Version[Policy]:
        with self._lock:
            whole = self._file.last_good()
            if whole is not self._whole:
                self._whole, self._excerpts = whole, {}
            if customer not in self._excerpts:
                rules = tuple(rule for rule in whole.value.allow if rule.customer == customer)
                text = as_toml(whole.value.model_copy(update={"allow": rules}))
                # Parsed back, so that the decision rests on the very text that an auditor replays.
                self._excerpts[customer] = Version(text, parse_toml(Policy, text, Path("policy excerpt")))
            return self._excerpts[customer]
