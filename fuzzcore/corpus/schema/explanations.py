"""What a task says about a finding, as it is stored: its kind, and boxes or masks to draw.

Reports and exports read these, so they need neither the task's plugin nor torch.
"""

import base64
import zlib
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat

from fuzzcore.corpus.storage.records import CorruptRecord, expect, stored_as, stored_dataclass

Corners = Annotated[list[FiniteFloat], Field(min_length=4, max_length=4)]
#: "tested": an object that the model must find. "untested": a true object that it need not find,
#: because it misses it on the seed, or because part of it is hidden. "crowd" and "difficult": as
#: the labels say. "found": an answer of the model.
BoxRole = Literal["tested", "untested", "crowd", "difficult", "found"]
_MASK_TYPE = np.dtype("<i2")


@stored_dataclass(frozen=True, slots=True)
class Box:
    """A box on an image."""

    #: x1, y1, x2, y2, in the pixels of the model's input.
    corners: Corners = stored_as("corners")
    #: The number of its class.
    label: int = stored_as("label")
    #: "tested", "untested", "crowd" or "difficult" for a label, and "found" for an answer.
    role: BoxRole = stored_as("role")
    #: The model's score, for a box that it has found.
    score: FiniteFloat | None = stored_as("score", default=None)
    #: Whether the finding is about this box.
    is_subject: bool = stored_as("is_subject", default=False)


@stored_dataclass(frozen=True, slots=True)
class Overlay:
    """What to draw on one image: boxes, a mask, or both."""

    #: The boxes, of labels or of answers.
    boxes: list[Box] = stored_as("boxes", default_factory=list)
    #: A compressed mask. `of_mask` makes it, and `read_mask` reads it.
    mask: str | None = stored_as("mask", default=None)

    @classmethod
    def of_mask(cls, classes: NDArray[Any]) -> Self:
        """Return the overlay of a mask.

        Args:
            classes: `[height, width]`: each pixel's class number, or -1 where it has none.
        """
        data = zlib.compress(classes.astype(_MASK_TYPE).tobytes())
        return cls(mask=base64.b64encode(data).decode())

    def read_mask(self, shape: Sequence[int]) -> NDArray[np.int16] | None:
        """Return the `[height, width]` classes that `of_mask` was given, or None without a mask.

        Args:
            shape: The height and width of the model's input.
        """
        if self.mask is None:
            return None
        try:
            size = shape[0] * shape[1] * _MASK_TYPE.itemsize
            # The limit keeps a wrong mask from filling the memory, and still shows that it is long.
            stream = zlib.decompressobj()
            data = stream.decompress(base64.b64decode(self.mask), size + 1)
            expect(stream.eof)
            return np.frombuffer(data, _MASK_TYPE).reshape(shape).astype(np.int16)
        except (ValueError, zlib.error) as error:
            raise CorruptRecord("a finding's mask cannot be read") from error


@stored_dataclass(frozen=True, slots=True)
class Explanation:
    """What `Task.explain` returns for one finding."""

    #: One word for the way in which the model fails, such as "vanished".
    kind: str = stored_as("kind", default="")
    #: The number of the class that the finding is about.
    subject: int | None = stored_as("subject", default=None)
    #: Where the failure is in the mutant: x1, y1, x2, y2.
    box: Corners | None = stored_as("box", default=None)
    #: The seed's labels.
    seed: Overlay | None = stored_as("seed", default=None)
    #: All of the mutant's labels, also those that are not tested. An export writes them.
    expected: Overlay | None = stored_as("expected", default=None)
    #: The model's answer for the mutant.
    predicted: Overlay | None = stored_as("predicted", default=None)
    #: In a task with a gallery: the id of the seed that the answer matches best. If it is given,
    #: the finding still counts when other seeds are dropped.
    match: int | None = stored_as("match", default=None)
    #: A mask of the pixels that the subject has lost or gained, with -1 elsewhere. Without it, a
    #: report marks all of the subject's wrong pixels in `box`, also those that are not tested.
    area: Overlay | None = stored_as("area", default=None)

    @property
    def overlays(self) -> tuple[Overlay | None, Overlay | None, Overlay | None]:
        """`seed`, `expected` and `predicted`."""
        return self.seed, self.expected, self.predicted

    def check(self) -> None:
        """Raise ValueError unless each box has four numbers, which a quick listing cannot check."""
        boxes = (box for overlay in filter(None, self.overlays) for box in overlay.boxes)
        expect(all(len(box.corners) == 4 for box in boxes))
        expect(self.box is None or len(self.box) == 4)

    def fits(self, shape: Sequence[int]) -> bool:
        """Return whether each mask can be read, and has the size of an input of this shape."""
        try:
            for overlay in filter(None, (*self.overlays, self.area)):
                if overlay.mask is not None and len(shape) != 3:
                    return False
                overlay.read_mask(shape[1:])
        except CorruptRecord:
            return False
        return True
