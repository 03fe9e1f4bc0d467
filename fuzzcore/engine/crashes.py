"""A model that raises: telling an input that breaks it from an outage, which is no finding."""

from torch import Tensor

from fuzzcore.contracts.batches import Samples
from fuzzcore.errors import ModelError, ModelRaised, log
from fuzzcore.target.executor import Executor
from fuzzcore.target.outputs import Answer

#: The calls that confirm a crash: True for the input, and False for its seed. The order is uneven,
#: so that a service which fails in a rhythm does not pass.
_CALLS = (True, False, True, True, False, False, True, True, True, False)
#: A model that fails at random passes those calls once in 800 times at worst, so it gets more.
_ROUNDS_IF_FLAKY = 3
#: The pauses between tries of a seed on a black box. They add up to ten seconds.
_PAUSES = [0.02 * 1.25**step for step in range(22)]


class CrashIsolator:
    """Finds out why the model has raised, by running it on the input and on its seed."""

    def __init__(self, target: Executor) -> None:
        self._target = target
        self._has_warned = False
        #: The error for which mutants were last dropped.
        self.last_error: ModelRaised | None = None

    def wait_for_recovery(self, error: ModelRaised, seed: Tensor) -> Answer:
        """Return the model's answer for a seed, or raise `ModelError` if it gives none any more."""
        target = self._target
        if error.role != target.traits.role:  # Only the target's crashes are findings.
            raise ModelError(error.cause, error.hint) from error.__cause__
        for pause in _PAUSES:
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
        """Return whether the model always raises this error for the sample, and never for its seed."""
        for is_input in _CALLS * (_ROUNDS_IF_FLAKY if self._target.traits.flaky else 1):
            expected = type(error.__cause__) if is_input else None
            if self._error_type(sample.inputs if is_input else sample.seeds) is not expected:
                self._target.learn(flaky=True)
                return False
        return True

    def drop_batch(self, error: ModelRaised, seed: Tensor) -> None:
        """Go on after a crash on inputs that are no samples, such as those of a gradient step."""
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
