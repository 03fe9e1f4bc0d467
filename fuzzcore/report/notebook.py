"""Progress in a notebook: one line under the cell, which is redrawn in place."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fuzzcore.corpus.display import block, escape
from fuzzcore.corpus.summary import Summary
from fuzzcore.registry.hooks import hookimpl
from fuzzcore.report.format import STATES, nearest_limit, progress_line
from fuzzcore.util.result import Progress, no_progress, throttled


class NotebookView:
    """A listener that shows a bar and a line of totals."""

    def __init__(self, display: Any) -> None:
        """`display` is IPython's function of that name."""
        self._display = display
        #: IPython's handle of the output, once anything has been shown.
        self._handle: Any = None
        self._shows_totals = False

    @hookimpl
    def fuzzcore_starting(self, task: str, done: int, total: int) -> None:
        self._show(f"{task}: {done:,} of {total:,}", done / total if total else None)

    @hookimpl
    def fuzzcore_progress(self, summary: Summary) -> None:
        limit = nearest_limit(summary)
        line = f"{progress_line(summary)}; {STATES[summary.stopped]}"
        if limit is None and summary.stopped is None:
            line += " until you interrupt the kernel"
        self._show(line, limit.share if limit else None)
        self._shows_totals = True

    def close(self) -> None:
        """Remove a count of steps, which would look unfinished. A campaign's totals stay."""
        if self._handle and not self._shows_totals:
            self._handle.update({"text/plain": "", "text/html": ""}, raw=True)

    def _show(self, line: str, share: float | None) -> None:
        bar = "" if share is None else f'<progress value="{share:.3f}"></progress> '
        forms = {"text/plain": line, "text/html": block(bar, escape(line))}
        if self._handle is None:
            self._handle = self._display(forms, raw=True, display_id=True)
        else:
            self._handle.update(forms, raw=True)


@contextmanager
def notebook_progress() -> Iterator[tuple[list[NotebookView], Progress]]:
    """Yield the listeners and the callback that show progress, if this is a notebook."""
    # A notebook's kernel has imported IPython. IPython in a terminal has no kernel.
    ipython = sys.modules.get("IPython")
    if ipython is None or getattr(ipython.get_ipython(), "kernel", None) is None:
        yield [], no_progress
        return
    view = NotebookView(ipython.display.display)
    try:
        yield [view], throttled(view.fuzzcore_starting)
    finally:
        view.close()
