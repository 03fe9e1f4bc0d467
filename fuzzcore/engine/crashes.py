"""A model that raises: telling an input that breaks it from an outage, which is no bug."""

import zlib
from collections.abc import Collection, Iterator

import numpy as np
from torch import Tensor

from fuzzcore.contracts.batches import Samples, Trial
from fuzzcore.corpus.schema.findings import OUTCOMES
from fuzzcore.corpus.schema.header import EXCEPTION
from fuzzcore.engine.evaluator import Evaluator
from fuzzcore.engine.results import Results
from fuzzcore.errors import ModelError, ModelRaised, describe, log
from fuzzcore.target.budget import wait
from fuzzcore.target.layers import Reading
from fuzzcore.util.paths import without_folders

#: The order of the calls that confirm it: True for the input, False for its seed. It is uneven,
#: so that a service which fails in a rhythm does not pass.
_CALLS = (True, False, True, True, False, False, True, True, True, False)
#: A model that fails at random passes those once in 800 times at worst.
_ROUNDS_IF_FLAKY = 3
#: For a black box, between the tries of a seed: ten seconds in all.
_PAUSES = [0.02 * 1.25**step for step in range(22)]


class CrashIsolator:
    """It also stands in for the oracle of such findings. Their outcome is the exception's type."""

    name = EXCEPTION

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._target = evaluator, evaluator.target
        self._has_warned = False
        #: Why mutants were last dropped.
        self.last_error: ModelRaised | None = None

    def examine(
        self, samples: Samples, readings: Collection[Reading] = ()
    ) -> Iterator[tuple[Samples, Trial | None, Results]]:
        """The batch whole or, if the model raises, in pieces. An input that does has no trial.

        One on which it raises only at times is left out.
        """
        waiting = [samples]
        while waiting:
            part, was_flaky = waiting.pop(), self._target.is_flaky
            try:
                examined = self._evaluator.examine(part, readings)
            except ModelRaised as error:
                self._wait_for_recovery(error, part.seeds[:1])
                if len(part) > 1:
                    middle = len(part) // 2
                    waiting += part.take(slice(middle, None)), part.take(slice(middle))
                elif self._is_to_blame(part, error):
                    yield part, None, self._results(part, error)
                elif not was_flaky:
                    waiting.append(part)
                else:
                    self.last_error = error
            else:
                yield part, *examined

    def drop_batch(self, error: ModelRaised, seed: Tensor) -> None:
        """For a call whose inputs are no samples, such as a gradient step's."""
        self._wait_for_recovery(error, seed)
        self.last_error = error
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"{error.cause}\nIt still answers for seeds, so such a batch is dropped.")

    def describe(self, outcome: int) -> str:
        return "the model raises"

    def _wait_for_recovery(self, error: ModelRaised, seed: Tensor) -> None:
        """Returns once the model answers for a seed."""
        if error.role != self._target.role:
            raise ModelError(error.cause, error.hint) from error.__cause__
        for pause in _PAUSES:
            if self._raised(seed) is None:
                return
            self._target.is_flaky = True
            wait(pause * self._target.opaque, self._target.tick)
        raise ModelError(
            error.cause,
            "It now raises for a seed too, so this is an outage, and no finding. Resume when it "
            "works again. A black box can raise fuzzcore.Retry(seconds) to be waited for.",
        ) from error.__cause__

    def _is_to_blame(self, sample: Samples, error: ModelRaised) -> bool:
        for is_input in _CALLS * (_ROUNDS_IF_FLAKY if self._target.is_flaky else 1):
            raised = self._raised(sample.inputs if is_input else sample.seeds)
            if raised is not (type(error.__cause__) if is_input else None):
                self._target.is_flaky = True
                return False
        return True

    def _raised(self, inputs: Tensor) -> type | None:
        try:
            self._target.run(inputs)
        except ModelRaised as error:
            return type(error.__cause__)
        return None

    def _results(self, sample: Samples, error: ModelRaised) -> Results:
        labels, raised = sample.labels.cpu().numpy(), error.__cause__ or error
        outcome = zlib.crc32(type(raised).__name__.encode()) % OUTCOMES
        unknown = np.full_like(labels, -1 if labels.ndim == 1 else np.nan)
        failed = np.arange(len(self._evaluator.oracles) + 1)[:, None] == len(
            self._evaluator.oracles
        )
        return Results(
            seed_ids=sample.seed_ids.cpu().numpy(),
            distances=sample.distances.cpu().numpy(),
            labels=labels,
            predicted=unknown,
            against=unknown[:, None].repeat(len(self._target.against_models), 1),
            scores=np.full((1, 1), np.nan, np.float32),
            failed=failed,
            abstained=np.zeros_like(failed),
            outcome=failed * outcome,
            severity=np.full(failed.shape, np.inf, np.float32),
            raised=np.array([f"the model raises {describe(raised, without_folders)}"], object),
        )
