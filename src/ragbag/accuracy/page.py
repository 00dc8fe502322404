"""A report as one HTML page, with no scripts and nothing to fetch."""

import html
from collections.abc import Iterable

from ragbag.accuracy import plots, summary
from ragbag.accuracy.report import Report, RnnReport, TableReport

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
# A longer one may break anywhere, so that no name pushes the figures off the page.
_LONGEST_WORD = 24
_STYLE = """
:root { color-scheme: light dark; --ink: #1d232a; --soft: #59636e; --rule: #dde2e7; --paper: #fff;
  --first: #1f6fb2; --second: #c8610a; --good: #1a7f37; --bad: #c62828 }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ec; --soft: #9ba6b1; --rule: #343b43;
  --paper: #14181c; --first: #62aef0; --second: #f0a050; --good: #56c271; --bad: #ff7b72 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 1120px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin: 0 } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
h1, p, li, figcaption { overflow-wrap: anywhere }
.soft, th { color: var(--soft) }
.verdict { border-left: 4px solid var(--soft); padding: .4rem .8rem; font-weight: 600 }
.verdict.passed { border-color: var(--good) } .verdict.failed { border-color: var(--bad) }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; border-bottom: 1px solid var(--rule); text-align: left; vertical-align: top }
th { vertical-align: bottom } td.name { overflow-wrap: anywhere; min-width: 14em }
.number { text-align: right } td.number { white-space: nowrap } td.list { min-width: 10em }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)); gap: 2rem }
figure { margin: 0; min-width: 0 } figcaption { margin-bottom: .4rem }
svg text { font-size: 11px; fill: var(--soft) } svg line { stroke: var(--rule) }
rect.first { fill: var(--first) }
polyline { fill: none; stroke-width: 2; stroke-linecap: round; stroke-linejoin: round }
polyline.first { stroke: var(--first) } polyline.second { stroke: var(--second); stroke-dasharray: 5 4 }
"""


def render(report: Report, limit: float | None = None) -> str:
    passed, sentence = summary.verdict(report, limit)
    # Green is a promise, which needs a limit that was met and nothing taken on trust.
    tone = (
        "failed"
        if not passed
        else "neutral"
        if limit is None or report.assumed or report.doubted
        else "passed"
    )
    title = f"ragbag check: {_text(report.source)}"
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{title}</title><style>{_STYLE}</style></head><body><h1>{title}</h1>",
        f'<p class="soft">Revision {_text(report.revision)}. Every error is a relative L2 error: '
        f"|ragbag − fp32| / |fp32|. {_text(summary.reference(report))}</p>",
        f'<p class="verdict {tone}">{_text(sentence)}</p>',
        _list(report.mismatches),
        f"<p>{summary.memory(report)}</p>",
        _list(report.notes),
        *(f"<h2>{section.title}</h2>{_table(section)}" for section in summary.sections(report)),
        _figures("Error of each row", [_table_figure(*item) for item in report.tables.items()]),
        _figures("Error at each step", [_rnn_figure(*item) for item in report.rnns.items()]),
        "</body></html>\n",
    ]
    return "\n".join(filter(None, parts))


def _text(value: str) -> str:
    return html.escape("".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in value))


def _list(items: Iterable[str]) -> str:
    entries = "".join(f"<li>{_text(item)}</li>" for item in items)
    return entries and f"<ul>{entries}</ul>"


def _table(section: summary.Section) -> str:
    def kind(title: str, cell: str) -> str:
        if title in section.numeric:
            return "number"
        if any(len(word) > _LONGEST_WORD for word in cell.split()):
            return "name"
        return "list" if ", " in cell else "text"

    def row(tag: str, cells: Iterable[str]) -> str:
        return "".join(
            f'<{tag} class="{kind(title, cell)}">{_text(cell)}</{tag}>'
            for title, cell in zip(section.header, cells, strict=True)
        )

    body = "".join(f"<tr>{row('td', cells)}</tr>" for cells in section.rows)
    return f'<div class="scroll"><table><tr>{row("th", section.header)}</tr>{body}</table></div>'


def _figures(title: str, figures: list[str]) -> str:
    return f'<h2>{title}</h2><div class="figures">{"".join(figures)}</div>' if figures else ""


def _figure(name: str, caption: str, body: str) -> str:
    return f"<figure><figcaption><b>{_text(name)}</b> {_text(caption)}</figcaption>{body}</figure>"


def _table_figure(name: str, table: TableReport) -> str:
    caption = f"at {table.dtype}: {dict(table.histogram).get(0.0, 0):,} of {table.rows:,} rows are exact"
    header = ("worst row", "error", "cosine")
    rows = [(str(row.row), summary.format_error(row.error), f"{row.cosine:.6f}") for row in table.worst_rows]
    worst = _table(summary.Section("", header, header, rows)) if rows else ""
    return _figure(name, caption, plots.error_histogram(table.histogram) + worst)


def _rnn_figure(name: str, rnn: RnnReport) -> str:
    return _figure(name, f"at {rnn.dtype}, over {rnn.sequences} sequences", plots.error_by_step(rnn.runs))
