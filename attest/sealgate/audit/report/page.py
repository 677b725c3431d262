"""Filling in the page."""

import base64
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from sealgate import __version__
from sealgate.audit.report import wording
from sealgate.audit.report.history import History
from sealgate.audit.report.timeline import Timeline
from sealgate.audit.report.verdict import findings_by_check, replies
from sealgate.audit.results import Audit, count_of
from sealgate.errors import printable
from sealgate.log.notes import VerifierKey

_SERVERS_IN_FULL = 12
_MARK_WIDTH = 4.0  # in percent: closer marks would overlap on a phone


@dataclass(frozen=True)
class Axis:
    start: int
    end: int

    def spans(self, spans: Iterable[tuple[int, int]], *, gap: float = 0.3) -> list[tuple[float, float]]:
        """Where each begins and ends, in percent. Those that the eye could not part become one."""
        drawn: list[tuple[float, float]] = []
        for span in sorted(spans):
            left, right = (
                round(100 * (time - self.start) / max(1, self.end - self.start), 2) for time in span
            )
            if drawn and left - drawn[-1][1] < gap:
                drawn[-1] = drawn[-1][0], max(right, drawn[-1][1])
            else:
                drawn.append((left, right))
        return drawn

    def lane(self, servers: Sequence[Timeline], name: str) -> list[tuple[float, float]]:
        if name == "recorded":
            return self.spans((server.first, server.last) for server in servers)
        spans = (span for server in servers for span in server.lanes[name].spans)
        return self.spans(spans) if name == "leased" else self.spans(spans, gap=_MARK_WIDTH)


def _as_text(value: object) -> object:
    """Autoescape stops markup. This stops control characters, and those that reverse the text around them."""
    return value if isinstance(value, Markup) else printable(value)


def _resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def render_page(
    audit: Audit, history: History, *, key: VerifierKey | None, customer: str | None, own_policy: bool
) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, finalize=_as_text, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        count_of=count_of,
        duration=wording.duration,
        fingerprint=wording.fingerprint,
        moment=wording.moment,
        number="{:,}".format,
    )
    servers = sorted(history.timelines.values(), key=lambda server: server.interest, reverse=True)
    folded = defaultdict(list)
    for server in servers[_SERVERS_IN_FULL:]:
        folded[server.ending].append(server)
    style = _resource("page.css")
    return environment.from_string(_resource("page.html")).render(
        audit=audit,
        history=history,
        replies=replies(audit),
        findings=findings_by_check(audit),
        logs=[log for log in audit.logs if not log.duplicate],
        servers=sorted(servers[:_SERVERS_IN_FULL], key=lambda server: (server.first, server.server)),
        folded=folded,
        axis=Axis(min(each.first for each in servers), max(each.last for each in servers))
        if servers
        else None,
        between=wording.between,
        key=key,
        customer=customer,
        own_policy=own_policy,
        version=__version__,
        style=Markup(style),
        style_digest=base64.b64encode(sha256(style.encode()).digest()).decode(),
    )
