"""What happens when a campaign goes on, and its model may have changed.

`corpus/identity.py` has the rule for whether two models are the same. This module runs the model
where that rule needs its answers. If only the model's code has changed, proofs and the attempts
that count for a gate are forgotten. `resume --new-model` carries a campaign over to another model.
"""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fuzzcore.campaign.build import build_engine, generator
from fuzzcore.campaign.component_state import load_state, state_of
from fuzzcore.campaign.extents import fill_in_extents
from fuzzcore.campaign.harness import Harness, open_harness
from fuzzcore.campaign.header import new_header, refuse_changes
from fuzzcore.campaign.loading import LoadedModels, for_new_model
from fuzzcore.campaign.preflight.model import (
    choose_layout,
    reserve_queries,
    run_seeds,
    without_failing_seeds,
)
from fuzzcore.campaign.preflight.mutators import prepare_mutators
from fuzzcore.campaign.seeds import stored_seeds, unscored, with_history
from fuzzcore.campaign.session import Session, fitted_states, load_into
from fuzzcore.campaign.stored_answers import StoredAnswers
from fuzzcore.campaign.tasks import stored_task
from fuzzcore.contracts.batches import seed_samples
from fuzzcore.contracts.setup import Setup
from fuzzcore.contracts.task import Task
from fuzzcore.corpus.changes.counting import why_left_out
from fuzzcore.corpus.changes.saving import examples_of
from fuzzcore.corpus.identity import Identity, identify
from fuzzcore.corpus.schema.counters import RngStream, SeedFlags, code_number
from fuzzcore.corpus.schema.header import (
    DISMISSALS,
    PROOFS,
    SEED_TABLE,
    Header,
    claim_changes,
    digest,
    limit_changes,
)
from fuzzcore.corpus.schema.old_ids import OldIds
from fuzzcore.corpus.schema.proofs import StoredProofs
from fuzzcore.corpus.schema.ranking import best_findings
from fuzzcore.corpus.schema.seeds import same_scores
from fuzzcore.corpus.state import SCHEDULER, CorpusState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.engine.coverage import seed_trials
from fuzzcore.engine.evaluator import Evaluator
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.engine.guards import Guarded
from fuzzcore.engine.rebuild import ExampleReader, rebuild_coverage, rejudge
from fuzzcore.errors import InputError, log
from fuzzcore.settings.declarations import Settings
from fuzzcore.target.digests import class_digest
from fuzzcore.target.executor import Executor
from fuzzcore.target.layer_discovery import discover_layers

_SEEDS_FOR_BLACK_BOX = 16
#: Another machine or batch size moves scores by less than this share of the largest.
_ROUNDING = 2e-5


class ChangedModel(InputError):
    """The model at hand is not the one that the corpus tests."""

    def __init__(
        self, cause: str, undo: str = "Pass the original with --model and --weights"
    ) -> None:
        super().__init__(
            cause,
            f"{undo}. Or add --new-model to go on with this one: every finding is then replayed, "
            "and those that it gets right are marked fixed.",
        )


def require_same_weights(header: Header, models: LoadedModels) -> None:
    """Raise `ChangedModel` if the digests alone show that the model is another."""
    if identify(header, models.digests) is Identity.CHANGED:
        raise ChangedModel(
            f"the model's weights are not those that this corpus tests ({header.model})."
        )


def require_same_task(header: Header, task: Task) -> None:
    """Raise `ChangedModel` if the task's code was edited, since old verdicts may then not hold."""
    if class_digest(type(task)) != header.task.code:
        raise ChangedModel(
            f"the code of the task '{task.name}' has changed since the campaign began.",
            undo="Restore its file",
        )


def model_may_have_changed(header: Header, models: LoadedModels, is_repeated: bool) -> bool:
    """Return whether --new-model should switch models without comparing the seeds' answers.

    It should if the digests differ, or if they can hide a change, as a black box's can. The second
    reason does not count if `is_repeated`: `run --resume` passes the same flags every time. For the
    corpus's own ONNX file, the answers are always compared first.
    """
    if models.digests.is_same_file(header):
        return False
    hides_changes = models.target.black_box or models.target.file is None
    is_other = identify(header, models.digests) is not Identity.SAME
    return is_other or (hides_changes and not is_repeated)


