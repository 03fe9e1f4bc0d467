"""The contract for plugins that decode the raw output of a family of models, for --head."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from fuzzcore.errors import RunError
from fuzzcore.target.calls import abort
from fuzzcore.target.model import Model
from fuzzcore.target.outputs import Output


class Head:
    """Base class for plugins that know what a family of models takes, and what it returns.

    Offer an instance through the hook `fuzzcore_heads`. Its docstring is its description.
    """

    def recognises(self, model: Model) -> bool:
        """Return whether a model is plainly of this family, so that it needs no --head.

        Args:
            model: The model as it was loaded. It must not be run.
        """
        return False

    def describe(self, model: Model) -> Model:
        """Return the model with what its family settles, such as `task`, `fit`, `std` and `bgr`.

        Args:
            model: The model as it was loaded. By default it is returned unchanged.
        """
        return model

    def decode(self, output: Output) -> Any:
        """Return a batch's raw output in the form that the task reads, with its gradients.

        Args:
            output: What the model returned. Its `shape` is that of the input as the model got it.

        Raises:
            RunError: `output.error(...)`, if the output is not of this family. It ends the run.
        """
        return output.value


class WithHead(nn.Module):
    """Runs a module, and lets a head decode its output.

    Do not rename this class or edit `forward`. Both are hashed into the model's digest.
    """

    def __init__(self, model: nn.Module, head: Head, role: str, takes_channels_last: bool) -> None:
        super().__init__()
        self.model = model
        self._head, self._role, self._takes_channels_last = head, role, takes_channels_last
        if hasattr(model, "name"):  # Messages call a reference by it.
            self.name = model.name

    def forward(self, inputs: Tensor) -> Any:
        return self._decode(self.model(inputs), inputs)

    def _decode(self, value: object, inputs: Tensor) -> Any:
        shape = (inputs.movedim(-1, 1) if self._takes_channels_last else inputs).shape[1:]
        try:
            return self._head.decode(Output(value, len(inputs), self._role, None, tuple(shape)))
        except RunError as error:  # An ordinary exception would become a finding.
            raise abort(error) from error


def with_head(model: Model, head: Head, role: str) -> Model:
    """Return the model as the head describes it, and with decoded outputs."""
    model = head.describe(model)
    if type(head).decode is Head.decode:  # Its layers then keep their names.
        return model

    def decoding(module: nn.Module) -> nn.Module:
        return WithHead(module, head, role, model.takes_channels_last)

    reference = None if model.reference is None else decoding(model.reference)
    return replace(model, module=decoding(model.module), reference=reference)
