"""How a summary, a finding and a corpus show themselves in a notebook.

The HTML has no scripts and no colours, so it suits every notebook and every theme.
"""

import heapq
import html
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from fuzzcore.errors import escape_controls
from fuzzcore.inputs.pictures import pictures_of

if TYPE_CHECKING:
    from fuzzcore.corpus.reader import Corpus
    from fuzzcore.corpus.schema.findings import Finding
    from fuzzcore.corpus.summary import Summary

_MOST_FINDINGS, _MOST_ANSWER_CHARACTERS = 5, 200
_MUTATOR_COUNTS = ("samples", "failures", "findings", "seeds_broken")
_CELL_STYLE = "text-align: left; padding-right: 1em"
#: These classes keep Jupyter from reading the text between two dollar signs as a formula.
_PLAIN_TEXT = "tex2jax_ignore mathjax_ignore"


def escape(text: object) -> str:
    """Return any value as HTML that shows its text. Names come from the user's files and code."""
    return html.escape(escape_controls(str(text)))


def block(*parts: str) -> str:
    """Join some HTML into the element that a notebook is given."""
    return f'<div class="{_PLAIN_TEXT}">{"".join(parts)}</div>'


def summary_html(summary: "Summary") -> str:
    """Return a campaign's claim, its main totals and a row for each mutator."""
    rows = [
        ("seeds broken", f"{summary.seeds_broken:,} of {summary.seeds:,}"),
        ("findings", f"{summary.findings:,}"),
    ]
    counts = {"seeds skipped": summary.seeds_skipped, "dismissed": summary.dismissed}
    rows += [(name, f"{count:,}") for name, count in counts.items() if count]
    if summary.median_least_distance is not None:
        rows.append(("median least distance", f"{summary.median_least_distance:.4g}"))
    rows += [
        ("samples", f"{summary.samples:,} in {summary.seconds:,.1f}s"),
        ("queries", f"{summary.queries:,}"),
    ]
    for name, coverage in summary.coverage.items():
        total = f" of {coverage['total']:,}" if coverage["total"] else ""
        rows.append((f"coverage: {name}", f"{round(coverage['covered'] or 0, 2):,}{total}"))
    for claim in summary.claims:
        verdicts = (f"{claim[status]:,} {status}" for status in ("broken", "proved", "open"))
        rows.append((f"proof: {claim['mutator']}", ", ".join(verdicts)))
    rows += [("rng", str(summary.rng)), ("stopped", summary.stopped or "not yet")]
    if gate := summary.gate:
        rows.append(("gate", f"{'passed' if gate['passed'] else 'failed'}: {gate['reason']}"))
    mutators = [
        [name, *(f"{totals[key]:,}" for key in _MUTATOR_COUNTS)]
        for name, totals in summary.mutators.items()
    ]
    return block(
        f"<p><b>{escape(summary.model)}</b>. The claim: {escape(summary.claim)}</p>",
        _table(rows),
        _table(mutators, ["mutator", *(key.replace("_", " ") for key in _MUTATOR_COUNTS)]),
    )


def finding_html(finding: "Finding") -> str:
    """Return a finding in words and, for an image, as pictures."""
    confidence = "" if finding.confidence is None else f" ({finding.confidence:.1%})"
    rows = [
        ("label", _answer(finding.label)),
        ("predicted", _answer(finding.predicted) + confidence),
        *(("another model", _answer(answer)) for answer in finding.against),
        ("steps", finding.steps),
        ("distance", f"{finding.distance:.4g}"),
        ("found by", f"{finding.mutator} and {finding.oracle}"),
        *([("trigger", finding.trigger)] if finding.trigger else []),
        ("id", finding.id + (" (dismissed)" if finding.dismissed else "")),
    ]
    figures = []
    if finding.input.ndim == 3:  # For a row of a table, the steps list the changed features.
        urls, magnification = pictures_of(finding.seed, finding.input)
        captions = "seed", "mutant", f"difference &times; {magnification:.3g}"
        figures = [
            f'<div><img src="{url}" alt="{caption}" width="128" '
            f'style="image-rendering: pixelated"><br>{caption}</div>'
            for url, caption in zip(urls, captions, strict=True)
        ]
    return block(
        f"<p><b>Seed {escape(finding.seed_name)}: {escape(finding.symptom)}</b></p>",
        '<div style="display: flex; flex-wrap: wrap; gap: 1em">',
        *figures,
        _table(rows),
        "</div>",
    )


def corpus_html(corpus: "Corpus") -> str:
    """Return a corpus's totals, and its closest findings that are not dismissed."""
    current = (finding for finding in corpus.findings() if not finding.dismissed)
    closest = heapq.nsmallest(_MOST_FINDINGS, current, key=lambda finding: finding.distance)
    heading = "<p>The closest findings:</p>" if closest else ""
    return block(summary_html(corpus.summary()), heading, *map(finding_html, closest))


def _answer(value: object) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _MOST_ANSWER_CHARACTERS else f"{text[:_MOST_ANSWER_CHARACTERS]}…"


def _table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        parts = (f'<{tag} style="{_CELL_STYLE}">{escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(parts)}</tr>"

    lines = [line("th", header) if header else "", *(line("td", row) for row in rows)]
    return f"<table>{''.join(lines)}</table>"