def require_same_answers(
    contents: CorpusState, models: LoadedModels, engine: Engine, queries: float
) -> None:
    """Raise `ChangedModel` unless the model is the campaign's. Run seeds only if that is in doubt.

    At most `queries` are spent. If the answers are close enough for `identify`, but differ by more
    than rounding, the proofs in `contents` are reopened.
    """
    header, seeds, is_opaque = contents.header, engine.setup.seeds, models.target.black_box
    has_proofs = any(mutator.proof_only for mutator in header.components.mutators.values())
    checks_proofs = has_proofs and queries > 2 * len(seeds)
    # Code may read a setting that no digest covers. A proof must not outlive a change to that.
    may_hide_settings = checks_proofs and not models.digests.is_same_file(header)
    if identify(header, models.digests, is_opaque) is Identity.SAME and not may_hide_settings:
        return
    count: float = len(seeds)
    is_sampled = is_opaque and not checks_proofs
    if is_sampled:
        # Another model has other scores for any seed, but the same bare label for most.
        needed = queries / 10 if engine.target.traits.gives_labels else 0
        count = min(count, max(_SEEDS_FOR_BLACK_BOX, needed))
    ids = seeds.some(int(count))
    ids = ids[torch.tensor(contents.table.has_input, device=ids.device)[ids]]
    if len(ids):
        reserve_queries(engine.target, queries, len(ids))
        drift = _compare_answers(header, models, engine.target, engine.setup, ids)
        if header.task.answer_kind == "other":
            _require_passing_seeds(header, engine, ids[engine.queue.usable[ids]])
        if not is_sampled:
            contents.proofs.answers = drift
            _reopen(contents.proofs, "answers have", answers=drift)
    _require_same_layers(header, engine)


def require_same_model(harness: Harness, contents: CorpusState) -> None:
    """Raise `ChangedModel` unless a harness has a corpus's model and task, for a change to it."""
    header, models = contents.header, harness.models
    require_same_task(header, harness.setup.task_plugin)
    if identify(header, models.digests, models.target.black_box) is not Identity.SAME:
        ids = harness.setup.seeds.some(_SEEDS_FOR_BLACK_BOX)
        ids = ids[torch.tensor(contents.table.has_input, device=ids.device)[ids]]
        if len(ids):
            _compare_answers(header, models, harness.target, harness.setup, ids)


def forget_outdated_evidence(session: Session, models: LoadedModels) -> None:
    """Forget, at the next commit, the proofs and the attempts that were made on other code."""
    engine, header = session.engine, session.header
    definition = models.digests.definition_in(header)
    if session.proofs.all:
        _reopen(session.proofs, "code has", definition=definition)
        session.pending[PROOFS] = session.proofs.record(header)
    flags, in_rounds = engine.seed_flags, [m.component.in_rounds for m in engine.mutators]
    if header.layer_map and flags.code[0] != code_number(definition):
        # The new code may pass gradients otherwise, though its answers are the same.
        session.header = replace(header, layer_map=engine.target.layer_map.to_json())
        session.pending |= session.header.records()
    if flags.move_to_code(code_number(definition), in_rounds):
        flags.start[0] = engine.usage().queries
        engine.queue.tried &= torch.from_numpy(flags.tried.any(0)).to(engine.setup.device)
        engine.coverage.offer_goals()
        log.info(
            "the model's code has changed, so a gate needs new attempts on the unbroken seeds."
        )


def _reopen(proofs: StoredProofs, what: str, **basis: str | None) -> None:
    """Set these digests in every proof, which reopens it if they differ, and log the lost work."""
    if names := [name for name, proof in proofs.all.items() if proof.set_model(**basis)]:
        log.info(f"the model's {what} changed, so these claims are open again: {', '.join(names)}.")


