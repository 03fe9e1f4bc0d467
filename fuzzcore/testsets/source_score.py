"""The source-level mutation score: how often a test set notices a fault in the training.

A mutant is a network that the user's function has trained with one of DeepMutation's source-level
faults (Ma et al. 2018). The *original* is the network that it trains without a fault. All start
from the same random seed, and the mutants are then scored as in `mutation_score`.

MODEL takes no part in the score. Its executor runs each trained network in its place, so training
and testing share one preprocessing.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fuzzcore
from fuzzcore.campaign.build import generator
from fuzzcore.campaign.harness import Harness, open_harness
from fuzzcore.campaign.loading import LoadedModels, load_models, require_known_preprocessing
from fuzzcore.campaign.seeds import LoadedSeeds, SeedLoader
from fuzzcore.errors import PLUGIN_ERRORS, InputError, RunError, describe, is_out_of_memory, log
from fuzzcore.inputs.seeds import expand
from fuzzcore.inputs.space import space_from_json
from fuzzcore.registry.discovery import Registry
from fuzzcore.settings.declarations import Settings
from fuzzcore.target.outputs import Answer, join_answers
from fuzzcore.target.torch_state import eval_mode
from fuzzcore.testsets.data_faults import DATA_OPERATORS, Data, DataFault
from fuzzcore.testsets.mutation_score import (
    Adequacy,
    Kills,
    killed_classes,
    require_classes,
    summarise,
)
from fuzzcore.testsets.network_faults import NETWORK_OPERATORS, Edit, NetworkSurvey
from fuzzcore.testsets.saved_results import SavedResults, digest_of
from fuzzcore.testsets.training import CONTRACT, TrainingFunction
from fuzzcore.util.parsing import shape_text
from fuzzcore.util.result import Progress

#: The original is suspect if it gets less than this share of what MODEL gets right.
_LEAST_RELATIVE_ACCURACY = 0.7
_USAGE = "fuzzcore adequacy MODEL TEST_SET --train FILE.py:NAME --profile TRAINING_SET"

#: What became of a mutant, as JSON. It has one key: "killed" (classes, or None if the mutant is
#: broken), "unchanged", or "error".
_Outcome = dict[str, Any]


@dataclass(frozen=True)
class SourceAdequacy(Adequacy):
    """The result of `adequacy --train`. `inputs` are those that the original gets right."""

    #: The name of the training function.
    train: str
    #: By operator: why it made no mutant, or why some of its mutants do not count.
    notes: dict[str, str]


def source_level_score(
    settings: Settings, train: object, count: int, share: float, progress: Progress
) -> SourceAdequacy:
    """Return a test set's mutation score, from up to `count` trainings for each operator.

    A fault in the data changes `share` of its rows.
    """
    function, models = TrainingFunction.load(train), _load_model(settings)
    loader = SeedLoader(models.registry, settings, models.target)
    test_set = loader.seeds()
    require_classes(test_set.task)
    training_set = test_set if settings.profile is None else loader.profile(test_set)
    with open_harness(settings, models, test_set, only_measures=True) as harness:
        trainer = _Trainer(harness, function, training_set, share)
        trainer.train_original(progress)
        outcomes = _try_mutants(trainer, count, progress)
    kills: Kills = {
        operator: [each.get("killed") for each in by_mutant if "unchanged" not in each]
        for operator, by_mutant in outcomes.items()
    }
    notes = {name: note for name in outcomes if (note := _note(trainer, name, outcomes[name]))}
    totals = summarise(harness, len(trainer.right_ids), kills, share)
    return SourceAdequacy(**totals.as_dict(), train=function.name, notes=notes)


def _load_model(settings: Settings) -> LoadedModels:
    """Load MODEL. An error also shows the command, since data is easily passed in its place."""
    try:
        models = load_models(Registry(settings.plugin), settings)
    except InputError as error:
        hint = f"{error.hint}\nWith --train, write: {_USAGE}".strip()
        raise InputError(error.cause, hint) from error
    require_known_preprocessing(settings, models)
    return models


def _training_data(harness: Harness, loaded: LoadedSeeds) -> Data:
    """Return the training set as tensors. Raise unless it has labels, and fits the test set."""
    setup = harness.setup
    if loaded.labels is None or not loaded.task.has_classes:
        raise InputError(
            "the training data has no class labels.",
            "Pass --profile with data that holds its own labels, such as an .npz with x and y.",
        )
    if loaded.labels.max() >= setup.outputs:
        raise InputError(
            f"the training data has the class {loaded.labels.max()}, "
            f"and the model has only {setup.outputs} classes.",
            "Count the classes from 0, or name them with --classes.",
        )
    features = zip(setup.space.features or (), loaded.inputs.space.features or (), strict=False)
    for ours, theirs in features:
        if ours.values != theirs.values:
            raise InputError(
                f"the column '{ours.name}' has other categories in the training data than in the "
                "test set, so they would be numbered differently.",
                "List its categories with --features.",
            )
    compact, labels = (torch.from_numpy(each) for each in (loaded.inputs.compact, loaded.labels))
    if compact.equal(setup.seeds.compact.cpu()):
        log.warning(
            "the networks are trained on the test set itself, so the score says little about it."
            "\nPass the training data as --profile."
        )
    return expand(compact.to(setup.device)), labels.to(setup.device)


class _Trainer:
    """Trains the original and the mutants, and runs the test set on them."""

    #: These are set by `train_original`. The ids of the test inputs that the original gets right:
    right_ids: Tensor
    saved: SavedResults
    _original_digest: str

    def __init__(
        self, harness: Harness, function: TrainingFunction, training_set: LoadedSeeds, share: float
    ) -> None:
        self.function, self.survey = function, NetworkSurvey()
        self._harness, self._share = harness, share
        self._bound_values = function.digest_of_values()  # Training may change them.
        self._data = _training_data(harness, training_set)
        self._space = space_from_json(training_set.inputs.space.to_json(), harness.setup.device)
        self._seed = self._generator("training").initial_seed()
        # What suited MODEL, such as its precision and its memory layout, need not suit a network.
        target = harness.target
        target.reference, target.preprocess.dtype = None, torch.float32
        target.preprocess.layout = torch.contiguous_format

    def train_original(self, progress: Progress) -> None:
        """Train without a fault, check that this repeats, and find the results of earlier runs.

        A resumed run trains the original again. Its scores show a change that no digest of files
        could, such as one in a file of settings that the function reads.
        """
        progress("Training without a fault", 0, 2)
        first = self._original_answer(self.survey)
        self._original_digest = digest_of([first.scores])
        self.saved = SavedResults(self._dependencies())
        is_right = self._is_right(first)
        if not self.saved.get("repeats"):
            progress("Training without a fault", 1, 2)
            second = self._original_answer(_no_edit)
            is_right &= self._is_right(second)
            if digest_of([second.scores]) == self._original_digest:
                self.saved.put("repeats", True)
            else:
                self._refuse_randomness()
        self.right_ids = is_right.nonzero().squeeze(1)
        self._check_accuracy()

    def mutants(self, count: int) -> dict[str, list[Callable[[], _Outcome]]]:
        """Return, by operator, up to `count` functions that each train and test one mutant.

        A larger `count` keeps the first mutants as they are, so their saved results still hold.
        """
        mutants: dict[str, list[Callable[[], _Outcome]]] = {
            name: [partial(self._try_data_fault, name, number) for number in range(count)]
            for name in DATA_OPERATORS
        }
        for name, edits in self.survey.edits().items():
            chosen = torch.randperm(len(edits), generator=self._generator(name))[:count].tolist()
            mutants[name] = [partial(self._try_edit, edits[index]) for index in chosen]
        return mutants

    def _try_data_fault(self, operator: str, number: int) -> _Outcome:
        classes, rng = self._harness.setup.outputs, self._generator(f"{operator} {number}")
        fault = DataFault(*self._data, self._space, classes, self._share, number % 2 > 0, rng)
        data = DATA_OPERATORS[operator](fault)
        try:
            return self._outcome(data, _no_edit)
        except PLUGIN_ERRORS as error:
            raise RunError(
                f"{self.function.name} failed on {len(data[1]):,} rows with the fault {operator}. "
                + describe(error),
                "Make it take any number of rows. Add --debug to see where it failed.",
            ) from error

    def _try_edit(self, edit: Edit) -> _Outcome:
        try:
            return self._outcome(self._data, edit)
        except PLUGIN_ERRORS as error:
            if is_out_of_memory(error):
                raise
            return {"error": describe(error)}

    def _outcome(self, data: Data, edit: Edit) -> _Outcome:
        with self._trained(data, edit):
            if digest_of([self._answer().scores]) == self._original_digest:
                return {"unchanged": True}
            return {"killed": killed_classes(self._harness, self.right_ids)}

    @contextmanager
    def _trained(self, data: Data, edit: Edit) -> Iterator[None]:
        """Train a network, and let the harness's target run it within the block."""
        target, (inputs, labels) = self._harness.target, data
        network = self.function(target.preprocess(inputs), labels.clone(), edit, self._seed)
        with eval_mode(network, self._harness.setup.device):
            target.module = network
            yield

    def _answer(self) -> Answer:
        """Run the whole test set."""
        target, seeds = self._harness.target, self._harness.setup.seeds
        batches = seeds.compact.split(target.batch_size)
        return join_answers([target.run(expand(batch)) for batch in batches])

    def _is_right(self, answer: Answer) -> Tensor:
        setup = self._harness.setup
        return (answer.predicted == setup.seeds.labels) & setup.task_plugin.is_finite(answer.scores)

    def _original_answer(self, edit: Edit) -> Answer:
        """Train without a fault, and run the test set. Any failure is an `InputError`."""
        name, target = self.function.name, self._harness.target
        shape = shape_text((len(self._data[1]), *target.preprocess.shape))
        given = f"x is a float32 tensor of {shape}, as MODEL takes it, and y has int64 classes."
        failure = f"{name} failed without any fault."
        try:
            with self._trained(self._data, edit):
                failure = f"the network from {name} fails on the test set."
                answer = self._answer()
        except InputError:
            raise
        except PLUGIN_ERRORS as error:
            raised = error.__cause__ or error if isinstance(error, RunError) else error
            hint = f"{given} The network is tested on such x too. Add --debug to see where."
            raise InputError(f"{failure} {describe(raised)}", hint) from error
        if answer.scores.shape[1] == 1:
            raise InputError(
                f"the network from {name} has a single output, and MODEL has one for each class.",
                "Name a MODEL with the same outputs as that network.",
            )
        return answer

    def _refuse_randomness(self) -> None:
        cause = (
            f"{self.function.name} trained two different networks from one random seed, "
            "so chance alone would kill mutants."
        )
        if not self._harness.settings.force:
            raise InputError(
                cause,
                "Build a new network in each call, and seed any generator that you make. On a GPU, "
                "call torch.use_deterministic_algorithms(True). --force goes on regardless.",
            )
        log.warning(f"{cause}\nThe score is too high, and the run cannot be resumed.")

    def _check_accuracy(self) -> None:
        """Refuse an original that gets nothing right, and warn of one far worse than MODEL."""
        right, table = len(self.right_ids), self._harness.table
        cause = (
            f"without any fault, the network from {self.function.name} gets only {right:,} of "
            f"{len(table):,} test inputs right."
        )
        hint = "Train it for longer, and on x as it is: it is tested on inputs of that form."
        if not right:
            raise InputError(cause, hint)
        if right < _LEAST_RELATIVE_ACCURACY * table.usable.sum():
            log.warning(f"{cause}\n{hint}")

    def _dependencies(self) -> Iterator[object]:
        """Yield all that a mutant's outcome depends on, apart from its operator and its number."""
        settings, setup = self._harness.settings, self._harness.setup
        yield from (fuzzcore.__version__, torch.__version__, setup.device, torch.get_num_threads())
        yield from (self.function.name, self.function.code_digests(), self._bound_values)
        yield from (*self._data, setup.seeds.compact, setup.seeds.labels, self._space.to_json())
        yield from (self._harness.target.preprocess.normalisation, settings.bgr, setup.outputs)
        yield from (self._share, self._seed, self._original_digest)

    def _generator(self, purpose: str) -> torch.Generator:
        """Return a generator that depends only on --rng and on `purpose`."""
        seed = (self._harness.settings.rng or 0) << 32 | zlib.crc32(purpose.encode())
        return generator(torch.device("cpu"), seed)


