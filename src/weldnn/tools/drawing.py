"""The fused graph as one HTML page. It has no script and fetches nothing."""

from __future__ import annotations

import collections
import html
import itertools
import statistics
from collections.abc import Sequence

from weldnn.errors import printable
from weldnn.runtime.reports import Kernel, Plan
from weldnn.tools.formatting import TextTable, megabytes

# In pixels: a box, an edge that passes through a row, the gap between those, and the pitch of the rows.
_WIDTH, _HEIGHT, _LANE, _GAP, _ROW = 300, 66, 6, 16, 100
_LINE_LENGTH, _BOXES_IN_A_ROW = 40, 3
_HUES = (212, 152, 28, 282, 350)
_STYLE = """
:root { color-scheme: light dark; font: 14px/1.45 system-ui, sans-serif; --line: #8888 }
body { margin: 0; display: grid; grid-template-columns: 1fr min(520px, 40vw); height: 100vh }
main, aside { overflow: auto; padding: 16px 20px }
svg { display: block; margin: auto; max-width: 100%; height: auto }
aside { border-left: 1px solid var(--line); overflow-wrap: anywhere }
h1, h2 { font-size: 18px; margin: 0 0 8px }
p { margin: 2px 0 }
table { border-collapse: collapse; margin: 12px 0; font-size: 13px }
th, td { text-align: left; vertical-align: top; padding: 2px 12px 2px 0 }
th, td:first-child { white-space: nowrap }
section { display: none; border-bottom: 1px solid var(--line); margin-bottom: 16px }
section:target { display: block; scroll-margin-top: 16px }
path { fill: none; stroke: #888; stroke-width: 1.3 }
rect { fill: hsl(var(--hue) 70% 55% / .13); stroke: hsl(var(--hue) 60% 50%); rx: 6px }
rect.work { fill: hsl(var(--hue) 60% 50%); stroke: none; rx: 1px }
a:hover rect:not(.work), a:focus rect:not(.work) { stroke-width: 3 }
a { outline: none }
text { fill: CanvasText; font-size: 12px }
text.name { font-weight: 600 }
"""


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _markup(part: str | TextTable) -> str:
    if isinstance(part, str):
        return f"<p>{_text(part)}</p>"
    head = "".join(f"<th>{_text(title.removeprefix('>'))}</th>" for title in part.titles)
    rows = ("".join(f"<td>{_text(cell)}</td>" for cell in row) for row in part.rows)
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in (head, *rows)) + "</table>"


class _Diagram:
    """Places the kernels in rows, in the order they run. An edge that skips a row gets a lane in that row."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self.rows: dict[int, int] = {}
        # For each row, its boxes and lanes by kernel number, each with what feeds it from the row above.
        self.feeds: list[dict[int, Sequence[int]]] = []
        beside: list[int] = []
        for kernel in kernels:
            if len(beside) in (0, _BOXES_IN_A_ROW) or set(kernel.sources).intersection(beside):
                self.feeds.append({})
                beside = []
            beside.append(kernel.number)
            self.rows[kernel.number] = len(self.feeds) - 1
            self.feeds[-1][kernel.number] = kernel.sources
            for source in kernel.sources:
                for between in self.feeds[self.rows[source] + 1 : -1]:
                    between[source] = (source,)
        self.centers: list[dict[int, float]] = []
        self.width = 0.0
        for row in range(len(self.feeds)):
            self._place(row)

    def _place(self, row: int) -> None:
        """Sort a row by the mean position of each item's sources, which keeps most edges from crossing."""
        feeds = self.feeds[row]
        above = {n: statistics.fmean([self.centers[-1][source] for source in feeds[n]] or [0]) for n in feeds}
        widths = {
            n: (_WIDTH if self.rows[n] == row else _LANE) + _GAP for n in sorted(feeds, key=above.__getitem__)
        }
        total = sum(widths.values())
        ends = itertools.accumulate(widths.values())
        self.centers.append({n: end - (width + total) / 2 for (n, width), end in zip(widths.items(), ends)})
        self.width = max(self.width, total)

    def edges(self) -> str:
        paths = []
        for row, feeds in enumerate(self.feeds):
            top, bottom = row * _ROW - (_ROW - _HEIGHT), row * _ROW
            for number, sources in feeds.items():
                end, middle = self.centers[row][number], (top + bottom) / 2
                for start in (self.centers[row - 1][source] for source in sources):
                    paths.append(f"M{start} {top}C{start} {middle} {end} {middle} {end} {bottom}")
                    paths.append("m-4 -6l4 6l4 -6" if self.rows[number] == row else f"v{_HEIGHT}")
        return f'<path d="{"".join(paths)}"/>'