def _compare_answers(
    header: Header, models: LoadedModels, target: Executor, setup: Setup, ids: torch.Tensor
) -> str | None:
    """Run these seeds, and raise `ChangedModel` if the answers are those of another model.

    Returns:
        A digest of the answers if they differ from the stored ones by more than rounding, or None.
    """
    seeds = setup.seeds
    compact = seeds.compact if len(ids) == len(seeds) else seeds.compact[ids]
    choose_layout(target, compact)
    now = run_seeds(target, compact, setup.space).scores.cpu().numpy()
    stored = seeds.scores[ids].cpu().numpy()
    if identify(header, models.digests, scores=(now, stored)) is Identity.CHANGED:
        differing = (~same_scores(now, stored)).sum() if now.shape == stored.shape else len(ids)
        relation = "stands for" if target.traits.opaque else "has the weights of"
        raise ChangedModel(
            f"the model {relation} {header.model}, "
            f"but answers differently on {differing:,} of {len(ids):,} seeds.",
        )
    largest = np.abs(stored[np.isfinite(stored)]).max(initial=0)
    is_close = np.allclose(now, stored, rtol=0, atol=_ROUNDING * largest, equal_nan=True)
    return None if is_close else hashlib.sha256(now.tobytes()).hexdigest()


def _require_passing_seeds(header: Header, engine: Engine, ids: torch.Tensor) -> None:
    """Raise `ChangedModel` if one of these seeds, which all passed, now clearly fails.

    In a plugin's task the scores may be only a digest, which two different models can share.
    """
    oracles = [oracle for oracle in engine.evaluator.oracles if oracle.component.checks_seeds]
    evaluator = Evaluator(engine.setup, engine.target, oracles)
    for part in ids.split(engine.target.batch_size) if oracles and len(ids) else ():
        if evaluator.judge(seed_samples(engine.setup.seeds, part)).results.significant.any():
            raise ChangedModel(f"the model fails seeds that {header.model} got right.")


