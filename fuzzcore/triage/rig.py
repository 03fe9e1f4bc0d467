"""A model and a campaign's oracles, set up to judge its findings again. Nothing is counted."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.campaign.declarations import require_unchanged
from fuzzcore.campaign.first_run import first_run
from fuzzcore.campaign.harness import running
from fuzzcore.campaign.model_paths import Code, asking_for_code, load_code, settings_for
from fuzzcore.campaign.preflight.extra_models import meet
from fuzzcore.campaign.preflight.labels import require_several_classes
from fuzzcore.campaign.preflight.model import score_seeds
from fuzzcore.campaign.revival import ball_and_seeds, prepared_from
from fuzzcore.campaign.settings import Settings
from fuzzcore.contracts.batches import Samples
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import Header
from fuzzcore.corpus.schema.seeds import same_scores
from fuzzcore.corpus.state import CorpusState
from fuzzcore.engine.crashes import CrashIsolator
from fuzzcore.engine.evaluator import Evaluator, Judge, classes_of
from fuzzcore.engine.guards import GuardedMutator
from fuzzcore.engine.results import Results
from fuzzcore.errors import InputError, ModelError, Unavailable
from fuzzcore.inputs.seeds import Seeds, expand
from fuzzcore.inputs.space import Space
from fuzzcore.target.executor import Executor
from fuzzcore.target.layer_discovery import ModelInfo
from fuzzcore.target.layers import LayerMap
from fuzzcore.target.model import definition_digest
from fuzzcore.target.torch_state import choose_device


@dataclass(frozen=True)
class Rig:
    #: With the campaign's own scores for the seeds, so that the oracles keep their limits.
    setup: Setup
    #: With this model's, for the seeds that were asked for.
    seeds: Seeds
    code: Code
    evaluator: Evaluator
    isolator: CrashIsolator
    mutators: Mapping[str, GuardedMutator]
    #: Whether it has the campaign's weights, and answers for those seeds as it did then.
    is_same: bool

    @property
    def target(self) -> Executor:
        return self.evaluator.target

    @property
    def judges(self) -> list[Judge]:
        return [*self.evaluator.oracles, self.isolator]

    def has_gradients(self) -> bool:
        with suppress(Unavailable):
            if not self.target.black_box:
                self.setup.require_gradients()
                for model in self.setup.against:
                    model.require_gradients()
                return True
        return False

    def samples(
        self, entries: Sequence[FindingRecord], examples: Sequence[NDArray[Any]]
    ) -> Samples:
        """Of findings in one region. Only the notes of a mutator that is here are kept."""
        columns: list[Any] = [np.stack(examples)]
        columns += ([getattr(e, name) for e in entries] for name in ("seed", "distance"))
        columns.append([entry.notes if entry.mutator in self.mutators else [] for entry in entries])
        compact, ids, distances, notes = (
            torch.tensor(column, device=self.setup.device) for column in columns
        )
        own = expand(compact), ids, distances.float(), self.seeds
        return Samples(*own, region=entries[0].region, tight=True, notes=notes.float())

    def judge(self, samples: Samples, mutator: str) -> tuple[Results, Tensor]:
        """With one more oracle, for a model that raises; and `[rows, models, outputs]` scores."""
        device, models = self.setup.device, 1 + len(self.target.against_models)
        samples = replace(samples, mutant_rows=torch.arange(len(samples), device=device))
        if mutator in self.mutators:
            samples = self.mutators[mutator].expected(samples)
        scores = torch.full(
            (len(samples), models, self.evaluator.outputs), torch.nan, device=device
        )
        parts, rows = [], []
        for part, trial, results in self.isolator.examine(samples):
            if trial is not None:
                scores[part.mutant_rows, 0] = trial.scores
                if self.target.against_models:
                    scores[part.mutant_rows, 1:] = trial.against
            parts.append(results.widened(len(self.judges), self.evaluator.outputs))
            rows += part.mutant_rows.tolist()
        if len(rows) < len(samples):
            cause = (
                self.isolator.last_error.cause if self.isolator.last_error else "the model raised."
            )
            raise ModelError(cause, "It does so only at times. Try again when it is steady.")
        return Results.joined(parts, np.argsort(rows)), scores

    def judge_firmly(self, samples: Samples, mutator: str) -> Results:
        """Each row alone, where a campaign would confirm it so."""
        models = self.target, *self.target.against_models
        batch_sensitive = self.target.against_models or self.target.batch_sensitive
        if not batch_sensitive or all(model.repeatable for model in models):
            return self.judge(samples, mutator)[0]
        rows = np.arange(len(samples))
        return Results.joined(
            [self.judge(samples.take(slice(n, n + 1)), mutator)[0] for n in rows], rows
        )


def code_without_search(
    header: Header, given: Mapping[str, Any], corpus: Path, command: str, mutators: Collection[str]
) -> tuple[Settings, Code]:
    """Of the search it needs only these mutators, and so neither surrogates nor others' plugins."""
    specs = dict(zip(header.components.mutators, header.settings["mutator"], strict=True))
    unused = {"mutator": [specs[name] for name in mutators] or None}
    lean = replace(
        header,
        settings=header.settings | unused | {"coverage": [], "scheduler": None},
        others=header.others | {"surrogate": []},
    )
    settings = settings_for(lean, {**given, "surrogate": []}, [corpus])
    try:
        return settings, load_code(lean, settings, ())
    except InputError as error:
        raise asking_for_code(error, lean, [command, corpus]) from error