def _no_edit(network: nn.Module) -> nn.Module:
    return network


def _try_mutants(trainer: _Trainer, count: int, progress: Progress) -> dict[str, list[_Outcome]]:
    """Return each mutant's outcome by operator. Only those without a saved one are trained."""
    by_operator = trainer.mutants(count)
    if not any(by_operator[name] for name in NETWORK_OPERATORS):
        why = trainer.survey.why_no_edit("layer_addition")
        log.warning(f"{why}, so only the training data gets faults.\n{CONTRACT}")
    mutants = {
        f"{operator}-{number}": (operator, mutant)
        for operator in by_operator
        for number, mutant in enumerate(by_operator[operator])
    }
    finished = {name: saved for name in mutants if (saved := trainer.saved.get(name))}
    log.info(
        f"{len(finished):,} of {len(mutants):,} mutants are finished. Each is saved in "
        f"{trainer.saved.folder}, so the same command goes on after an interruption."
    )
    outcomes: dict[str, list[_Outcome]] = {operator: [] for operator in by_operator}
    for name, (operator, mutant) in mutants.items():
        if name not in finished:
            progress("Training mutants", len(finished), len(mutants))
            finished[name] = mutant()
            if "error" not in finished[name]:  # The cause of an error may be gone next time.
                trainer.saved.put(name, finished[name])
        outcomes[operator].append(finished[name])
    return outcomes


def _note(trainer: _Trainer, operator: str, outcomes: list[_Outcome]) -> str:
    """Return why an operator made no mutant, or why some do not count. Otherwise return ""."""
    if not outcomes:
        return f"It does not apply: {trainer.survey.why_no_edit(operator)}."
    sentences = []
    if unchanged := sum("unchanged" in each for each in outcomes):
        sentences.append(
            f"{unchanged:,} of {len(outcomes):,} faults did not change the trained network's "
            "scores at all, and are left out."
        )
    if errors := [each["error"] for each in outcomes if "error" in each]:
        sentences.append(f"{len(errors):,} raised an error, and count as broken. {errors[0]}")
    return " ".join(sentences)