def _require_same_layers(header: Header, engine: Engine) -> None:
    """Discover the layers again, and raise `ChangedModel` if their sizes differ from those stored.

    Other code may have other layers, or other names for the same ones.
    """
    target = engine.target
    if header.layer_map and not target.traits.black_box:
        before = target.layer_map.layers
        found = discover_layers(target, engine.setup.seeds, header.settings["layers"])
        # A campaign of format 1 knows no written ReLUs, and keeps its layers.
        if not (engine.coverage.solvers or found.written & {layer.name for layer in before}):
            layers = tuple(layer for layer in found.layers if layer.name not in found.written)
            target.layer_map = (
                replace(found, layers=layers) if len(layers) == len(before) else found
            )
        now = target.layer_map.layers
        if [layer.neurons for layer in before] != [layer.neurons for layer in now]:
            raise ChangedModel(
                f"the model answers like {header.model}, but has other layers, "
                "so the campaign's coverage does not apply to it.",
            )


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

    The session's first commit makes the whole change. Until then, the corpus is as it was.
    `queries` is what is left of the campaign's budget, and limits the start-up.
    """
    if queries <= 0:
        raise InputError(
            "the campaign has spent its queries, so none are left for the new model.",
            "Raise --queries.",
        )
    settings = replace(settings, queries=int(queries) if queries < math.inf else None)
    settings = for_new_model(settings, old.header, models.target)
    seeds = unscored(old, stored_task(models.registry, old, settings))
    with open_harness(settings, models, seeds) as harness:
        setup, target = (
            replace(harness.setup, seeds=with_history(harness.setup.seeds, old)),
            harness.target,
        )
        harness, setup.task_plugin.setup = replace(harness, setup=setup), setup
        if setup.outputs != old.header.outputs and not setup.task_plugin.has_gallery:
            raise InputError(
                f"the new model has {setup.outputs} outputs, and the old {old.header.outputs}.",
                "Start a new campaign for it with `run`.",
            )
        whole = torch.tensor(old.table.has_input, device=setup.device)
        old_labels = torch.tensor(old.table.labels, device=setup.device)
        scores, labels = setup.seeds.scores, setup.seeds.labels
        setup.task_plugin.check_answers(scores[whole], labels[whole], old_labels[whole])
        table = harness.table
        if old.header.labelled and not labels.equal(old_labels):
            _keep_failed_labels(harness, old_labels)
            table = replace(table, labels=labels.cpu().numpy(), full_labels=old.table.given_labels)
        components = models.specs.make_all(setup, old.header.components.mutators)
        usable = table.usable & old.table.has_input
        usable = without_failing_seeds(usable, setup, target, components.oracles)
        table = replace(table, lost=old.table.lost).in_use(usable, old.table.drop_counts)
        if not (usable := table.usable).any():
            raise InputError(
                "the new model fails every seed that is not dropped.", "Check its --weights."
            )
        fill_in_extents(old, components.mutators)  # Every finding is written anew below.
        contents = _without_verdicts(old)
        # A mutator prepares anew for this model, but builds on what it had learnt of the seeds.
        preparing = {f"mutator/{m.name}": m for m in components.mutators if m.implements("prepare")}
        named: list[Guarded[Any]] = [*components.mutators, *components.oracles]
        others = {f"{each.kind}/{each.name}": each for each in named}
        states = contents.states | fitted_states(others, contents)
        for key, mutator in preparing.items():
            load_state(mutator, states[key])
        with_turns = components.mutators[: components.searching]
        excluded = prepare_mutators(setup, target, with_turns, components.oracles, usable)
        states |= {key: state_of(mutator) for key, mutator in preparing.items()}
        header = _next_header(old.header, new_header(harness, components, excluded))
        if not models.target.fit or old.header.seed_arguments.keys() & {"size", "resize", "crop"}:
            header = replace(header, frame=old.header.frame)  # The new model does not decide it.
        engine = build_engine(settings, components, setup, target, usable, header.model_id, stream)
        engine.rng = generator(setup.device, None)
        resume_state = replace(contents.resume_state, outdated=None)
        contents = replace(
            contents, header=header, table=table, states=states, resume_state=resume_state
        )
        stateless = load_into(engine, contents, stream)
        engine.coverage.offer_goals()  # A goal that was given up may hide a fault in this model.
        contents.queue = None  # The engine has its own copy, so this one can be freed.
        if old.header.profiled:
            log.warning("--profile is not stored, so the new model's ranges come from the seeds.")
        session = Session.from_corpus(contents, engine, stream, models.registry)
        with snapshot(corpus) as records:
            evaluator = _old_evaluator(old, header, models, engine)
            _replay_findings(session, old, examples_of(old, records), evaluator)
            session.pending |= table.records(header, records.get(SEED_TABLE).meta["per_block"])
        examples = {key: x for key, (_, x) in engine.findings.unsaved.items() if x is not None}
        rebuild_coverage(engine, stateless, lambda finding: examples[finding.key])
        session.pending |= header.records() | {PROOFS: session.proofs.record(header)}
        session.pending |= session.scores.records(header)
        yield session


def _keep_failed_labels(harness: Harness, old_labels: torch.Tensor) -> None:
    """Give a seed its old label back, in place, if the new model fails that label.

    The task has left out of the new label what the new model gets wrong. Findings about that part
    would look fixed. With the old label, the seed already fails, and is skipped.
    """
    seeds, task = harness.setup.seeds, harness.setup.task_plugin
    trials = seed_trials(harness.target, replace(seeds, labels=old_labels), ())
    is_worse = torch.cat([task.judge(trial).failed for trial in trials])
    seeds.labels[is_worse] = old_labels[is_worse]


def _next_header(old: Header, new: Header) -> Header:
    """Return the new model's header as the next revision of the old campaign's.

    Raise `InputError` if a mutator's limits or a component's options have changed. A changed claim
    only gets a warning, since a limit that it states may be derived from the model.
    """
    refuse_changes(limit_changes(old, new))
    for what, before, after in claim_changes(old, new):
        log.warning(
            f"{what} has changed from {before} to {after}.\n"
            "Every finding is judged again by the new claim, which the campaign now states."
        )
    # Other code or a black box may have the same weights, and still needs an id of its own.
    has_same_weights = new.weights_digest == old.weights_digest
    was, now = old.components, new.components
    mutators = {
        name: replace(now.mutators.get(name, info), removals=info.removals)
        for name, info in was.mutators.items()
    }
    new = replace(new, components=replace(now, declared=was.declared | now.declared))
    new = new.with_mutators(mutators, old.specs_by_name("mutator") | new.specs_by_name("mutator"))
    return replace(
        new,
        edits=old.edits,
        first_seeds=old.first_seeds,
        levels=old.levels,
        id=old.id,
        revision=old.revision + 1,
        model_id=digest(new.model_id, old.model_id) if has_same_weights else new.model_id,
        settings=new.settings | {"preset": old.settings["preset"]},
        seed_arguments=old.seed_arguments | new.seed_arguments,
    )


def _old_evaluator(
    old: CorpusState, new: Header, models: LoadedModels, engine: Engine
) -> Evaluator | None:
    """Return an evaluator whose oracles use the old model's scores, or None for an equal claim.

    An oracle may derive a limit from the seeds' scores. A finding must not count as fixed merely
    because that limit has become looser. A gallery's limits mean nothing for another model.
    """
    if old.header.components.claim == new.components.claim or new.task.has_gallery:
        return None
    old_scores = torch.tensor(old.table.scores, device=engine.setup.device)
    setup = replace(engine.setup, seeds=replace(engine.setup.seeds, scores=old_scores))
    return Evaluator(setup, engine.target, models.specs.make_oracles(setup, setup.regions))


def _without_verdicts(old: CorpusState) -> CorpusState:
    """Return the state without the old model's findings, failure counts, flags and proof results.

    The trackers and the scheduler are reset too. The queue and the counts of work done stay.
    """
    return replace(
        old,
        counters_by_stream={
            name: counters.without_verdicts() for name, counters in old.counters_by_stream.items()
        },
        seed_flags=SeedFlags.empty(*old.seed_flags.tried.shape),
        findings=[],
        proofs=old.proofs.reopened(),
        scores=old.scores.reopened(),
        states={
            key: state.reset_copy() if key.startswith((SCHEDULER, "tracker/")) else state
            for key, state in old.states.items()
        },
    )


def _replay_findings(
    session: Session, old: CorpusState, example_of: ExampleReader, old_evaluator: Evaluator | None
) -> None:
    """Judge the old findings on the new model. Keep those that still fail, and retire the rest.

    The session's next commit replaces their records. A finding that the claim leaves out is not
    judged. If it is not retired already, it needs confirming before it can count again.
    """
    findings, infos = session.engine.findings, old.header.components.mutators
    left_out = why_left_out(old.header, old.table)
    findings.old_ids = OldIds(old.every_finding)
    records, retired, uncounted = [], [], []
    for record in old.every_finding:
        if left_out(record) and record.retired_as:
            retired.append(record)
        elif left_out(record):
            uncounted.append(replace(record, unconfirmed=True))
        else:
            records.append(replace(record, uncounted=None, unconfirmed=False))
    setup, removed = session.engine.setup, {name for name in infos if infos[name].is_removed}
    on_old_model = replace(setup, seeds=stored_seeds(old, setup.device)[1]) if removed else setup
    answered = StoredAnswers(old, on_old_model, setup.seeds).applied_to
    is_partial = old.header.task.answer_kind == "other" and not old.header.task.has_gallery
    labels = torch.tensor(old.table.labels, device=setup.device) if is_partial else None
    gone = rejudge(session.engine, records, example_of, removed, answered, old_evaluator, labels)
    # The old model may pass an unconfirmed example too, so the new one has not fixed it.
    in_doubt = {(r.stored_key, r.checksum) for r in old.uncounted if r.unconfirmed}
    retired += (
        replace(r, retired_as="moot") if (r.stored_key, r.checksum) in in_doubt else r for r in gone
    )
    retired = best_findings(map(findings.old_ids.applied_to, retired), len(retired))
    session.uncounted = {record.key for record in uncounted}
    session.set_retired(retired)
    # On this model, the example that a person has judged may have another trigger, or none.
    judged = {(replace(r, trigger="").key, r.checksum) for r in records if r in session.dismissals}
    renamed = [
        record
        for record in findings.records()
        if (replace(record, trigger="").key, record.checksum) in judged
    ]
    findings.dismissals = session.dismissals = session.dismissals.adding(renamed)
    findings.recount_dismissed(renamed)
    session.pending[DISMISSALS] = session.dismissals.record()
    session.pending |= {key: None for record in old.every_finding for key in record.keys}
    for record in (*retired, *uncounted):
        session.pending |= record.records(example_of(record))
    findings.new_keys.clear()  # Listeners have heard of these findings before.
    log.info(
        f"of {len(records):,} findings replayed on the new model, {session.fixed:,} are fixed. "
        f"The rest make {len(findings):,} findings."
    )
