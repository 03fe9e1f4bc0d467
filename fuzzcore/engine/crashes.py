"""Telling an input that makes the model raise from an outage, or from a model that is flaky."""

from torch import Tensor

from fuzzcore.contracts.batches import Samples
from fuzzcore.errors import ModelError, ModelRaised, log
from fuzzcore.target.executor import Executor
from fuzzcore.target.outputs import Answer

#: The calls that confirm a crash: True for the input, and False for its seed. The order is uneven,
#: so that a service which fails periodically does not pass.
_CRASH_CHECK_CALLS = (True, False, True, True, False, False, True, True, True, False)
#: How often those calls are repeated for a flaky model. A model that raises at random matches one
#: round by chance at most once in 800 times.
_ROUNDS_IF_FLAKY = 3
#: The pauses between tries of a seed on a black box. They add up to ten seconds.
_RECOVERY_PAUSES = [0.02 * 1.25**step for step in range(22)]


class CrashIsolator:
    """Finds out why the model has raised, by running it on the input and on its seed."""

    def __init__(self, target: Executor) -> None:
        self._target = target
        self._has_warned = False
        #: The error for which mutants were last dropped.
        self.last_error: ModelRaised | None = None

    def wait_for_recovery(self, error: ModelRaised, seed: Tensor) -> Answer:
        """After `error`, run a seed until the model answers, and return that answer.

        If the seed raises too, the model is marked as flaky. Raise `ModelError` if every try fails,
        or if `error` came from a model other than the target.
        """
        target = self._target
        if error.role != target.traits.role:  # Only the target's crashes are findings.
            raise ModelError(error.cause, error.hint) from error.__cause__
        for pause in _RECOVERY_PAUSES:
            try:
                return target.run(seed)
            except ModelRaised:
                target.learn(flaky=True)
            target.budget.wait(pause if target.traits.opaque else 0)
        raise ModelError(
            error.cause,
            "It now raises for a seed too, so this is an outage, and no finding. Resume when it "
            "works again. A black box can raise fuzzcore.Retry(seconds) to be waited for.",
        ) from error.__cause__

    def is_caused_by(self, sample: Samples, error: ModelRaised) -> bool:
        """Return whether the model always raises this for the sample, and never for its seed.

        Errors are compared by their type. If the result is False, the model is marked as flaky.
        """
        for is_input in _CRASH_CHECK_CALLS * (_ROUNDS_IF_FLAKY if self._target.traits.flaky else 1):
            expected = type(error.__cause__) if is_input else None
            if self._error_type(sample.inputs if is_input else sample.seeds) is not expected:
                self._target.learn(flaky=True)
                return False
        return True

    def drop_batch(self, error: ModelRaised, seed: Tensor) -> None:
        """Handle a crash that cannot become a finding, such as one within a gradient step.

        Wait until the model answers for `seed`, and warn once. The caller drops the batch.
        """
        self.wait_for_recovery(error, seed)
        self.last_error = error
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"{error.cause}\nIt still answers for seeds, so such a batch is dropped.")

    def _error_type(self, inputs: Tensor) -> type | None:
        try:
            self._target.run(inputs)
        except ModelRaised as error:
            return type(error.__cause__)
        return None
