"""The task `embedding` and its oracle: when a vector is wrong, and how near it is to that."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.oracles.label import OfOneTask
from fuzzcore_plugins.tasks.clear_change import DEFAULT_MARGIN, MarginOption
from fuzzcore_plugins.tasks.embedding import identities
from fuzzcore_plugins.tasks.embedding.gallery import (
    Gallery,
    Matches,
    has_direction,
    require_spread,
    unit_vectors,
)

#: The outcomes. The first two are also the goals. None names a seed, since seeds come and go.
_MISMATCHED, _DRIFTED, _WRONG_SEED = range(3)
_KINDS = {_MISMATCHED: "mismatched", _DRIFTED: "drifted"}
#: By default a vector has drifted once it is this share of the spread away from its seed's.
_DRIFT = 0.5
#: The whole way from a seed to a usual failure counts as this many logits.
_LOGITS = 8
#: A distance has no gradient at 0, so the margin for drift is measured from a point that lies this
#: share of the limit beside the seed's vector.
_OFFSET = 1e-5
_FEWEST_SEEDS = 4
#: Fewer seeds than this say too little to refuse a model for its recall.
_FEWEST_FOR_RECALL = 30
#: A model is guessing if it has come less than this share of the way from chance to full recall.
_LEAST_SKILL = 0.1


class Limits(NamedTuple):
    """Where failures begin, as 1 minus a cosine similarity."""

    #: By how much another identity must be nearer than the seed's own.
    lead: float
    #: How far a vector may be from its seed's.
    drift: float


class Embedding(fuzzcore.Task):
    """The model returns a vector, which is looked up among those of the seeds by cosine similarity.

    Labels are identities. Without them, each seed is its own. A mutant is `mismatched` if it is
    clearly nearest to another identity, and has `drifted` if it has clearly left its seed.
    --threshold is the least cosine similarity that it must keep to its seed.

    margin: how much nearer another identity must be, as a share of the usual distance between two.
    """

    oracle, score_name = "embedding", "recall@1"
    claim = "stays near its seed, and is not mistaken for another identity"
    takes_threshold = has_gallery = True

    def __init__(
        self, options: fuzzcore.TaskOptions, *, margin: MarginOption = DEFAULT_MARGIN
    ) -> None:
        super().__init__(options)
        threshold = options.threshold
        if threshold is not None and not (
            isinstance(threshold, float | int) and -1 < threshold < 1
        ):
            raise fuzzcore.InputError(
                "--threshold is the least cosine similarity to the seed, so it must be one number "
                "between -1 and 1."
            )
        if options.classes.are_given:
            raise fuzzcore.InputError(
                "--classes has no meaning for an embedding. Let the labels name the identities."
            )
        self._margin, self._least_similarity = margin, threshold
        self._known: Gallery | None = None

    def read_labels(self, labels: NDArray[Any]) -> NDArray[np.uint8]:
        return identities.encode(labels)

    def decode(self, output: fuzzcore.Output) -> fuzzcore.Decoded:
        vectors = output.scores()
        if vectors.shape[1] < 2:
            raise output.error(
                "returns one number for each input, which is no embedding.",
                "Make it return a vector, or name that output with --output.",
            )
        return fuzzcore.Decoded(vectors)

    def predict(self, decoded: fuzzcore.Decoded) -> Tensor:
        return unit_vectors(decoded.scores)

    def calibrate(
        self, model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds, answer: fuzzcore.Answer
    ) -> None:
        self.class_names = None  # Any that the model's file has are those of another head.

    def align(
        self, model: fuzzcore.ModelProbe, target: fuzzcore.Task, seeds: fuzzcore.Seeds
    ) -> int:
        raise fuzzcore.InputError(
            f"{model.role} cannot be used with --task embedding, since each model's vectors lie in "
            "a space of their own.",
            "Leave it out. To try one model's findings on another, run "
            "`fuzzcore replay CORPUS --model MODEL`.",
        )

    def reference(self, answer: fuzzcore.Answer, labels: Tensor | None) -> Tensor:
        shape = len(answer.scores), identities.LABEL_BYTES
        return answer.scores.new_zeros(shape, dtype=torch.uint8) if labels is None else labels

    def check_seeds(self, model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds) -> Tensor:
        """Refuse a gallery that is too small, and a model that collapses or only guesses."""
        gallery, is_usable = Gallery(seeds), has_direction(seeds.scores)
        gallery.require_size(_FEWEST_SEEDS)
        ids = seeds.some(1024)
        ids = ids[gallery.has_mates[ids]]
        if len(ids) >= _FEWEST_FOR_RECALL and not self.options.force:
            recall, chance = 1 - float(gallery.is_wrong(ids).float().mean()), gallery.chance(ids)
            if recall - chance < _LEAST_SKILL * (1 - chance):
                raise fuzzcore.InputError(
                    f"the nearest other seed has the same identity for only {recall:.1%} of "
                    f"{len(ids):,} seeds (chance is {chance:.1%}).",
                    "Check the labels, the model's weights, and its --mean and --std. If the "
                    "labels are no identities, pass --label none.\n"
                    "To fuzz it as it is, pass --force.",
                )
        return is_usable

    def check_answers(self, scores: Tensor, references: Tensor, labels: Tensor) -> None:
        vectors = unit_vectors(scores[has_direction(scores)]).double()
        require_spread(1 - float(vectors.mean(0).square().sum()))

    @property
    def limits(self) -> Limits:
        """The campaign's limits. They are rounded, so that its claim can state them exactly."""
        spread = self._gallery.spread
        lead, drift = (float(f"{share * spread:.3g}") for share in (self._margin, _DRIFT))
        return Limits(lead, drift if self._least_similarity is None else 1 - self._least_similarity)

    def judge(self, trial: fuzzcore.Trial) -> fuzzcore.Verdict:
        gallery, limits, ids = self._gallery, self.limits, trial.seed_ids
        matches = gallery.matches(trial.predicted, ids)
        mismatch, drift = self._mismatch(matches), _drift(matches.seed, limits)
        is_mismatched, is_wrong = mismatch > 0, gallery.is_wrong(ids)
        severity = mismatch.where(is_mismatched, drift).masked_fill(is_wrong, torch.inf)
        outcome = torch.where(is_mismatched, _MISMATCHED, _DRIFTED).masked_fill(
            is_wrong, _WRONG_SEED
        )
        left = (matches.negative - matches.own + limits.lead) / (
            gallery.negative_distances(ids) + limits.lead
        )
        return fuzzcore.Verdict(
            severity > 0,
            self._has_become_negative(trial, is_mismatched & ~is_wrong, matches.negative_ids),
            outcome,
            severity,
            slack=left.minimum(-drift / _LOGITS),
        )

    def describe(self, outcome: int) -> str:
        if outcome == _WRONG_SEED:
            return "its seed is mistaken for another identity without any change"
        if outcome == _MISMATCHED:
            return "is mistaken for another identity"
        return f"drifts from its seed, to a cosine similarity below {1 - self.limits.drift:.10g}"

    def symptom(self, outcome: int, predicted: Tensor) -> str:
        if outcome != _MISMATCHED:
            return self.describe(outcome)
        match = self._gallery.nearest(predicted[None])
        seed, (identity,) = f"seed {self.setup.seeds.name(int(match))}", self._identities_of(match)
        return f"is mistaken for {f'{identity} ({seed})' if self.setup.seeds.labelled else seed}"

    def explain(
        self, outcome: int | None, seed_label: Tensor, label: Tensor, predicted: Tensor | None
    ) -> fuzzcore.Explanation | None:
        if outcome not in _KINDS or predicted is None:
            return None
        match = int(self._gallery.nearest(predicted[None]))
        return fuzzcore.Explanation(_KINDS[outcome], match=match)

    def labels_to_json(self, labels: NDArray[Any]) -> Sequence[Any]:
        return identities.decode(labels)

    def predictions_to_json(self, predicted: NDArray[Any]) -> Sequence[Any]:
        """Return the identity of the nearest seed, or None for a vector without a direction."""
        vectors = torch.tensor(predicted, device=self.setup.device)
        pairs = zip(
            self._identities_of(self._gallery.nearest(vectors)), has_direction(vectors), strict=True
        )
        return [identity if is_valid else None for identity, is_valid in pairs]

    def row_scores(self, answer: fuzzcore.Answer, labels: Tensor) -> Tensor | None:
        if answer.seed_ids is None:
            return None
        is_right = self._gallery.retrieves(answer.predicted, answer.seed_ids)
        return (is_right & has_direction(answer.predicted)).float()

    @property
    def goal_count(self) -> int:
        return len(_KINDS)

    def margins(self, trial: fuzzcore.Trial, goals: Tensor) -> Tensor:
        # The search takes this unit for a logit, though the scale of a vector means nothing.
        return self._logits(trial, goals) * self.setup.seeds.logit_unit

    def finding_margin(
        self, examples: fuzzcore.Trial, outcomes: Tensor
    ) -> fuzzcore.FindingMargin | None:
        if outcomes.max() >= self.goal_count:
            return None
        goals = outcomes.clamp(min=0)[:, None]
        return fuzzcore.FindingMargin(
            lambda trial, findings: self._logits(trial, goals[findings])[:, 0], is_exact=True
        )

    @property
    def _gallery(self) -> Gallery:
        """The gallery of the campaign's seeds, which `add` and a new model replace."""
        if self._known is None or self._known.seeds is not self.setup.seeds:
            self._known = Gallery(self.setup.seeds)
        return self._known

    def _logits(self, trial: fuzzcore.Trial, goals: Tensor) -> Tensor:
        """Return how clearly each row has a goal's outcome. A mismatch does not count as drift."""
        gallery, limits, vectors = self._gallery, self.limits, unit_vectors(trial.scores)
        mismatch = self._mismatch(gallery.matches(vectors, trial.seed_ids))
        aside = unit_vectors(torch.arange(1, vectors.shape[1] + 1).to(vectors).sin()[None])
        change = vectors - gallery.vectors[trial.seed_ids] + _OFFSET * limits.drift**0.5 * aside
        drift = _drift(change.square().sum(1) / 2, limits)
        return torch.stack([mismatch, drift.minimum(-mismatch)], 1).gather(1, goals)

    def _mismatch(self, matches: Matches) -> Tensor:
        """Return `[rows]` margins, above 0 where another identity is clearly the nearest."""
        return (matches.own - matches.negative - self.limits.lead) * (
            _LOGITS / self._gallery.spread
        )

    def _has_become_negative(
        self, trial: fuzzcore.Trial, chosen: Tensor, negative_ids: Tensor
    ) -> Tensor:
        """Return which of the `chosen` inputs are as near to their negative's as to their seed's.

        Such an input may really have the negative's identity, as the oracle `adjacency` argues.
        """
        is_near = torch.zeros_like(chosen)
        if trial.region == "ball" and chosen.any():
            negatives = self.setup.seeds.inputs(negative_ids[chosen])
            distances = self.setup.ball.distances(trial.inputs[chosen], negatives)
            is_near[chosen] = distances <= trial.distances[chosen]
        return is_near

    def _identities_of(self, seed_ids: Tensor) -> Sequence[Any]:
        """Return the labels of these seeds or, without labels, their names."""
        seeds = self.setup.seeds
        if seeds.labelled:
            return identities.decode(seeds.labels[seed_ids].cpu().numpy())
        return list(map(seeds.name, seed_ids.tolist()))


def _drift(distances: Tensor, limits: Limits) -> Tensor:
    """Return margins for distances from the seed. The root makes them grow evenly with a change."""
    return _LOGITS * ((distances / limits.drift).sqrt() - 1)


class KeepsIdentity(OfOneTask):
    """Fail a vector that is clearly nearest to another identity, or has clearly left its seed."""

    task = "embedding"

    def __init__(self, setup: fuzzcore.Setup) -> None:
        super().__init__(setup)
        task = setup.task_plugin
        assert isinstance(task, Embedding)
        lead, drift = task.limits
        negative = "another identity than to its own" if setup.seeds.labelled else "another seed"
        self.claim = (
            f"keeps a cosine similarity of at least {1 - drift:.10g} to its seed, and is not more "
            f"similar to {negative} by over {lead:g}"
        )
