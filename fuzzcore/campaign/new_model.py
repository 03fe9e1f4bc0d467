"""Carrying a campaign over to a model with other weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from fuzzcore.campaign.build import assemble, generator, make_parts
from fuzzcore.campaign.declarations import refuse_any
from fuzzcore.campaign.harness import opening_on
from fuzzcore.campaign.header import header_for, model_id_of, switches_of
from fuzzcore.campaign.model_paths import Code
from fuzzcore.campaign.preflight.labels import require_several_classes
from fuzzcore.campaign.preflight.model import without_failing
from fuzzcore.campaign.revival import prepared_from
from fuzzcore.campaign.session import Session
from fuzzcore.campaign.settings import Settings
from fuzzcore.campaign.state import restore
from fuzzcore.corpus.schema.counters import RngStream, SeedFlags
from fuzzcore.corpus.schema.findings import FindingRecord, closest
from fuzzcore.corpus.schema.header import (
    CLAIMS,
    SEED_TABLE,
    Header,
    claim_changes,
    digest,
    limit_changes,
)
from fuzzcore.corpus.state import SCHEDULER, CorpusState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.engine.evaluator import Evaluator, classes_of
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.engine.rebuild import Examples, rebuild, rejudge
from fuzzcore.errors import InputError, log


@contextmanager
def succeeding(
    corpus: Path, old: CorpusState, settings: Settings, code: Code, origin: RngStream
) -> Iterator[Session]:
    """A session whose first commit makes the whole change. Until then the corpus is as it was."""
    with opening_on(prepared_from(old), code.model, code.others, settings) as opened:
        setup, target = opened.setup, opened.target
        if setup.outputs != old.header.outputs:
            raise InputError(
                f"the new model has {setup.outputs} outputs, and the old {old.header.outputs}.",
                "Start a new campaign for it with `run`.",
            )
        if setup.task == "classification":
            whole = torch.tensor(old.table.whole, device=setup.device)
            before = torch.tensor(old.table.labels, device=setup.device)
            require_several_classes(classes_of(setup.seeds.scores)[whole], before[whole])
        parts = make_parts(code.choices, setup, old.header.components.searching)
        usable = opened.table.usable & old.table.whole
        usable = without_failing(usable, target, parts.oracles, setup.seeds)
        table = replace(opened.table, usable=usable, lost=old.table.lost)
        model_id = model_id_of(opened.digests[0])
        if opened.digests[0] == old.header.weights_digest:  # other code, or a black box
            model_id = digest(model_id, old.header.model_id)
        header = header_for(opened, code.choices, parts, model_id)
        header = replace(header, id=old.header.id, revision=old.header.revision + 1)
        header = replace(header, intake=old.header.intake | switches_of(settings))
        _require_same_terms(old.header, header)
        header.settings["preset"] = old.header.settings["preset"]
        engine = assemble(settings, parts, setup, table, target, model_id, origin)
        engine.rng = generator(setup.device, None)
        contents = replace(_without_verdicts(old), header=header, table=table)
        stale = restore(engine, contents, origin)
        contents.queue = None  # the engine has its own copy
        if old.header.profiled:
            log.warning("--profile is not stored, so the new model's ranges come from the seeds.")
        with snapshot(corpus) as records:

            def example_of(entry: FindingRecord) -> NDArray[Any]:
                return entry.example(records, old.header)

            entries, judges = (
                [*old.entries, *old.retired],
                _earlier_oracles(old, header, code, engine),
            )
            session = _replayed(engine, contents, origin, code, entries, example_of, judges)
            session.pending |= table.records(header, records.get(SEED_TABLE).facts["per_block"])
        examples = {key: x for key, (_, x) in engine.findings.unsaved.items() if x is not None}
        rebuild(engine, stale, lambda entry: examples[entry.key])
        session.pending |= header.records() | {CLAIMS: session.claims.record(header)}
        yield session


def _require_same_terms(old: Header, new: Header) -> None:
    """Only an oracle's words may change, since a limit in them may come from the model."""
    refuse_any(limit_changes(old, new))
    for what, before, after in claim_changes(old, new):
        log.warning(
            f"{what} has changed from {before} to {after}.\n"
            "Every finding is judged again by the new claim, which the campaign now states."
        )


def _earlier_oracles(old: CorpusState, new: Header, code: Code, engine: Engine) -> Evaluator | None:
    """With the old model's limits, if those differ. A looser limit fixes nothing."""
    if old.header.components.claim == new.components.claim:
        return None
    setup = engine.setup
    scores = torch.tensor(old.table.scores, device=setup.device)
    oracles = code.choices.make_oracles(replace(setup, seeds=replace(setup.seeds, scores=scores)))
    return replace(engine.evaluator, oracles=oracles)


def _without_verdicts(old: CorpusState) -> CorpusState:
    """The work that was done, and the queue, without what they say of the old model."""
    return replace(
        old,
        origins={name: tally.without_verdicts() for name, tally in old.origins.items()},
        marks=SeedFlags.empty(*old.marks.tried.shape),
        entries=[],
        claims=old.claims.reopened(),
        states={
            key: state.forgotten() if key.startswith((SCHEDULER, "tracker/")) else state
            for key, state in old.states.items()
        },
    )


def _replayed(
    engine: Engine,
    contents: CorpusState,
    origin: RngStream,
    code: Code,
    entries: list[FindingRecord],
    example_of: Examples,
    earlier: Evaluator | None,
) -> Session:
    sources = {(entry.key, entry.checksum): entry for entry in entries}
    retired = closest(rejudge(engine, entries, example_of, earlier), len(entries))
    session = Session.after(replace(contents, retired=retired), engine, origin, code.registry)
    session.pending |= {key: None for entry in entries for key in entry.keys}
    for entry in retired:
        session.pending |= entry.records(example_of(sources[entry.key, entry.checksum]))
    engine.findings.fresh.clear()  # they are no news
    log.info(
        f"of {len(entries):,} findings replayed on the new model, {session.fixed:,} are fixed. "
        f"The rest make {len(engine.findings):,} findings."
    )
    return session
