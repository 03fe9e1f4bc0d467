"""What components may know of a model. Its survey costs queries, so it waits for a need."""

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from fuzzcore.errors import Unavailable, Unfit
from fuzzcore.inputs.scores import score_unit
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.target.anatomy import Anatomy, Layer, strengths
from fuzzcore.target.survey import survey
from fuzzcore.target.target import Target

_MOST_RATIO = 32
_SEEDS_FOR_UNIT = 16


class Insight:
    def __init__(
        self,
        target: Target,
        seeds: Seeds,
        globs: Sequence[str] | None = None,
        known: Anatomy | None = None,
        name: str = "",
        relative_to: Target | None = None,
    ) -> None:
        self._target, self._seeds, self._globs = target, seeds, globs
        self.known, self.name = known, name
        target.anatomy = known or Anatomy()
        #: A guess at the work for one row, in queries of the model under test.
        self.cost = 1.0
        if relative_to and relative_to.bulk and target.bulk:
            self.cost = min(max(target.bulk / relative_to.bulk, 1 / _MOST_RATIO), _MOST_RATIO)

    @property
    def batch_size(self) -> int:
        return self._target.batch_size

    @property
    def class_names(self) -> Sequence[str]:
        return self._target.outputs.names or ()

    @cached_property
    def score_unit(self) -> float:
        """As `Seeds.score_unit`, from this model's scores for a few of the seeds."""
        inputs = self._seeds.inputs(self._seeds.some(_SEEDS_FOR_UNIT))
        return score_unit(self._target(inputs).cpu().numpy())

    def anatomy(self) -> Anatomy:
        self.known = self.known or survey(self._target, self._seeds, self._globs)
        self._target.anatomy = self.known
        return self.known

    @property
    def layers(self) -> tuple[Layer, ...]:
        if not (layers := self.anatomy().layers):
            if self._target.is_closed:
                raise Unfit("it reads the model's layers, and the model is a black box.")
            why = "--black-box forbids" if self._target.black_box else "it does not show"
            raise Unavailable(f"it reads the model's layers, which {why}.")
        return layers

    def require_gradients(self) -> None:
        if reason := self.anatomy().no_gradients:
            role = self._target.role
            kind = Unfit if self._target.gives_labels or self._target.is_closed else Unavailable
            raise kind(f"it needs the gradients of {role}, but {reason.rstrip('.')}.")

    def strengths(self, before: Layer, after: Layer) -> Tensor | None:
        return strengths(self._target.module, before, after)
