"""What components may know of a model. Its survey costs queries, so it waits for a need."""

from collections.abc import Sequence

from torch import Tensor

from fuzzcore.errors import Unavailable
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.target.anatomy import Anatomy, Layer, strengths
from fuzzcore.target.survey import survey
from fuzzcore.target.target import Target


class Insight:
    def __init__(
        self,
        target: Target,
        seeds: Seeds,
        globs: Sequence[str] | None = None,
        known: Anatomy | None = None,
        name: str = "",
    ) -> None:
        self._target, self._seeds, self._globs = target, seeds, globs
        self.known, self.name = known, name
        target.anatomy = known or Anatomy()

    def anatomy(self) -> Anatomy:
        self.known = self.known or survey(self._target, self._seeds, self._globs)
        self._target.anatomy = self.known
        return self.known

    @property
    def layers(self) -> tuple[Layer, ...]:
        if not (layers := self.anatomy().layers):
            raise Unavailable("it reads the model's layers, which --black-box forbids.")
        return layers

    def require_gradients(self) -> None:
        if reason := self.anatomy().no_gradients:
            role = self._target.role
            raise Unavailable(f"it needs the gradients of {role}, but {reason.rstrip('.')}.")

    def strengths(self, before: Layer, after: Layer) -> Tensor | None:
        return strengths(self._target.module, before, after)
