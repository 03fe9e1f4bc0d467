"""The contract for plugins that load MODEL, and the `Model` that they return."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from fuzzcore.inputs.features import Feature
from fuzzcore.inputs.images import Fit

#: The shape of one input. None stands for a dimension of any size.
Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Model:
    """A loaded model, with what its source says about its inputs and classes.

    A `Loader` returns a `Model`. The user's flags override `mean`, `std`, `fit`, `classes` and
    `features`.

    fuzzcore also learns three things from the tensors of `module`:

    - A corpus recognises the model by its `state_dict`. A module without visible weights can
      register a digest of its file as a buffer.
    - The model counts as computing in float32 if it has floating-point parameters or buffers, and
      none of them is float64. An empty buffer is enough to declare either precision.
    - A dense or convolutional layer whose weights the loader computed, for example by folding a
      batch norm into them, needs a buffer `folded_sizes` of shape `[output channels]`. It holds the
      sum of the absolute terms of each bias, from which `verify` bounds the rounding error.

    A module that shifts its scores so that its own label leads must not do so for an oracle that
    compares scores. If it has a method `judged_by(classes, scores)`, fuzzcore calls that first,
    with whether any oracle judges each of the two. The method may raise `InputError`.
    """

    #: Maps a float32 batch `[rows, *input_shape]` to scores or values `[rows, outputs]`, or to
    #: labels `[rows]`. It may return them in a tuple or a mapping.
    module: nn.Module
    #: The shape of one input, if the source declares it. None in it stands for a dimension of any
    #: size. An image may have its channels first or last.
    input_shape: Shape | None = None
    #: The file that defines the model. A change to the file counts as a change of code.
    file: Path | None = None
    #: Whether a row's scores are known to depend on that row alone, and not on random numbers, on
    #: state or on the other rows. If not, a failure is run a second time before it is stored.
    repeatable: bool = False
    _: KW_ONLY
    #: Whether the module gives no gradients and shows no layers.
    black_box: bool = False
    #: What to subtract from each channel of an image in 0..1 before `module` gets it.
    mean: Sequence[float] | None = None
    #: What to divide each channel by, after `mean` is subtracted.
    std: Sequence[float] | None = None
    #: Whether the model was surely trained with some normalisation that its source does not give.
    #: It is then refused until the user passes --mean and --std.
    needs_normalisation: bool = False
    #: How image files are resized and cropped for the model.
    fit: Fit = field(default_factory=Fit)
    #: The names of the classes, in the order of the scores.
    classes: Sequence[str] | None = None
    #: The columns of a table that the model takes, if the source gives their bounds.
    features: Sequence[Feature] | None = None
    #: The names of a table's columns in the order that the model takes them, if it knows them.
    columns: Sequence[str] | None = None
    #: The least and the greatest value, if the model takes only whole numbers. `module` still gets
    #: floats, but whole ones: 8-bit data reaches it as levels from 0 to 255.
    integer_range: tuple[int, int] | None = None
    #: The model as its user runs it, if `module` is a conversion. It takes and returns the same as
    #: `module`, and needs no gradients. The two are compared, and findings are confirmed on it.
    #: Messages call it by its attribute `name`, if it has one.
    reference: nn.Module | None = None
    #: The task that the model's source declares, as --task takes it. That flag overrides it.
    task: str | None = None
    #: The head that the model's source declares, as --head takes it. That flag overrides it.
    head: str | None = None
    #: Whether `module` takes blue first, as if the user had passed --bgr.
    bgr: bool = False
    #: The most rows that `module` should get in one call, as with --batch-size.
    batch_size: int | None = None

    @property
    def takes_channels_last(self) -> bool:
        """Whether `input_shape` is that of an image as `[height, width, channels]`."""
        shape = self.input_shape or ()
        return len(shape) == 3 and shape[2] in (1, 3, 4) and shape[0] not in (1, 3, 4)

    def likely_shape(self) -> Shape | None:
        """Return the shape of one input, with an image's channels first.

        Returns:
            The declared `input_shape`, or else the shape that the first layer with weights takes,
            such as `(3, None, None)`. None if neither is known.
        """
        if (shape := self.input_shape) is not None:
            return (shape[2], *shape[:2]) if self.takes_channels_last else shape
        first = next((m for m in self.module.modules() if list(m.parameters(recurse=False))), None)
        if isinstance(first, nn.Conv2d):
            return first.in_channels, None, None
        return (first.in_features,) if isinstance(first, nn.Linear) else None


class Loader(ABC):
    """Base class for plugins that load one form of the MODEL argument, such as a file format.

    Offer an instance through the hook `fuzzcore_loaders`. The last registered loader that accepts
    a source loads it, so a plugin can take over a built-in form. To tell the user something while
    loading, log it to `logging.getLogger("fuzzcore")`.

    Attributes:
        form: How a user writes this form, such as "FILE.onnx". The message for a model that no
            loader accepts lists every form that is not empty.
    """

    form: str

    @abstractmethod
    def accepts(self, source: str) -> bool:
        """Return whether `source` is written in this loader's form.

        Args:
            source: The MODEL argument. If it names a file, the file need not exist.
        """

    @abstractmethod
    def load(self, source: str) -> Model:
        """Load a model.

        Args:
            source: A MODEL argument that this loader accepts.

        Returns:
            The model. fuzzcore moves it to the campaign's device and puts it in eval mode.

        Raises:
            InputError: If the source is missing, damaged or not supported.
        """

    def load_for(self, source: str, weights: Mapping[str, Any]) -> Model:
        """Load a model that is about to get the weights of `--weights`. By default, call `load`.

        Override this method if the weights decide the model's sizes, such as its number of classes.

        Args:
            source: A MODEL argument that this loader accepts.
            weights: The state dict that fuzzcore will load into the module.

        Returns:
            A model whose layers have the sizes of those weights.

        Raises:
            InputError: If the source is missing, damaged or not supported.
        """
        return self.load(source)
