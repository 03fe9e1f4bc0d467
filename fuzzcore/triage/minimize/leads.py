"""How firmly an input has a finding's outcome, as a smooth number. It only steers a search."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fuzzcore.corpus.findings import Entry
from fuzzcore.quality.confidence import are_probabilities

_LEAST_SHARE = 1e-30


class Leads:
    def __init__(self, entries: Sequence[Entry], scores: Tensor, units: Sequence[float]) -> None:
        """`scores` are the examples' own: `[rows, models, outputs]`. Each model has a unit."""
        self._outcomes = torch.tensor([entry.outcome for entry in entries], device=scores.device)
        self._classes = scores.argmax(2, keepdim=True)
        self._are_shares = [are_probabilities(own.cpu().numpy()) for own in scores.unbind(1)]
        self._units = units
        outputs = scores.shape[2]
        #: Whether every outcome is a class. Otherwise it is taken for an output's direction.
        self.are_classes = all(e.outcome % outputs in (e.predicted, *e.against) for e in entries)

    def __call__(self, scores: Tensor, rows: Tensor) -> Tensor:
        if self.are_classes:
            return self._margins(scores, rows)
        values = scores[:, 1:] - scores[:, :1] if scores.shape[1] > 1 else scores
        outcomes, values = self._outcomes[rows], values.flatten(1)
        chosen = values.gather(1, (outcomes // 2 % values.shape[1])[:, None]).squeeze(1)
        return chosen * (2 * (outcomes % 2) - 1)

    def _margins(self, scores: Tensor, rows: Tensor) -> Tensor:
        """Every model is to keep its answer. Margins do not depend on the scale of its scores."""
        columns = zip(scores.unbind(1), self._are_shares, self._units, strict=True)
        logits = torch.stack(
            [s.clamp(min=_LEAST_SHARE).log() if log else s / unit for s, log, unit in columns], 1
        )
        classes = self._classes[rows]
        others = logits.scatter(2, classes, -torch.inf).amax(2)
        return (logits.gather(2, classes).squeeze(2) - others).amin(1)
