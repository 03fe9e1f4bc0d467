"""`resume --new-model`: carrying a campaign over to another model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from fuzzcore.campaign.build import build_engine, generator
from fuzzcore.campaign.harness import open_harness
from fuzzcore.campaign.header import new_header, refuse_changes, switches_of
from fuzzcore.campaign.loading import LoadedModels
from fuzzcore.campaign.preflight.model import without_failing_seeds
from fuzzcore.campaign.seeds import stored_task, unscored
from fuzzcore.campaign.session import Session
from fuzzcore.campaign.settings import Settings
from fuzzcore.campaign.state import load_into
from fuzzcore.corpus.schema.counters import RngStream, SeedFlags
from fuzzcore.corpus.schema.findings import FindingRecord, closest
from fuzzcore.corpus.schema.header import (
    PROOFS,
    SEED_TABLE,
    Header,
    claim_changes,
    digest,
    limit_changes,
)
from fuzzcore.corpus.state import SCHEDULER, CorpusState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.engine.evaluator import Evaluator
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.engine.rebuild import ExampleReader, rebuild_coverage, rejudge
from fuzzcore.errors import InputError, log


@contextmanager
def switch_model(
    corpus: Path,
    old: CorpusState,
    settings: Settings,
    models: LoadedModels,
    stream: RngStream,
    queries: float,
) -> Iterator[Session]:
    """Yield a session on the new model, in which every old finding has been judged again.

    Its first commit makes the whole change. Until then, the corpus is as it was. The start may
    spend what is left of the campaign's `queries`.
    """
    if queries <= 0:
        raise InputError(
            "the campaign has spent its queries, so none are left for the new model.",
            "Raise --queries.",
        )
    settings = settings.model_copy(update={"queries": queries})
    seeds = unscored(old, stored_task(models.registry, old, settings))
    with open_harness(settings, models, seeds) as harness:
        setup, target = harness.setup, harness.target
        if setup.outputs != old.header.outputs:
            raise InputError(
                f"the new model has {setup.outputs} outputs, and the old {old.header.outputs}.",
                "Start a new campaign for it with `run`.",
            )
        whole = torch.tensor(old.table.whole, device=setup.device)
        old_labels = torch.tensor(old.table.labels, device=setup.device)
        setup.task_plugin.check_answers(setup.seeds.scores[whole], old_labels[whole])
        components = models.specs.make_all(setup, old.header.components.searching)
        usable = harness.table.usable & old.table.whole
        usable = without_failing_seeds(usable, setup, target, components.oracles)
        table = replace(harness.table, usable=usable, lost=old.table.lost)
        header = _next_header(old.header, new_header(harness, components), settings)
        engine = build_engine(settings, components, setup, target, usable, header.model_id, stream)
        engine.rng = generator(setup.device, None)
        contents = replace(_without_verdicts(old), header=header, table=table)
        stateless = load_into(engine, contents, stream)
        contents.queue = None  # The engine has its own copy, so this one can be freed.
        if old.header.profiled:
            log.warning("--profile is not stored, so the new model's ranges come from the seeds.")
        session = Session.after(contents, engine, stream, models.registry)
        with snapshot(corpus) as records:
            _replay_findings(
                session,
                [*old.entries, *old.retired],
                lambda entry: entry.example(records, old.header),
                _old_evaluator(old, header, models, engine),
            )
            session.pending |= table.records(header, records.get(SEED_TABLE).meta["per_block"])
        examples = {key: x for key, (_, x) in engine.findings.unsaved.items() if x is not None}
        rebuild_coverage(engine, stateless, lambda entry: examples[entry.key])
        session.pending |= header.records() | {PROOFS: session.claims.record(header)}
        yield session


def _next_header(old: Header, new: Header, settings: Settings) -> Header:
    """Return the new model's header as the next revision of the old campaign's.

    Of what the plugins declare, only an oracle's words may change, since a limit in them may come
    from the model.
    """
    refuse_changes(limit_changes(old, new))
    for what, before, after in claim_changes(old, new):
        log.warning(
            f"{what} has changed from {before} to {after}.\n"
            "Every finding is judged again by the new claim, which the campaign now states."
        )
    # Other code or a black box may have the same weights, and still needs an id of its own.
    has_same_weights = new.weights_digest == old.weights_digest
    return replace(
        new,
        id=old.id,
        revision=old.revision + 1,
        model_id=digest(new.model_id, old.model_id) if has_same_weights else new.model_id,
        settings=new.settings | {"preset": old.settings["preset"]},
        task=replace(new.task, labels_digest=old.task.labels_digest),
        seed_arguments=old.seed_arguments | switches_of(settings),
    )


def _old_evaluator(
    old: CorpusState, new: Header, models: LoadedModels, engine: Engine
) -> Evaluator | None:
    """Return the oracles with the old model's limits, if those differ. A looser one fixes nothing."""
    if old.header.components.claim == new.components.claim:
        return None
    old_scores = torch.tensor(old.table.scores, device=engine.setup.device)
    setup = replace(engine.setup, seeds=replace(engine.setup.seeds, scores=old_scores))
    return Evaluator(setup, engine.target, models.specs.make_oracles(setup))


def _without_verdicts(old: CorpusState) -> CorpusState:
    """Keep the queue and the count of the work, and drop all that is said of the old model."""
    return replace(
        old,
        origins={name: counters.without_verdicts() for name, counters in old.origins.items()},
        marks=SeedFlags.empty(*old.marks.tried.shape),
        entries=[],
        claims=old.claims.reopened(),
        states={
            key: state.reset_copy() if key.startswith((SCHEDULER, "tracker/")) else state
            for key, state in old.states.items()
        },
    )


def _replay_findings(
    session: Session,
    records: list[FindingRecord],
    example_of: ExampleReader,
    old_evaluator: Evaluator | None,
) -> None:
    """Judge the old findings again. Those that no longer fail are kept apart, as retired."""
    findings = session.engine.findings
    originals = {(record.key, record.checksum): record for record in records}
    retired = closest(rejudge(session.engine, records, example_of, old_evaluator), len(records))
    session.set_retired(retired)
    session.pending |= {key: None for record in records for key in record.keys}
    for record in retired:
        session.pending |= record.records(example_of(originals[record.key, record.checksum]))
    findings.new_keys.clear()  # Listeners have heard of these findings before.
    log.info(
        f"of {len(records):,} findings replayed on the new model, {session.fixed:,} are fixed. "
        f"The rest make {len(findings):,} findings."
    )
