"""What components may know of a model."""

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor, nn

from fuzzcore.errors import NotApplicable, Unavailable
from fuzzcore.inputs.scores import score_unit
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.target.executor import Executor
from fuzzcore.target.layer_discovery import discover_layers
from fuzzcore.target.layers import Layer, LayerMap, strengths

_MOST_COST_RATIO = 32
_SEEDS_FOR_UNIT = 16


class ModelInfo:
    """A model as components see it, such as each of `setup.against` and `setup.surrogates`.

    Finding its layers costs a few queries, so that waits until something asks for them.
    """

    def __init__(
        self,
        executor: Executor,
        seeds: Seeds,
        globs: Sequence[str] | None = None,
        layer_map: LayerMap | None = None,
        name: str = "",
        relative_to: Executor | None = None,
    ) -> None:
        """`globs` are --layers. Pass `layer_map` if a corpus has stored it."""
        self._executor, self._seeds, self._globs = executor, seeds, globs
        self._layer_map = layer_map
        executor.layer_map = layer_map or LayerMap()
        #: The name of its file, for messages.
        self.name = name
        #: A guess at the work for one row, in queries of the model under test.
        self.cost = 1.0
        if relative_to and relative_to.traits.row_cost and executor.traits.row_cost:
            ratio = executor.traits.row_cost / relative_to.traits.row_cost
            self.cost = min(max(ratio, 1 / _MOST_COST_RATIO), _MOST_COST_RATIO)

    @property
    def batch_size(self) -> int:
        """The most rows that the model is given in one call."""
        return self._executor.batch_size

    @cached_property
    def score_unit(self) -> float:
        """Like `Seeds.score_unit`, from this model's scores for a few of the seeds."""
        inputs = self._seeds.inputs(self._seeds.some(_SEEDS_FOR_UNIT))
        return score_unit(self._executor.run(inputs).scores.cpu().numpy())

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers that count for coverage. It raises `Unavailable` if the model shows none."""
        traits, layers = self._executor.traits, self._discover().layers
        if layers:
            return layers
        if traits.opaque:
            raise NotApplicable("it reads the model's layers, and the model is a black box.")
        why = "--black-box forbids" if traits.black_box else "it does not show"
        raise Unavailable(f"it reads the model's layers, which {why}.")

    def require_gradients(self) -> None:
        """Raise `Unavailable` unless gradients can be taken through the model."""
        if reason := self._discover().no_gradients:
            traits = self._executor.traits
            kind = NotApplicable if traits.gives_labels or traits.opaque else Unavailable
            raise kind(f"it needs the gradients of {traits.role}, but {reason.rstrip('.')}.")

    def strengths(self, before: Layer, after: Layer) -> Tensor | None:
        """Return `[before.neurons, after.neurons]` absolute weights, if any join these layers."""
        return strengths(self._module, before, after)

    @cached_property
    def _module(self) -> nn.Module:
        return self._executor.module

    def _discover(self) -> LayerMap:
        """Return the map of the model's layers, and find it first if it is not known."""
        if self._layer_map is None:
            self._layer_map = discover_layers(self._executor, self._seeds, self._globs)
        return self._layer_map