@contextmanager
def rigged(
    contents: CorpusState,
    settings: Settings,
    code: Code,
    entries: Sequence[FindingRecord],
    has_mutators: bool,
) -> Iterator[Rig]:
    """The seeds of `entries` are run, and enough others to refuse a model with one answer."""
    header, device = contents.header, choose_device(settings.device)
    ball, stored = ball_and_seeds(contents, device)
    has_weights, ids = code.has_weights_of(header), _seeds_to_run(contents, entries)
    is_known = has_weights and definition_digest(code.model) == header.definition_digest
    with running(code.model, ball.space.shape, device, settings, code.others) as target:
        if is_known:
            target.recall(header.habits | header.task.state)
        target.is_unsteady = has_weights and header.habits["is_unsteady"]
        some = first_run(target, prepared_from(contents, ids), ball.space, settings, device)
        _require_several_answers(contents, target, some, stored, ball.space)
        seeds = _with_answers(stored, some, torch.from_numpy(ids).to(device), target)
        anatomy = LayerMap.from_facts(header.anatomy) if header.anatomy and is_known else None
        insight = ModelInfo(target, some, settings.layers if is_known else None, anatomy)
        outputs, others = seeds.scores.shape[1], meet(target, code.others, some, ball.space)
        setup = Setup(ball, stored, outputs, device, insight, *others)
        setup.peers.regions = frozenset(s.region for s in header.components.mutators.values())
        setup.peers.make_mutator = lambda spec: code.choices.make_part(setup, spec)
        mutators = code.choices.make(GuardedMutator, setup) if has_mutators else []
        evaluator = Evaluator(target, code.choices.make_oracles(setup), outputs)
        require_unchanged(header, code.choices, mutators, evaluator.oracles)
        is_same = has_weights and seeds.scores.shape == stored.scores.shape
        is_same = is_same and (
            header.habits["is_unsteady"]
            or bool(same_scores(seeds.scores.cpu().numpy(), contents.table.scores).all())
        )
        by_name = {mutator.name: mutator for mutator in mutators}
        yield Rig(setup, seeds, code, evaluator, CrashIsolator(evaluator), by_name, is_same)


def _seeds_to_run(contents: CorpusState, entries: Sequence[FindingRecord]) -> NDArray[np.int64]:
    """Those of `entries` and, if they are not of two classes, one more of each of two."""
    table, ids = contents.table, np.unique([entry.seed for entry in entries]).astype(np.int64)
    usable = np.flatnonzero(table.usable)
    if table.labels.ndim > 1:
        return ids if len(ids) else usable[:1]
    if len(np.unique(table.labels[ids])) > 1:
        return ids
    firsts = np.unique(table.labels[usable], return_index=True)[1]
    return np.union1d(ids, usable[firsts[:2]])


def _require_several_answers(
    contents: CorpusState, target: Executor, some: Seeds, stored: Seeds, space: Space
) -> None:
    """All seeds are run only if `some` get no two classes, or no finite answer."""
    table, has_classes = contents.table, stored.task == "classification"

    def answers(scores: Tensor) -> Tensor:
        """Classes or, in a regression, 0. Either is -1 where the scores are not finite."""
        return classes_of(scores) if has_classes else scores.isfinite().all(1).long() - 1

    needed = min(2, len(np.unique(table.labels[table.whole]))) if has_classes else 1
    if (answers(some.scores).unique() >= 0).sum() >= needed:
        return
    whole = torch.from_numpy(table.whole).to(stored.compact.device)
    given = answers(score_seeds(target, stored.compact[whole], space))
    if (given < 0).all():
        raise InputError(
            "the model returns NaN or infinity for every seed.",
            "Check that its weights are loaded, and its --mean and --std.",
        )
    if has_classes:
        require_several_classes(given, stored.labels[whole])


def another_model(contents: CorpusState) -> InputError:
    return InputError(
        f"the model is not the one that this corpus tests ({contents.header.model}).",
        "Name that with --model, or first move on with `fuzzcore resume --new-model`.",
    )


def _with_answers(stored: Seeds, some: Seeds, ids: Tensor, target: Executor) -> Seeds:
    more = some.scores.shape[1] - stored.scores.shape[1]
    if more and not target.gives_labels:
        raise InputError(
            f"the model has {some.scores.shape[1]} outputs, "
            f"and the campaign's had {stored.scores.shape[1]}.",
            "Name a model with the same outputs, in the same order.",
        )
    scores = torch.nn.functional.pad(stored.scores, (0, more)).index_copy(0, ids, some.scores)
    return replace(stored, labels=stored.labels.index_copy(0, ids, some.labels), scores=scores)
