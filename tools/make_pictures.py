"""Draw the README's pictures of the live view and the report, from the demo's campaign."""

import io
import os
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright
from rich.console import Console
from rich.terminal_theme import MONOKAI

import fuzzcore
from fuzzcore.report.dashboard import dashboard
from fuzzcore.report.format import speed
from fuzzcore_corpora import DEMO_CAMPAIGN

DOCS = Path(__file__).resolve().parent.parent / "docs"
_PAGE = (
    '<body style="margin:0"><pre style="display:inline-block;margin:0;padding:12px;font:14px/1.17 '
    "'DejaVu Sans Mono';color:{foreground};background:{background}\">{code}</pre>"
)


class Recorder:
    """A plugin that keeps the totals of every commit."""

    def __init__(self) -> None:
        self.summaries: list[fuzzcore.Summary] = []

    @fuzzcore.hookimpl
    def fuzzcore_progress(self, summary: fuzzcore.Summary) -> None:
        self.summaries.append(summary)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        os.environ["XDG_STATE_HOME"], recorder = folder, Recorder()
        corpus, report = Path(folder, "corpus"), Path(folder, "report.html")
        fuzzcore.run(DEMO_CAMPAIGN, corpus=corpus, queries=100_000, rng=1, plugin=[recorder])
        fuzzcore.write_report(corpus, report)
        midway = recorder.summaries[2 * len(recorder.summaries) // 3]
        console = Console(
            file=io.StringIO(), record=True, force_terminal=True, width=100, height=27
        )
        rate = speed(midway.samples, midway.seconds)
        console.print(dashboard(midway, Path("corpus"), console, rate))
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_content(console.export_html(theme=MONOKAI, inline_styles=True, code_format=_PAGE))
        page.locator("pre").screenshot(path=DOCS / "live.png")
        page.set_viewport_size({"width": 900, "height": 1150})
        page.goto(report.as_uri())
        page.screenshot(path=DOCS / "report.png")


if __name__ == "__main__":
    main()