def _box(kernel: Kernel, layout: _Diagram, hue: int, most_work: int) -> str:
    row = layout.rows[kernel.number]
    left = layout.centers[row][kernel.number] - _WIDTH / 2
    lines = (
        f"{kernel.number}  {kernel.backend} {kernel.schedule}",
        " + ".join(kernel.operators),
        ", ".join(kernel.outputs),
    )
    texts = "".join(
        f'<text class="{"" if place else "name"}" x="10" y="{18 + 17 * place}">'
        f"{_text(line if len(line) <= _LINE_LENGTH else line[: _LINE_LENGTH - 1] + '…')}</text>"
        for place, line in enumerate(lines)
    )
    work = (_WIDTH - 20) * (kernel.multiply_accumulates or 0) / most_work
    return (
        f'<a href="#kernel{kernel.number}" style="--hue:{hue}"><g transform="translate({left} {row * _ROW})">'
        f'<rect width="{_WIDTH}" height="{_HEIGHT}"/>{texts}'
        f'<rect class="work" x="10" y="{_HEIGHT - 8}" width="{work:.1f}" height="3"/></g></a>'
    )


def _details(kernel: Kernel) -> str:
    facts = {
        "operators": " + ".join(kernel.operators),
        "nodes": ", ".join(kernel.nodes),
        "stores": ", ".join(kernel.outputs),
        "reads": ", ".join(f"kernel {source}" for source in kernel.sources),
        "multiply-adds": kernel.multiply_accumulates and f"{kernel.multiply_accumulates:,}",
        "memory traffic": kernel.bytes and megabytes(kernel.bytes),
        "nested": kernel.depth and f"{kernel.depth} deep in branches or loops",
        "fusion stopped": kernel.stopped,
    }
    table = TextTable([], [fact for fact in facts.items() if fact[1]])
    title = _text(f"Kernel {kernel.number}: {kernel.backend} {kernel.schedule}")
    return f'<section id="kernel{kernel.number}"><h2>{title}</h2>{_markup(table)}</section>'


def draw_page(title: str, plan: Plan, facts: Sequence[str | TextTable]) -> str:
    """The graph beside a panel that has `facts`, and the details of the kernel that was clicked."""
    layout = _Diagram(plan.kernels)
    counts = collections.Counter(kernel.backend for kernel in plan)
    hues = dict(zip(counts, itertools.cycle(_HUES)))
    most_work = max((kernel.multiply_accumulates or 1 for kernel in plan), default=1)
    boxes = "\n".join(_box(kernel, layout, hues[kernel.backend], most_work) for kernel in plan)
    legend = "".join(
        f'<p><span style="color:hsl({hues[name]} 60% 50%)">■</span> {_text(name)}: '
        f"{_text(plan.devices.get(name, 'NumPy'))}; kernels: {count}</p>"
        for name, count in counts.items()
    )
    width, height = layout.width, len(layout.feeds) * _ROW
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{_text(title)}</title>
<style>{_STYLE}</style>
<main><svg width="{width}" height="{height}" viewBox="{-width / 2} -2 {width} {height}">
{layout.edges()}
{boxes}
</svg></main>
<aside>{"".join(map(_details, plan))}
<h1>{_text(title)}</h1>{legend}
<p>Each box is a kernel, with a bar for its arithmetic. Click one for its details.</p><br>
{"".join(map(_markup, facts))}
</aside>
</html>
"""
