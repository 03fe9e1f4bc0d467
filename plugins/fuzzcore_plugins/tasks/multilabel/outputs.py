"""Reading a tagger's output: its form, and whether it holds logits or probabilities."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.tasks.class_reading import extreme_outputs, lie_in_unit_range

Scale = Literal["logits", "probabilities"]
#: This many outputs in 0..1, on both sides of 0.5, are no logits by chance.
_ENOUGH_VALUES = 32
#: Larger outputs that are never negative may be percentages or 8-bit levels.
_MOST_LEVEL = 256


def tag_scores(output: fuzzcore.Output) -> Tensor:
    """Return `[rows, tags]`. scikit-learn may give a list with "no" and "yes" for each tag."""
    parts = output.value
    is_list = isinstance(parts, list) and len(parts) > 1 and output.key is None
    if not (is_list and all(_are_shares(part, output.rows) for part in parts)):
        return output.scores()
    for tag, part in enumerate(parts):
        if part.shape[1] != 2:
            raise output.error(
                f"knows {part.shape[1]} classes for its output {tag}, where a tag has 2.",
                "Fit it on rows with and without each tag, or name its `predict` as the model.",
            )
    return torch.from_numpy(np.stack([part[:, 1] for part in parts], 1).astype(np.float32))


def _are_shares(part: object, rows: int) -> bool:
    if not (isinstance(part, np.ndarray) and part.ndim == 2 and len(part) == rows):
        return False
    return not (abs(part.sum(1) - 1) > 1e-2).any()  # A row with NaN is left to the oracle.


def require_probabilities(model: fuzzcore.ModelProbe, scores: Tensor) -> None:
    if not lie_in_unit_range(values := scores[scores.isfinite()]):
        raise fuzzcore.InputError(
            f"the outputs of {model.role} run from {values.min():.3g} to {values.max():.3g}, so "
            "they are no probabilities.",
            "Scale them to 0..1. If they are logits, pass --task multilabel:returns=logits.",
        )


def scale_of(model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds, scores: Tensor) -> Scale:
    """Decide from the seeds' scores what they are. If those leave it open, run other inputs."""
    values = scores[scores.isfinite()]
    if not len(values):
        return "logits"
    is_plain = len(values) >= _ENOUGH_VALUES and values.min() < 0.5 < values.max()
    if values.min() < -1e-3 or (is_plain and lie_in_unit_range(values)):
        return "probabilities" if lie_in_unit_range(values) else "logits"
    values = torch.cat([values, extreme_outputs(model, seeds).to(values)])
    if lie_in_unit_range(values):
        return "probabilities"
    if values.min() >= 0 and values.max() <= _MOST_LEVEL:
        raise fuzzcore.InputError(
            f"the outputs of {model.role} run from {values.min():.3g} to {values.max():.3g}, so "
            "they are no probabilities, and as logits they would give every input every tag.",
            "Scale them to 0..1. If they are logits, pass --task multilabel:returns=logits.",
        )
    return "logits"
