"""A comparison as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files

from sealgate import __version__
from sealgate_server.overhead import wording
from sealgate_server.overhead.comparison import Comparison, Ratios
from sealgate_server.overhead.markup import Markup, tag
from sealgate_server.overhead.plots import plot
from sealgate_server.overhead.result import Load
from sealgate_server.overhead.runs import LATENCY, METRICS, THROUGHPUT, TOKEN_TIME, TTFT, Metric

_METHOD = (
    "Retained is 100 x ON / OFF, and overhead is 100 x (ON / OFF - 1). Times are means. Intervals are at "
    f"95%, from the spread between repeats. Made by Sealgate {__version__}."
)


def comparison_page(comparison: Comparison) -> str:
    pairing = comparison.pairing
    title = "Comparison of two runs" if pairing.not_cc() else "The cost of confidential computing"
    off, on = wording.setup_facts(pairing.off), wording.setup_facts(pairing.on)
    gate = comparison.gate_verdict()
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name_="viewport", content="width=device-width, initial-scale=1"),
        tag(
            "meta",
            http_equiv="Content-Security-Policy",
            content="default-src 'none'; style-src 'unsafe-inline'",
        ),
        tag("title", title),
        tag("style", Markup(files(__package__).joinpath("page.css").read_text())),
    )
    subject = (on[name] for name in ("Model", "GPUs", "Engine"))
    main = tag(
        "main",
        tag("h1", title),
        tag("p", " \u00b7 ".join(it for it in subject if it not in (wording.MISSING, "none")), class_="soft"),
        *(tag("p", notice, class_="notice") for notice in pairing.notices()),
        tag("div", *_tiles(comparison.overall), class_="tiles"),
        tag("p", comparison.verdict()),
        tag("p", gate, class_="failed" if comparison.gate_failures() else "passed") if gate else "",
        *_list("Warnings", pairing.warnings()),
        *_list("Advice", [f"{each.problem} {each.next_step}" for each in comparison.advice]),
        *_sweeps(comparison),
        *_probes(comparison),
        tag("h2", "Set-up"),
        _table(["", "OFF", "ON"], ([name, off[name], on[name]] for name in off), kind="setup"),
        tag("p", tag("small", _METHOD)),
    )
    return f"<!doctype html>\n{tag('html', head, tag('body', main), lang='en')}\n"


def _tiles(overall: Ratios) -> Iterator[Markup]:
    for metric in (THROUGHPUT, TTFT, TOKEN_TIME, LATENCY):
        if ratio := overall.get(metric):
            title = metric.title if metric.is_time else "Throughput retained"
            spread = f"All loads; {wording.interval(metric, ratio)}" if ratio.interval() else "All loads"
            yield tag(
                "div", title, tag("b", wording.change(metric, ratio)), tag("small", spread), class_="card"
            )


def _list(title: str, items: Sequence[str]) -> list[Markup]:
    return [tag("h2", title), tag("ul", *(tag("li", item) for item in items))] if items else []


def _sweeps(comparison: Comparison) -> Iterator[Markup]:
    for loads in comparison.pairing.sweeps():
        rows = {match.load: comparison.loads[match.load] for match in loads}
        first = loads[0].load
        axis = "requests sent a second" if first.rate else "concurrent requests"
        yield tag("h2", first.lengths().capitalize() + (", at fixed rates" if first.rate else ""))
        figures = []
        for metric in METRICS:
            if points := [(_tick(load), ratios[metric]) for load, ratios in rows.items() if metric in ratios]:
                legend = tag("span", "OFF", class_="off"), tag("span", "ON", class_="on")
                caption = tag("figcaption", tag("b", metric.title), *legend)
                figures.append(tag("figure", caption, plot(metric, points, axis), class_="card"))
        yield tag("div", *figures, class_="plots")
        yield _table(
            ["Load", *(metric.title for metric in METRICS)],
            (
                [load.pressure(), *(_cell(metric, ratios) for metric in METRICS)]
                for load, ratios in rows.items()
            ),
        )


def _tick(load: Load) -> str:
    return f"{load.rate:g}" if load.rate else str(load.concurrency or "all")


def _cell(metric: Metric, ratios: Ratios) -> str:
    if (ratio := ratios.get(metric)) is None:
        return wording.MISSING
    amounts = " \u2192 ".join(wording.amount(metric, side) for side in (ratio.off, ratio.on))
    spread = tag("small", wording.interval(metric, ratio)) if ratio.interval() else ""
    return tag("div", tag("b", wording.change(metric, ratio)), spread, tag("small", amounts))


def _probes(comparison: Comparison) -> Iterator[Markup]:
    if causes := comparison.causes:
        yield tag("h2", "Probes")
        yield tag("p", causes.verdict())
        yield _table(["Probe", "OFF", "ON", "ON / OFF"], wording.probe_rows(causes))


def _table(head: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "figures") -> Markup:
    body = (tag("tr", tag("th", name), *(tag("td", cell) for cell in cells)) for name, *cells in rows)
    table = tag("table", tag("thead", tag("tr", *(tag("th", each) for each in head))), tag("tbody", *body))
    return tag("div", table, class_=f"card {kind}")
