"""Draw a comparison as an SVG bar chart: `python -m benchmarks.chart results.json chart.svg`."""

import argparse
from collections.abc import Iterator
from html import escape
from pathlib import Path

import msgspec

from benchmarks.results import FIGURES, Figure, Results, rounded

MARGIN, PANEL, LABEL, LONGEST_BAR, ROW, HEADING = 24, 420, 84, 250, 24, 46
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2933 }
.title { font-weight: 600; font-size: 14px }
.note { font-size: 11px; fill: #616e7c }
.peer { fill: #b8c2cc }
.ringi { fill: #d9482b }
line { stroke: #1f2933 }
"""


def draw(results: Results) -> str:
    """Return one panel for each figure that was measured, two abreast, with bars from zero."""
    figures = [figure for figure in FIGURES if results.spreads(figure)]
    panel_height = HEADING + ROW * len(results.samples) + MARGIN
    width, height = 2 * (MARGIN + PANEL), 2 * MARGIN + panel_height * ((len(figures) + 1) // 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img">',
        f"<title>The order run on {escape(', '.join(results.samples))}</title>",
        f"<style>{STYLE}</style>",
        # Its own background keeps the text readable on a dark page.
        f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>',
    ]
    for index, figure in enumerate(figures):
        x, y = MARGIN + PANEL * (index % 2), MARGIN + panel_height * (index // 2)
        parts += [f'<g transform="translate({x} {y})">', *_panel(results, figure), "</g>"]
    caption = escape(results.caption())
    parts += [f'<text class="note" x="{MARGIN}" y="{height - MARGIN}">{caption}</text>', "</svg>\n"]
    return "\n".join(parts)


def _panel(results: Results, figure: Figure) -> Iterator[str]:
    spreads = results.spreads(figure)
    unit = LONGEST_BAR / (max(spread.high for spread in spreads.values()) or 1)
    better = "Higher" if figure.higher_is_better else "Lower"
    yield f'<text class="title" y="14">{escape(figure.title)}</text>'
    yield f'<text class="note" y="30">{better} is better</text>'
    for row, (name, spread) in enumerate(spreads.items()):
        y = HEADING + ROW * row + 6
        low, high = LABEL + spread.low * unit, LABEL + spread.high * unit
        kind = "ringi" if name.startswith("ringi") else "peer"
        length = spread.median * unit
        yield f'<text y="{y + 4}">{escape(name)}</text>'
        yield f'<rect class="{kind}" x="{LABEL}" y="{y - 8}" width="{length:.1f}" height="16"/>'
        yield f'<line x1="{low:.1f}" x2="{high:.1f}" y1="{y}" y2="{y}"/>'
        yield f'<text x="{high + 6:.1f}" y="{y + 4}">{rounded(spread.median)}</text>'


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="a file that compare's --json wrote")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    options = parser.parse_args()
    try:
        results = msgspec.json.decode(options.results.read_bytes(), type=Results)
        options.chart.write_text(draw(results), encoding="utf-8")
    except (OSError, msgspec.DecodeError) as error:
        parser.error(f"Cannot chart {options.results}: {error}")


if __name__ == "__main__":
    main()
