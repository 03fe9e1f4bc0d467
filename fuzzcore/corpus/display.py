"""How a summary, a finding and a corpus show themselves in a notebook.

The HTML has no scripts, and colours only on pictures, so it suits every notebook and every theme.
"""

import heapq
import html
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from fuzzcore.corpus.overlays import svg, words
from fuzzcore.corpus.overlays.scene import Scene, scene_of
from fuzzcore.corpus.schema.explanations import Explanation
from fuzzcore.errors import escape_controls
from fuzzcore.inputs.pictures import EXACT_SIDE, pictures_of

if TYPE_CHECKING:
    from fuzzcore.corpus.reader import Corpus
    from fuzzcore.corpus.schema.findings import Finding
    from fuzzcore.corpus.summary import Summary

_MOST_FINDINGS, _MOST_ANSWER_CHARACTERS = 5, 200
#: The width of a picture, and of one with an overlay.
_WIDTH, _DRAWN_WIDTH = 128, 380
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
    rows += [(f"findings: {kind}", f"{count:,}") for kind, count in summary.kinds.items()]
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


def finding_html(
    finding: "Finding", explanation: Explanation | None = None, class_names: Sequence[str] = ()
) -> str:
    """Return a finding in words and, for an image, as pictures."""
    if explanation is None and finding.kind:  # A copy of a finding has only these two.
        explanation = Explanation(finding.kind, box=list(finding.box) if finding.box else None)
    is_image = finding.input.ndim == 3  # For a row of a table, the steps list the changed features.
    scene = None
    if explanation and is_image:
        scene = scene_of(explanation, finding.input.shape, class_names)
    rows = [
        *_answer_rows(finding, explanation, class_names),
        *(("", remark) for remark in (words.remarks_on(scene) if scene is not None else ())),
        ("steps", finding.steps),
        ("distance", f"{finding.distance:.4g}"),
        ("found by", f"{finding.mutator} and {finding.oracle}"),
        *([("trigger", finding.trigger)] if finding.trigger else []),
        ("id", finding.id + (" (dismissed)" if finding.dismissed else "")),
    ]
    return block(
        f"<p><b>Seed {escape(finding.seed_name)}: {escape(finding.symptom)}</b></p>",
        '<div style="display: flex; flex-wrap: wrap; gap: 1em">',
        *(_figures(finding, scene) if is_image else ()),
        _table(rows),
        "</div>",
        f"<p>{svg.legend(svg.parts_of(scene))}</p>" if scene else "",
    )


def _answer_rows(
    finding: "Finding", explanation: Explanation | None, class_names: Sequence[str]
) -> list[tuple[str, str]]:
    confidence = "" if finding.confidence is None else f" ({finding.confidence:.1%})"
    if explanation is None:
        return [
            ("label", _answer(finding.label)),
            ("predicted", _answer(finding.predicted) + confidence),
            *(("another model", _answer(answer)) for answer in finding.against),
        ]
    shape = finding.input.shape
    answers = words.answers_of(explanation, finding.label, finding.predicted, shape, class_names)
    rows = [
        ("kind", words.title_of(explanation, class_names)),
        ("box", words.box_text(finding.box or ())),
        ("label", answers.expected),
        ("predicted", answers.predicted + confidence),
        *(("another model", words.short_form(answer)) for answer in finding.against),
    ]
    return [row for row in rows if row[1]]


def _figures(finding: "Finding", scene: Scene | None) -> list[str]:
    """Return the seed, the mutant and their difference, with any overlays on the first two."""
    urls, magnification = pictures_of(finding.seed, finding.input, bool(scene))
    captions = "seed", "mutant", f"difference &times; {magnification:.3g}"
    overlays = (*svg.overlays_of(scene), "") if scene else ("", "", "")
    is_smooth = scene and max(scene.size) > EXACT_SIDE
    style = "display: block; margin: 0; max-width: 100%"
    style += "" if is_smooth else "; image-rendering: pixelated"
    return [
        f'<div><div style="position: relative; width: fit-content"><img src="{url}" '
        f'alt="{caption}" width="{_DRAWN_WIDTH if overlay else _WIDTH}" style="{style}">'
        f"{overlay}</div>{caption}</div>"
        for url, caption, overlay in zip(urls, captions, overlays, strict=True)
    ]


def corpus_html(corpus: "Corpus") -> str:
    """Return a corpus's totals, and its closest findings that are not dismissed."""
    current = (finding for finding in corpus.findings() if not finding.dismissed)
    closest = heapq.nsmallest(_MOST_FINDINGS, current, key=lambda finding: finding.distance)
    heading = "<p>The closest findings:</p>" if closest else ""
    findings = (finding._repr_html_() for finding in closest)
    return block(summary_html(corpus.summary()), heading, *findings)


def _answer(value: object) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _MOST_ANSWER_CHARACTERS else f"{text[:_MOST_ANSWER_CHARACTERS]}…"


def _table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        parts = (f'<{tag} style="{_CELL_STYLE}">{escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(parts)}</tr>"

    lines = [line("th", header) if header else "", *(line("td", row) for row in rows)]
    return f"<table>{''.join(lines)}</table>"
