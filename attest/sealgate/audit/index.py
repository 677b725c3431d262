"""Verified records in a temporary database, so that memory does not grow with the logs."""

import sqlite3
from dataclasses import dataclass
from functools import cached_property

from sealgate.audit.logs import BrokerLog, ServerLog
from sealgate.audit.results import LogSummary
from sealgate.audit.sources import Source
from sealgate.log.notes import VerifierKey

# A sighting is a checkpoint of one log in a record of another. A gist is the digest of what a decision
# and its answer must agree on. `turn` is `time`, but never falls within a log.
_SCHEMA = """
CREATE TABLE records (
    log INT, size INT, line INT, root BLOB, time INT, turn INT, server TEXT, outcome TEXT, gist BLOB,
    uptime REAL, leaf BLOB, PRIMARY KEY (log, size)
);
CREATE TABLE sightings (
    origin TEXT, size INT, root BLOB, log INT, line INT, time INT, gist BLOB, bundle BLOB, workload TEXT
);
CREATE INDEX by_line ON records (log, line);
CREATE INDEX by_witness ON sightings (log);
CREATE INDEX by_origin ON sightings (origin, size);
CREATE INDEX by_server ON records (server, outcome) WHERE server IS NOT NULL;
"""


def new_index() -> sqlite3.Connection:
    index = sqlite3.connect("")  # in a file that SQLite removes
    index.executescript("PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE;" + _SCHEMA)
    return index


@dataclass
class ReadLog:
    number: int  # `log` in the database
    source: Source
    log: BrokerLog | ServerLog
    key: VerifierKey
    summary: LogSummary
    lines: int = 0
    counts_requests: bool = False
    booted_at: float | None = None  # a server's, on the broker's clock, as of its latest answer
    note: str | None = None  # the latest checkpoint
    faulted: bool = False  # damaged, cut or forked, and already reported as such

    @property
    def is_dated(self) -> bool:
        """Else its times are those of a host that nobody trusts. A public model has no better."""
        return self.summary.side == "broker" or self.summary.public or self.booted_at is not None

    @cached_property
    def ends_after_its_period(self) -> bool:
        """Such an excerpt need not reach the checkpoints that others saw later."""
        manifest, last = self.source.manifest, self.summary.last_time
        return self.is_dated and manifest is not None and last is not None and manifest.period.is_before(last)
