"""Writing the masks of exported images as PNG files, with the values of the user's own masks."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fuzzcore.corpus.schema.explanations import Overlay
from fuzzcore.corpus.schema.header import Header
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.exports import LABELS
from fuzzcore.inputs.frame import Frame

_LARGEST_BYTE, _LARGEST_VALUE = 2**8 - 1, 2**16 - 1


def write_masks(
    folder: Path,
    header: Header,
    images: Mapping[str, Overlay],
    frames: Mapping[str, Frame],
    has_pasted: bool,
) -> None:
    """Write a mask for each image.

    Args:
        folder: The export.
        header: The corpus's header.
        images: The labels for each file in the export's folder of images, by the file's name.
        frames: Where the model's input lies in each file. The border around it has no class.
        has_pasted: Whether some pixels without a class show an object, and so are no background.
    """
    form, (height, width) = header.task.label_form, header.space["shape"][1:]

    def classes_of(name: str) -> NDArray[np.int16]:
        frame, overlay = frames[name], images[name]
        classes = np.full((frame.height, frame.width), -1, np.int16)
        if (mask := overlay.read_mask((height, width))) is not None:
            classes[frame.top :, frame.left :][:height, :width] = mask[
                : frame.height, : frame.width
            ]
        return classes

    ranges = [(int(each.min()), int(each.max())) for each in map(classes_of, images)]
    values = list(form.get("values") or ())
    values += range(len(values), max(high for _, high in ranges) + 1)
    gap = (
        _gap_value(values, form.get("ignore"), has_pasted)
        if min(low for low, _ in ranges) < 0
        else 0
    )
    # The last entry is for the class -1. The user's masks may have no value for some classes.
    table = np.array([gap if value is None else value for value in (*values, None)])
    if table.min() < 0 or table.max() > _LARGEST_VALUE:
        raise InputError(
            f"the masks have values from {table.min()} to {table.max()}, which no PNG holds.",
            "Export to an .npz file.",
        )
    table = table.astype(np.uint8 if table.max() <= _LARGEST_BYTE else np.uint16)
    (masks := folder / LABELS["masks"]).mkdir()
    for name in images:
        mask = Image.fromarray(table[classes_of(name)])
        if mask.mode == "L" and (palette := form.get("palette")):
            # With a shorter palette, Pillow would write fewer bits than the values may need.
            mask.putpalette([*palette, *[_LARGEST_BYTE] * (3 * 256 - len(palette))])
        mask.save((masks / name).with_suffix(".png"))


def _gap_value(values: Sequence[int | None], ignored: int | None, hides_objects: bool) -> int:
    """Return the value for pixels without a class, and tell the user of it."""
    if ignored is None and list(values) == [0, _LARGEST_BYTE] and not hides_objects:
        # Training would take any third value in a black and white mask for a part of the object.
        log.info("pixels without a class, such as padding, are black in the masks.")
        return 0
    value, flag = ignored, ""
    if value is None or not 0 <= value <= _LARGEST_VALUE:
        largest = _LARGEST_BYTE if len(values) <= _LARGEST_BYTE else _LARGEST_VALUE
        value = next(each for each in range(largest, -1, -1) if each not in values)
        flag = f", and pass --ignore {value} to use the export as seeds"
    log.info(
        f"pixels without a class, such as padding, have the value {value} in the masks. "
        f"Ignore it in training{flag}."
    )
    return value
