"""The command `conditions`, and `resume` for a corpus that it made.

Its corpus is a campaign without a search. Repeating the command goes on with that corpus.
"""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from fuzzcore.campaign.build import ComponentSpecs
from fuzzcore.campaign.harness import Harness, open_harness
from fuzzcore.campaign.loading import LoadedModels, load_models
from fuzzcore.campaign.model_change import ChangedModel
from fuzzcore.campaign.model_paths import settings_for
from fuzzcore.campaign.restore import resumed_session
from fuzzcore.campaign.resume import resume
from fuzzcore.campaign.run import (
    another_campaign,
    create_corpus,
    new_session,
    with_preset,
)
from fuzzcore.campaign.runner import Extensions
from fuzzcore.campaign.session import Driver, Session
from fuzzcore.campaign.without_search import Storing, load_same_campaign, pop_limits
from fuzzcore.corpus.gate import refuse_search_gate
from fuzzcore.corpus.reader import Corpus, with_conditions
from fuzzcore.corpus.schema.header import SEED_TABLE, Header
from fuzzcore.corpus.scores.result import Conditions, conditions_of, limit_for
from fuzzcore.corpus.storage.access import (
    has_corpus,
    require_empty,
    require_folder,
    snapshot,
    writing,
)
from fuzzcore.corpus.summary import Summary
from fuzzcore.engine.mutator_guard import GuardedMutator
from fuzzcore.errors import InputError, Interrupted, Unavailable, log
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.scoring.options import ConditionOptions, SeedsWithGroups
from fuzzcore.scoring.scorer import Scorer
from fuzzcore.settings.declarations import SETTINGS, Settings, Trait, settings_with
from fuzzcore.settings.parsing import parse_for_command
from fuzzcore.util.paths import portable_spec, stored_spec
from fuzzcore.util.result import Progress, no_progress

_PRESET = f"{PROJECT}/conditions"
_DEFAULT_LEVELS, _DEFAULT_RNG = 5, 0

#: A session, the digest of the model's code, and the way to its store.
_Opened = tuple[Session, str, Storing]


def conditions(
    flags: Mapping[str, Any], options: ConditionOptions, progress: Progress = no_progress
) -> Conditions:
    """Score a model at each level of each transformation, in a corpus or in none."""
    given = parse_for_command("conditions", flags)
    limits, corpus = pop_limits(given), given.get("corpus")
    if corpus and (corpus.is_file() or has_corpus(corpus)):
        opening = _open_existing(given, options, corpus)
    else:
        opening = _open_new(given, options, corpus)
    with opening as (session, definition, storing):
        scorer = Scorer(session, definition, limits, progress, keeps_examples=bool(corpus))
        limit = limit_for(scorer.metric, options.fail_below, options.fail_above)
        if limit is not None:
            scorer.reopen_for_gate()

        def result() -> Conditions:
            return conditions_of(session.header, session.table, session.scores, session.class_names)

        try:
            with storing as store:
                summary = session.run(store, scorer.drive)
        except Interrupted as interruption:
            interruption.summary = result()
            raise
        return result().gated(limit, bool(summary.doubts["one_class"]))


def resume_conditions(
    source: Corpus,
    flags: Mapping[str, Any],
    into: Path | None,
    extensions: Extensions,
    progress: Progress = no_progress,
) -> Summary:
    """Measure the levels that a corpus of `conditions` still lacks. `flags` are already parsed."""
    given = dict(flags)
    if "fail_above" in given:
        refuse_search_gate()
    limits = pop_limits(given)

    def make_driver(session: Session, definition: str) -> Driver:
        return Scorer(session, definition, limits, progress).drive

    summary = resume(
        source, given, (), extensions, into, absolute_limits=True, make_driver=make_driver
    )
    return with_conditions(summary, into or source.path)


def _with_transformations(
    registry: Registry, given: Mapping[str, Any]
) -> tuple[Settings, ComponentSpecs]:
    """Fill in the default transformations. The random seed is fixed, so that models compare."""
    return with_preset(registry, {"rng": _DEFAULT_RNG, **given, "preset": _PRESET})


@contextmanager
def _open_new(
    given: Mapping[str, Any], options: ConditionOptions, corpus: Path | None
) -> Iterator[_Opened]:
    """Start a campaign that has no search."""
    if corpus:
        require_empty(corpus)
    registry = Registry(given.get("plugin", ()))
    settings, specs = _with_transformations(registry, given)
    models = load_models(registry, settings, specs)
    reading = SeedsWithGroups(options.by)
    with ExitStack() as stack:
        harness = stack.enter_context(open_harness(settings, models, read=reading))
        if "oracle" not in given and (why := _why_no_oracle(harness)):
            if corpus:
                log.info(f"only NaN and crashes are kept as examples, since {why}")
            stack.close()
            settings, models = _without_oracle(registry, given, models)
            harness = stack.enter_context(open_harness(settings, models, reading.seeds))
        try:
            session = new_session(harness, corpus or Path(), searching=0)
        except Unavailable as error:
            if "mutator" in given or harness.setup.space.kind == "image":
                raise
            raise InputError(
                f"no built-in transformation suits these seeds. Each is {harness.setup.space}.",
                "`conditions` takes images. `fuzzcore run` searches near any input.",
            ) from error
        session.header = replace(session.header, levels=options.levels or _DEFAULT_LEVELS)
        storing = create_corpus(session, settings, corpus) if corpus else nullcontext()
        yield session, models.digests.definition, storing


