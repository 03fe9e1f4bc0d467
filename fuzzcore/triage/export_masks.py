"""Writing the masks of exported images as PNG files, with the values of the user's own masks."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from fuzzcore.corpus.schema.explanations import Overlay
from fuzzcore.corpus.schema.header import Header
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.exports import LABELS
from fuzzcore.inputs.frame import Frame

_LARGEST_BYTE, _LARGEST_VALUE = 2**8 - 1, 2**16 - 1


def write_masks(folder: Path, header: Header, images: Mapping[str, Overlay], frame: Frame) -> None:
    """Write a mask for each image.

    Args:
        folder: The export.
        header: The corpus's header.
        images: The labels for each file in the export's folder of images, by the file's name.
        frame: Where the model's input lies in each file. The border around it has no class.
    """
    form, (height, width) = header.task.label_form, header.space["shape"][1:]

    def classes_of(overlay: Overlay) -> np.ndarray:
        classes = np.full((frame.height, frame.width), -1, np.int16)
        classes[frame.top :, frame.left :][:height, :width] = overlay.read_mask((height, width))
        return classes

    ranges = [(int(each.min()), int(each.max())) for each in map(classes_of, images.values())]
    values = list(form.get("values") or ())
    values += range(len(values), max(high for _, high in ranges) + 1)
    has_gaps = min(low for low, _ in ranges) < 0
    # The last entry is for the class -1.
    table = np.array([*values, _ignored_value(values, form.get("ignore")) if has_gaps else 0])
    if table.min() < 0 or table.max() > _LARGEST_VALUE:
        raise InputError(
            f"the masks have values from {table.min()} to {table.max()}, which no PNG holds.",
            "Export to an .npz file.",
        )
    table = table.astype(np.uint8 if table.max() <= _LARGEST_BYTE else np.uint16)
    (masks := folder / LABELS["masks"]).mkdir()
    for name, overlay in images.items():
        mask = Image.fromarray(table[classes_of(overlay)])
        if mask.mode == "L" and (palette := form.get("palette")):
            # With a shorter palette, Pillow would write fewer bits than the values may need.
            mask.putpalette([*palette, *[_LARGEST_BYTE] * (3 * 256 - len(palette))])
        mask.save((masks / name).with_suffix(".png"))


def _ignored_value(values: list[int], own: int | None) -> int:
    """Return the value for pixels without a class: the user's own, if a PNG can hold it."""
    if own is not None and 0 <= own <= _LARGEST_VALUE:
        return own
    largest = _LARGEST_BYTE if len(values) <= _LARGEST_BYTE else _LARGEST_VALUE
    value = max(set(range(largest + 1)) - set(values))
    log.info(
        f"pixels without a class, such as padding, have the value {value} in the masks. "
        f"Ignore it in training, and pass --ignore {value} to use them as seeds."
    )
    return value
