"""One stretch of a campaign: the loop, its commits, and those who watch it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuzzcore.campaign.progress import Origin, component_records, engine_records
from fuzzcore.campaign.signals import deferred_signals
from fuzzcore.campaign.totals import summarise
from fuzzcore.corpus.findings import Finding, finding_from
from fuzzcore.corpus.records import Record
from fuzzcore.corpus.schema import CLASS_NAMES, SUMMARY, Header, SeedTable
from fuzzcore.corpus.store import Store
from fuzzcore.corpus.summary import Stopped, Summary
from fuzzcore.engine.loop import Engine
from fuzzcore.errors import Interrupted, RunError
from fuzzcore.registry.discovery import Registry


class _Commit(NamedTuple):
    summary: Summary
    #: Of saving, without the time that listeners took.
    seconds: float


@dataclass
class Session:
    engine: Engine
    header: Header
    table: SeedTable
    origin: Origin
    registry: Registry
    _saved_names: int = -1

    def run(self, store: Store, fail_above: float | None) -> Summary:
        """Fuzz until a limit. After a signal or a fault, save first and then raise."""
        with deferred_signals() as signals:
            try:
                self._commit(store, None)
                stopped = self.engine.fuzz(
                    lambda: bool(signals), lambda: self._commit(store, None).seconds
                )
                summary = self._commit(store, stopped).summary.gated(fail_above)
            except RunError as error:
                error.summary = self._commit(store, "error").summary
                raise
        if stopped == "signal":
            raise Interrupted(signals[0], summary)
        return summary

    def records(self, stopped: Stopped | None) -> tuple[Summary, dict[str, Record | None]]:
        summary = summarise(self.engine, self.header, stopped)
        records = engine_records(self.engine, self.origin) | component_records(self.engine)
        names = self.engine.examiner.target.outputs.names
        if len(names or ()) != self._saved_names:  # a black box may answer with new ones
            records[CLASS_NAMES] = Record({"names": names})
        return summary, records | {SUMMARY: summary.record()}

    def _commit(self, store: Store, stopped: Stopped | None) -> _Commit:
        started = time.monotonic()
        summary, records = self.records(stopped)
        store.commit(records)
        self._saved_names = len(self.engine.examiner.target.outputs.names or ())
        seconds = time.monotonic() - started
        if self.registry.listens_to("fuzzcore_findings") and (findings := self._fresh_findings()):
            self.registry.notify("fuzzcore_findings", findings=findings)
        self.engine.findings.unsaved.clear()
        self.engine.findings.fresh.clear()
        self.engine.pool.shelf.mark_saved()
        self.registry.notify("fuzzcore_progress", summary=summary)
        return _Commit(summary, seconds)

    def _fresh_findings(self) -> Sequence[Finding]:
        findings, seeds = self.engine.findings, self.engine.setup.seeds.compact
        return [
            finding_from(entry, example, seeds[entry.seed].cpu().numpy(), self.table)
            for key, (entry, example) in findings.unsaved.items()
            if key in findings.fresh and example is not None
        ]