def _why_no_oracle(harness: Harness) -> str | None:
    """Return why the task's own oracle cannot judge, as for values without labels, or None."""
    # Making the oracles changes their list of specs, so that is done on a copy.
    specs = replace(
        harness.models.specs, by_kind={"oracle": [*harness.models.specs.by_kind["oracle"]]}
    )
    try:
        specs.make_oracles(harness.setup, frozenset(["transform"]))
    except InputError as error:
        return error.cause
    return None


def _without_oracle(
    registry: Registry, given: Mapping[str, Any], models: LoadedModels
) -> tuple[Settings, LoadedModels]:
    """Return settings under which only invalid outputs fail. A score needs no oracle."""
    only_outputs = {"oracle": [f"{PROJECT}/nonfinite"], "black_box": True}
    settings, specs = _with_transformations(registry, {**given, **only_outputs})
    return settings, replace(models, specs=specs)


@contextmanager
def _open_existing(
    given: Mapping[str, Any], options: ConditionOptions, corpus: Path
) -> Iterator[_Opened]:
    """Open the corpus that the same command began. Only the columns of --by may be new."""
    require_folder(corpus)
    source = Corpus(corpus)
    header = source.header
    if not header.levels:
        raise another_campaign(source, "`conditions` did not make it")
    if (options.levels or _DEFAULT_LEVELS) != header.levels:
        raise another_campaign(source, f"--levels was {header.levels}")
    if header.weights and "weights" not in given:
        raise another_campaign(source, f"--weights was {header.weights}")
    resumable = {key: given[key] for key in given.keys() & settings_with(Trait.RESUMABLE)}
    settings = settings_for(header, resumable, [corpus])
    others = _as_if_left_out(header) | {k: value for k, value in given.items() if k != "mutator"}
    reading = SeedsWithGroups(options.by)
    try:
        models = load_same_campaign(source, others, settings, reading)
        if portable_spec(stored_spec(reading.seeds.task.spec)) != portable_spec(header.task.spec):
            raise another_campaign(source, f"--task was {header.task.name}")
        with writing(corpus) as store, resumed_session(store, settings, models, True) as session:
            _require_same_transformations(source, session, given)
            if reading.seeds.groups:
                _add_groups(session, corpus, reading.seeds.groups)
            yield session, models.digests.definition_in(header), nullcontext(store)
    except ChangedModel as error:
        raise InputError(
            error.cause,
            "Pass another -o, and `fuzzcore compare` the two. Or score this model in its place: "
            f"fuzzcore resume {shlex.quote(str(corpus))} --model MODEL --new-model",
        ) from error


def _as_if_left_out(header: Header) -> dict[str, Any]:
    """Return the defaults of the settings that change a score, so that leaving one out shows."""
    keys = ["bgr", "head", "output", "threshold", "max_seeds"]
    if not header.model_traits.get("own_normalisation"):
        keys += ["mean", "std"]
    return {key: SETTINGS[key].default for key in keys} | {"rng": _DEFAULT_RNG}


def _require_same_transformations(
    source: Corpus, session: Session, given: Mapping[str, Any]
) -> None:
    """Raise `InputError` unless the command names just the corpus's transformations."""
    _, specs = _with_transformations(session.registry, given)
    specs.make(GuardedMutator, session.engine.setup)  # This drops the defaults that do not suit.
    asked = {portable_spec(stored_spec(each.spec)) for each in specs.by_kind["mutator"]}
    if asked != set(map(portable_spec, session.header.settings["mutator"])):
        limits = (f"'{each.limits}'" for each in session.header.components.mutators.values())
        raise another_campaign(source, f"its transformations are {', '.join(limits)}")


def _add_groups(session: Session, corpus: Path, groups: Mapping[str, list[str]]) -> None:
    """Have the next commit store these columns. Seeds that were added since keep their values."""
    table, columns = session.table, {}
    for name, texts in groups.items():
        columns[name] = texts + table.groups.get(name, [""] * len(table))[len(texts) :]
    session.table = replace(table, groups=table.groups | columns)
    with snapshot(corpus) as records:
        per_block = records.get(SEED_TABLE).meta["per_block"]
    session.pending |= session.table.records(session.header, per_block)
