"""One metric across loads as SVG: both runs above, and their ratio with its interval below."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from sealgate_server.overhead import wording
from sealgate_server.overhead.comparison import percent
from sealgate_server.overhead.markup import Markup, tag
from sealgate_server.overhead.ratios import Ratio
from sealgate_server.overhead.runs import Metric

_WIDTH, _HEIGHT, _LEFT, _RIGHT = 340, 272, 52, 334
_UPPER, _LOWER = (8, 138), (166, 232)  # the top and bottom of each panel
_MOST_LABELS = 9


@dataclass(frozen=True)
class _Scale:
    ticks: list[float]
    panel: tuple[int, int]

    @classmethod
    def over(cls, values: Sequence[float], steps: int, panel: tuple[int, int]) -> "_Scale":
        rough = (max(values) - min(values)) / steps or 1
        power = 10 ** math.floor(math.log10(rough))
        step = next(each * power for each in (1, 2, 5, 10) if each * power >= rough)
        first = math.floor(min(values) / step)
        return cls(
            [it * step for it in range(first, max(first + 1, math.ceil(max(values) / step)) + 1)], panel
        )

    def y(self, value: float) -> float:
        top, bottom = self.panel
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return float(bottom - min(1, max(0, share)) * (bottom - top))

    def grid(self, label: Callable[[float], str]) -> Iterator[Markup]:
        for tick in self.ticks:
            yield tag("line", x1=_LEFT, x2=_RIGHT, y1=self.y(tick), y2=self.y(tick), class_="grid")
            yield tag("text", label(tick), x=_LEFT - 7, y=self.y(tick) + 3.5, text_anchor="end")


def plot(metric: Metric, points: Sequence[tuple[str, Ratio]], axis_title: str) -> Markup:
    """Each point is a load's label and its ratio. Loads are evenly spaced."""
    xs = [_LEFT + (index + 0.5) * (_RIGHT - _LEFT) / len(points) for index in range(len(points))]
    ratios = [ratio for _, ratio in points]
    labels = list(zip(xs, points, strict=True))[:: math.ceil(len(points) / _MOST_LABELS)]
    return tag(
        "svg",
        *_amounts(metric, xs, ratios),
        *_changes(metric, xs, ratios),
        *(tag("text", label, x=x, y=_LOWER[1] + 17, text_anchor="middle") for x, (label, _) in labels),
        tag("text", axis_title, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 5, text_anchor="middle"),
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label=f"{metric.title} by {axis_title}",
    )


def _amounts(metric: Metric, xs: Sequence[float], ratios: Sequence[Ratio]) -> Iterator[Markup]:
    scale = _Scale.over([0, *(side for ratio in ratios for side in (ratio.off, ratio.on))], 4, _UPPER)
    factor, unit = (1, "") if not metric.is_time else (1, " s") if scale.ticks[-1] > 1 else (1000, " ms")
    yield from scale.grid(lambda tick: f"{tick * factor:,g}{unit}")
    for side in ("off", "on"):
        points = [(x, getattr(ratio, side)) for x, ratio in zip(xs, ratios, strict=True)]
        yield tag("polyline", points=" ".join(f"{x:.1f},{scale.y(it):.1f}" for x, it in points), class_=side)
        for x, value in points:
            title = tag("title", f"{side.upper()}: {wording.amount(metric, value)}")
            yield tag("circle", title, cx=x, cy=scale.y(value), r=3, class_=side)


def _changes(metric: Metric, xs: Sequence[float], ratios: Sequence[Ratio]) -> Iterator[Markup]:
    equal = percent(metric, 1)
    centres = [percent(metric, ratio.value) for ratio in ratios]
    ranges = [[percent(metric, end) for end in ratio.interval() or ()] for ratio in ratios]
    # A very wide interval runs to the panel's edge, and does not flatten the others.
    ends = [
        end for centre, each in zip(centres, ranges, strict=True) for end in each if abs(end - centre) < 100
    ]
    scale = _Scale.over([equal - (not metric.is_time), equal + metric.is_time, *centres, *ends], 3, _LOWER)
    yield tag("text", wording.change_title(metric), x=_LEFT, y=_LOWER[0] - 7, class_="panel")
    yield from scale.grid(lambda tick: f"{tick:,g}%")
    yield tag("line", x1=_LEFT, x2=_RIGHT, y1=scale.y(equal), y2=scale.y(equal), class_="equal")
    for x, ratio, centre, each in zip(xs, ratios, centres, ranges, strict=True):
        if each:
            yield tag("line", x1=x, x2=x, y1=scale.y(each[0]), y2=scale.y(each[1]), class_="range")
        title = tag("title", f"{wording.change(metric, ratio)} ({wording.interval(metric, ratio)})")
        yield tag("circle", title, cx=x, cy=scale.y(centre), r=3, class_="change")
