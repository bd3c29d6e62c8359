"""A document as one HTML page that needs no other file and no network, on a screen or on paper."""

import base64
import html
from collections.abc import Sequence

from ppo_atari.analysis.documents.charts import picture
from ppo_atari.analysis.documents.document import (
    PAGE_POLICY,
    Block,
    Cell,
    Chart,
    Charts,
    Document,
    Heading,
    HeatMap,
    LabelledValues,
    Note,
    Table,
    Text,
    ToPaste,
)
from ppo_atari.util.text import printable

_ROWS_IN_A_BLOCK = 16
# The least share for each shade. Blue against orange needs no full colour vision.
_SHADES = {
    1.035: "#6baed6",
    1.015: "#c6dbef",
    0.985: "#eef1f5",
    0.965: "#feedde",
    0.945: "#fdd0a2",
    0.0: "#fdae6b",
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 68rem;
       margin: 0 auto; padding: 1rem; overflow-wrap: anywhere; print-color-adjust: exact; }
h1 { font-size: 1.4rem; margin: 0; }
h2, h3 { font-size: 1.1rem; margin: 1.3rem 0 .3rem; break-after: avoid; }
h3 { font-size: 1rem; margin-top: .5rem; }
p { margin: .5rem 0; }
.quiet, dt { color: #5a6475; }
p.answer, p.pass, p.inconclusive, p.fail { padding: .4rem .8rem; border-left: 4px solid #1f77b4;
                                           background: #eef5fb; }
p.answer { font-size: 1.2rem; font-weight: 600; }
p.inconclusive { border-color: #b58900; background: #fdf8e3; }
p.fail { border-color: #b3261e; background: #fcebea; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: .7rem 0; }
th, td { padding: .2rem .6rem; text-align: right; vertical-align: top;
         border-bottom: 1px solid #d8dde5; overflow-wrap: normal; }
.words { text-align: left; }
.long { overflow-wrap: anywhere; min-width: 8rem; }
tr, section, .heat { break-inside: avoid; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1rem 1rem; }
dd { margin: 0; }
.charts { display: grid; gap: 0 1rem;
          grid-template-columns: repeat(auto-fit, minmax(min(100%, 20rem), 1fr)); }
img { width: 100%; max-width: 34rem; }
.blocks { display: flex; flex-wrap: wrap; gap: 0 1.2rem; align-items: start; }
.heat { font-size: .75rem; border-collapse: separate; border-spacing: 1px; margin: .3rem 0; }
.heat td, .heat th { text-align: center; min-width: 1.5rem; padding: .05rem; border: 0;
                     font-weight: 400; }
.heat th:first-child { text-align: left; padding-right: .3rem; }
.heat .fail, .heat .absent { font-weight: 700; }
.heat th.fail { color: #b3261e; }
.heat td.fail { outline: 2px solid #1c2330; outline-offset: -2px; }
.heat td.inconclusive { outline: 2px dotted #1c2330; outline-offset: -2px; }
.heat td.absent { background: #b3261e; color: #fff; }
@media print { body { font-size: 12px; padding: 0; } }
""" + "".join(f".s{n} {{ background: {colour}; }}\n" for n, colour in enumerate(_SHADES.values()))
_LONG_TEXT = 30


def as_page(document: Document, command: str) -> str:
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head>',
            '<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{PAGE_POLICY}">',
            f'<meta name="generator" content="ppo-atari {command}">',
            _element("title", document.title),
            f"<style>{_STYLE}</style></head><body>",
            _element("h1", document.title),
            *map(_html_of, document.blocks),
            "</body></html>",
        ]
    )


def _html_of(block: Block) -> str:
    match block:
        case Heading(text):
            return _element("h2", text)
        case Text(text, style) | Note(text, style):
            return _element("p", text, style)
        case LabelledValues(pairs):
            items = [_element("dt", label) + _element("dd", text) for label, text in pairs if text]
            return f"<dl>{''.join(items)}</dl>"
        case Table((head, *rows), left):
            body = "".join(_row("td", row, left) for row in rows)
            return f"<table><thead>{_row('th', head, left)}</thead>{body}</table>"
        case ToPaste(label, text):
            return f"<p>{_escaped(label)} {_element('code', text)}</p>"
        case Charts(make):
            return f'<div class="charts">{"".join(map(_chart, make()))}</div>'
        case HeatMap():
            return _heat_map(block)
    return ""


def _row(tag: str, cells: Sequence[object], left: int) -> str:
    elements = []
    for place, cell in enumerate(cells):
        styles = []
        if place < left:
            styles.append("words")
        if len(str(cell)) > _LONG_TEXT:
            styles.append("long")
        elements.append(_element(tag, cell, " ".join(styles)))
    return f"<tr>{''.join(elements)}</tr>"


def _chart(chart: Chart) -> str:
    if not (chart.bars or chart.histogram or any(len(line.xs) for line in chart.lines)):
        return ""
    source = "data:image/svg+xml;base64," + base64.b64encode(picture(chart, "svg")).decode()
    image = f'<img alt="{_escaped(chart.title)}" src="{source}">'
    return f"<section>{_element('h3', chart.title)}{image}</section>"


def _heat_map(heat: HeatMap) -> str:
    """The rows are cut into blocks, which stand side by side on a wide page."""
    head = "".join(_element("th", label) for label in ["", *heat.columns])
    rows = []
    for label, *cells in heat.rows:
        elements = [_shaded("th", label), *(_shaded("td", cell) for cell in cells)]
        rows.append(f"<tr>{''.join(elements)}</tr>")
    tables = ""
    for start in range(0, len(rows), _ROWS_IN_A_BLOCK):
        block = "".join(rows[start : start + _ROWS_IN_A_BLOCK])
        tables += f'<table class="heat"><tr>{head}</tr>{block}</table>'
    words = _element("h2", heat.title) + _element("p", heat.legend, "quiet")
    return f'<section>{words}<div class="blocks">{tables}</div></section>'


def _shaded(tag: str, cell: Cell) -> str:
    style = cell.style
    if cell.share:
        shade = next(number for number, least in enumerate(_SHADES) if cell.share >= least)
        style = f"s{shade} {style}".strip()
    return _element(tag, cell.text, style, cell.tooltip)


def _element(tag: str, text: object, style: str = "", tooltip: str = "") -> str:
    """Return an element with escaped text. All text enters a page through this function."""
    attributes = f' class="{style}"' if style else ""
    if tooltip:
        attributes += f' title="{_escaped(tooltip)}"'
    return f"<{tag}{attributes}>{_escaped(text)}</{tag}>"


def _escaped(text: object) -> str:
    return html.escape(printable(text))
