"""Deciding whether the first axis of a file's input is a batch, or a part of one image or vector.

A shape such as `[3, 32, 32]` can be either, so the file is run on random values.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import fuzzcore
from fuzzcore_plugins.loaders.batches import are_close, random_inputs
from fuzzcore_plugins.loaders.onnx.inputs import Input
from fuzzcore_plugins.loaders.onnx.runtime import open_reference

_CHANNELS = (1, 3, 4)


def settle_batch_axis(source: Input, path: Path) -> Input:
    """Return `source` as it is if its first axis is a batch, and otherwise without a batch axis.

    Raises:
        InputError: If the file fits both readings.
    """
    if not may_lack_batch_axis(source):
        return source
    whole = source.without_batch_axis()
    inputs = random_inputs(1, whole.trial_shape)[0].numpy()
    if source.integer_range:
        inputs = inputs * min(255, source.integer_range[1])
    try:
        session = open_reference(path)[0]
        outputs = session.run(None, source.feed(inputs))
        rolled = session.run(None, source.feed(np.roll(inputs, 1, 0)))
    except Exception:  # The cause is reported when the file is loaded, or run on the seeds.
        return source
    if not all(isinstance(each, np.ndarray) and each.dtype.kind in "biuf" for each in outputs):
        return source  # These are a classifier's names or maps, which it gives for each row.
    rows = len(inputs)
    has_single_values = all(output.size == rows for output in outputs)
    if all(_follows_rows(*pair, rows) for pair in zip(outputs, rolled, strict=True)):
        if has_single_values and _is_image(whole.shape):
            raise fuzzcore.InputError(
                f"{path} takes the shape {list(whole.trial_shape)}, and returns {rows} values. "
                f"That may be one image with {rows} scores, or a batch with a value for each row.",
                "Export it with a batch axis of any size, such as with dynamic_shapes in torch.",
            )
        return source
    # A file can also mix the rows of its batch. It then still has several scores for each row.
    mixes_rows = all(o.shape[:1] == (rows,) and o.size > rows for o in outputs)
    return source if mixes_rows else whole


def may_lack_batch_axis(source: Input) -> bool:
    """Return whether the first axis may not be a batch. A size of 1 is right in both readings."""
    if not source.has_batch_axis or source.columns or len(source.shape) not in (1, 2):
        return False
    if source.batch is None:  # Only an image with its channels last can start with a free size.
        return len(source.shape) == 2 and source.shape[0] is None and source.shape[1] in _CHANNELS
    return source.batch > 1


def _is_image(shape: tuple[int | None, ...]) -> bool:
    """Return whether a shape looks like `[channels, height, width]`."""
    return len(shape) == 3 and shape[0] in _CHANNELS and all((s or 5) > 4 for s in shape[1:])


def _follows_rows(output: NDArray[Any], rolled: NDArray[Any], rows: int) -> bool:
    """Return whether rolling the input along its first axis has rolled the output's rows too."""
    if output.shape != rolled.shape or output.size % rows:
        return False
    before, after = (torch.from_numpy(each.astype(np.float32)) for each in (output, rolled))
    return are_close(after.reshape(rows, -1), before.reshape(rows, -1).roll(1, 0))
