"""Charts as inline SVG. Colours come from the page's style sheet, and all text is escaped."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from bittrue.training.display import printable

COLOURS = 6
LEFT, RIGHT, TOP, BOTTOM = 52, 14, 10, 38
MOST_DOTS, MOST_POINTS = 60, 400


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    label: str = ""
    span: tuple[float, float] | None = None
    """The ends of its error bar."""


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    joined: bool = True


class Axis:
    """Maps `values`, with some room around them, to the pixels from `start` to `end`."""

    def __init__(self, values: Iterable[float], start: float, end: float, log: bool) -> None:
        self.start, self.end, self.log = start, end, log
        self.warp: Callable[[float], float] = math.log10 if log else float
        warped = sorted(map(self.warp, values))
        room = 0.06 * (warped[-1] - warped[0]) or 0.05 * abs(warped[0]) or 1
        self.low, self.high = warped[0] - room, warped[-1] + room

    def __call__(self, value: float) -> float:
        share = (self.warp(value) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self, whole: bool = False) -> list[float]:
        most = min(8, abs(self.end - self.start) / (22 if self.end < self.start else 45))
        least = max((self.high - self.low) / most, 1 if whole or self.log else 0)
        decade = 10 ** math.floor(math.log10(least))
        step = next(decade * each for each in (1, 2, 5, 10) if decade * each >= least)
        ticks = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [10.0 ** (k * step) if self.log else k * step for k in ticks]


def chart(
    title: str, series: Sequence[Series], x_title: str, *, wide: bool = False, log: bool = False
) -> Markup:
    """Lines and dots on one pair of axes. It is empty if there is nothing to draw."""
    series = [Series(each.name, _drawable(each.points, log), each.joined) for each in series]
    points = [point for each in series for point in each.points]
    if not points:
        return Markup()
    width, height = (1050, 250) if wide else (280, 180)
    x = Axis((each.x for each in points), LEFT, width - RIGHT, log=False)
    y = Axis((end for p in points for end in p.span or [p.y]), height - BOTTOM, TOP, log)
    parts = _axes(x, y, x_title, whole=all(each.x == int(each.x) for each in points))
    keys = []
    for index, each in enumerate(series):
        if each.points:
            colour = f"c{index % COLOURS}"
            parts.append(_tag("g", *_marks(each, x, y), class_=colour))
            keys.append(_tag("span", each.name, class_=f"key {colour}"))
    caption = _tag("figcaption", _tag("b", title), *keys * (len(keys) > 1))
    picture = _tag("svg", *parts, viewBox=f"0 0 {width} {height}", role="img", aria_label=title)
    return _tag("figure", caption, picture)


def histogram(counts: Sequence[int], levels: Sequence[float]) -> Markup:
    """Counts on a logarithmic scale, over the range of a grid and lines at its `levels`."""
    width, height, top = 3 * len(counts), 30, math.log1p(max(counts)) or 1
    steps = "".join(f"V{height - round(height * math.log1p(n) / top)}h3" for n in counts)
    first, last = (round(width * levels[end], 1) for end in (0, -1))
    lines = "".join(f"M{width * level:.1f} 0V{height}" for level in levels)
    return _tag(
        "svg",
        _tag("rect", x=first, width=round(last - first, 1), height=height),
        _tag("path", d=f"M0 {height}{steps}V{height}Z", class_="bars"),
        _tag("path", d=lines, class_="levels"),
        viewBox=f"0 0 {width} {height}",
        class_="histogram",
    )


def _drawable(points: Sequence[Point], log: bool) -> list[Point]:
    found = [each for each in points if math.isfinite(each.y) and (each.y > 0 or not log)]
    if any(each.label for each in found):
        return found
    return found[:: -(len(found) // MOST_POINTS + 1)][::-1]


def _axes(x: Axis, y: Axis, x_title: str, whole: bool) -> list[Markup]:
    parts = [_tag("text", x_title, x=(x.start + x.end) / 2, y=y.start + 32, class_="middle")]
    for tick in y.ticks():
        parts.append(_tag("path", d=f"M{x.start} {y(tick)}H{x.end}", class_="rule"))
        parts.append(_tag("text", f"{tick:.5g}", x=x.start - 6, y=y(tick) + 4, class_="end"))
    for tick in x.ticks(whole):
        parts.append(_tag("text", f"{tick:.7g}", x=x(tick), y=y.start + 16, class_="middle"))
    return [*parts, _tag("path", d=f"M{x.start} {y.start}H{x.end}", class_="axis")]


def _marks(series: Series, x: Axis, y: Axis) -> Iterable[Markup]:
    if series.joined:
        yield _tag("polyline", points=" ".join(f"{x(p.x)},{y(p.y)}" for p in series.points))
    is_crowded = len(series.points) > MOST_DOTS
    for point in series.points:
        if point.span:
            yield _tag("path", d=f"M{x(point.x)} {y(point.span[0])}V{y(point.span[1])}")
        if point.label or not is_crowded:
            hint = _tag("title", f"{point.label or series.name}: {point.y:.4g}")
            radius = 5 if point.span else 2 if is_crowded else 3
            yield _tag("circle", hint, cx=x(point.x), cy=y(point.y), r=radius)
        if point.span:
            side = "end" if x(point.x) > (x.start + x.end) / 2 else "start"
            beside = x(point.x) + (-9 if side == "end" else 9)
            yield _tag("text", point.label, x=beside, y=y(point.y) + 4, class_=side)


def _tag(name: str, *children: str, **attributes: object) -> Markup:
    pairs = (
        Markup(' {}="{}"').format(key.rstrip("_").replace("_", "-"), as_text(value))
        for key, value in attributes.items()
    )
    inside = Markup().join(map(as_text, children))
    return Markup("<{0}{1}>{2}</{0}>").format(name, Markup().join(pairs), inside)


def as_text(value: object) -> str:
    """Markup stays as it is. Anything else loses its control characters, and awaits escaping."""
    return value if isinstance(value, Markup) else printable(str(value))
