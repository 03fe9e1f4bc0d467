"""The seeds' vectors, and the search for those that are nearest to another vector.

A *distance* here is 1 minus the cosine similarity. A *negative* is a seed of another identity.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.tasks.embedding import identities

#: Stands for the distance to a seed that does not exist. No real one is above 2.
_NONE = 8.0
#: A model whose spread is below this has collapsed, since rounding would decide its matches.
_LEAST_SPREAD = 1e-4
#: Two vectors are the same if their distance is below this share of the spread.
_SAME_VECTOR = 1e-6
#: Unlabelled seeds are near-duplicates if their vectors are within this share of the spread, or
#: their inputs within this share of the usual distance between inputs.
_DUPLICATE_VECTOR, _DUPLICATE_INPUT = 0.25, 0.1
#: The spread is measured on at most this many seeds, and inputs are compared on this many values.
_SEEDS_FOR_SPREAD, _VALUES_COMPARED = 1024, 512
#: The most values in a temporary tensor.
_BLOCK_VALUES = 2**22
_SMALL_HINT = (
    "The seeds are the gallery in which an input is looked up. Give more seeds that differ. "
    "If they do differ, check the model's weights, --mean and --std."
)


class Matches(NamedTuple):
    """The `[rows]` distances from some vectors to three seeds each. They have gradients."""

    #: To the row's own seed.
    seed: Tensor
    #: To the nearest seed of its identity, which may be its own seed.
    own: Tensor
    #: To the nearest negative, and that negative's id.
    negative: Tensor
    negative_ids: Tensor


def unit_vectors(vectors: Tensor) -> Tensor:
    """Return `[rows, width]` vectors with the length 1. A vector of zeros stays as it is."""
    largest = vectors.detach().abs().amax(1, keepdim=True)  # Its square could overflow.
    return torch.nn.functional.normalize(vectors / largest.where(largest > 0, 1))


def has_direction(vectors: Tensor) -> Tensor:
    """Return `[rows]` bool: the vectors that are finite, and not all zeros."""
    return vectors.isfinite().all(1) & vectors.any(1)


def require_spread(spread: float) -> None:
    """Raise `InputError` if a model's usual distance between seeds shows that it has collapsed."""
    if not spread >= _LEAST_SPREAD:
        raise fuzzcore.InputError(
            "the model gives most seeds nearly the same vector, so it tells nothing apart.",
            "Check that its weights are loaded, and its --mean and --std.",
        )


class Gallery:
    """The seeds that are not dropped, with the model's vectors for them.

    A seed that is skipped stays in the gallery. The constructor raises `InputError` if the seeds
    have no spread.
    """

    def __init__(self, seeds: fuzzcore.Seeds) -> None:
        self.seeds, device, first = seeds, seeds.scores.device, len(seeds.original)
        self._is_valid = has_direction(seeds.scores)
        self._is_member = (
            self._is_valid if seeds.dropped is None else self._is_valid & ~seeds.dropped
        )
        self.vectors = unit_vectors(seeds.scores.where(self._is_valid[:, None], 0))
        # Near their mean, a matrix product tells close vectors apart despite rounding.
        self._centre = self.vectors[:first].mean(0)
        self._points = self.vectors - self._centre
        self._lengths = self._points.square().sum(1)
        self._identities = torch.arange(len(seeds), device=device)
        if seeds.labelled:
            numbers = identities.numbers(seeds.labels.cpu().numpy())
            self._identities = torch.from_numpy(numbers).to(device)
        sizes = self._identities[self._is_member].bincount(minlength=len(seeds))
        #: `[seeds]` bool: whether the gallery has another seed with the same label.
        self.has_mates = sizes[self._identities] > self._is_member.long()
        self._sketches = _sketches(seeds)
        #: The median distance to a negative. It comes from the campaign's first seeds, dropped
        #: or not, so that it never moves.
        self.spread = self._measure_spread()
        # What follows takes a pass over the gallery for each seed, so `_study` does it on demand.
        self._is_studied = torch.zeros_like(self._is_valid)
        self._is_wrong, self._has_copies = (torch.zeros_like(self._is_valid) for _ in range(2))
        self._negative_distances = torch.zeros_like(self._lengths)

    def require_size(self, least: int) -> None:
        """Raise `InputError` unless it has two identities, and `least` seeds that differ."""
        left, count = self._is_member.clone(), 0
        if self.seeds.labelled:
            count = int(left.sum())
            if len(self._identities[left].unique()) == 1:
                raise fuzzcore.InputError(
                    "all seeds have one identity, so none could be mistaken for another.",
                    "Add seeds of other identities, or pass --label none.",
                )
        while count < least and left.any() and not self.seeds.labelled:
            seed = left.nonzero()[0]
            self._study(seed)
            left, count = left & ~self._are_own(seed)[0], count + 1
        if count < least:
            what = "seeds" if self.seeds.labelled else "seeds that are not near-duplicates"
            raise fuzzcore.InputError(
                f"the gallery is too small: it needs {least} {what}, and has {count}.", _SMALL_HINT
            )

    def matches(self, vectors: Tensor, seed_ids: Tensor) -> Matches:
        """Look up `[rows, width]` unit vectors, each of a mutant of one of these seeds."""
        self._study(seed_ids)
        found = []
        for part, ids in zip(self._blocks(vectors), self._blocks(seed_ids), strict=True):
            distances = self._to_members(part)
            found.append(_nearest_on_each_side(distances, self._are_own(ids)))
        own_ids, negative_ids, has_negative = map(torch.cat, zip(*found, strict=True))
        seed, own, negative = (
            self._exact(vectors, ids) for ids in (seed_ids, own_ids, negative_ids)
        )
        return Matches(seed, own.minimum(seed), negative.where(has_negative, _NONE), negative_ids)

    def nearest(self, vectors: Tensor) -> Tensor:
        """Return the `[rows]` ids of the seeds that are nearest to some unit vectors."""
        return torch.cat([self._to_members(part).argmin(1) for part in self._blocks(vectors)])

    def retrieves(self, vectors: Tensor, seed_ids: Tensor) -> Tensor:
        """Return `[rows]` bool: whether the nearest seed has the identity of the row's seed.

        That seed itself is left out if another has its label, as is usual for recall@1.
        """
        self._study(seed_ids)
        parts = zip(self._blocks(vectors), self._blocks(seed_ids), strict=True)
        is_right = torch.cat([self._retrieves(self._to_members(part), ids) for part, ids in parts])
        return is_right & (self.has_mates[seed_ids] | ~self._is_wrong[seed_ids])

    def is_wrong(self, seed_ids: Tensor) -> Tensor:
        """Return `[rows]` bool: the seeds that the model gets wrong without any change.

        Either no other seed is nearer than a negative is, although another has the same label, or
        the model gives a different input the very same vector.
        """
        self._study(seed_ids)
        return self._is_wrong[seed_ids]

    def negative_distances(self, seed_ids: Tensor) -> Tensor:
        """Return the `[rows]` distances from these seeds to their nearest negatives."""
        self._study(seed_ids)
        return self._negative_distances[seed_ids]

    def chance(self, seed_ids: Tensor) -> float:
        """Return how often a random other seed has the label of one of these."""
        sizes = self._identities[self._is_member].bincount(minlength=len(self.seeds))
        return float((sizes[self._identities[seed_ids]] - 1).float().mean() / (sizes.sum() - 1))

    def _measure_spread(self) -> float:
        ids = self.seeds.original.some(_SEEDS_FOR_SPREAD)
        ids = ids[self._is_valid[ids]]
        are_negatives = self._identities[ids, None] != self._identities[ids]
        if not self.seeds.labelled:
            are_negatives &= ~self._are_copies(ids, ids)
        if not are_negatives.any():
            if len(ids) < len(self.seeds.original) / 2:
                require_spread(0)
            raise fuzzcore.InputError(
                "the gallery is too small: no two seeds have different identities.",
                "The seeds are the gallery in which an input is looked up. Give more seeds that "
                "differ or, if they all have one label, pass --label none.",
            )
        points = self._points[ids].double()
        spread = float(torch.cdist(points, points)[are_negatives].median() ** 2 / 2)
        require_spread(spread)
        return spread

    def _study(self, seed_ids: Tensor) -> None:
        """Work out what depends only on the seed, for those of these seeds that are new."""
        new = seed_ids[~self._is_studied[seed_ids]].unique()
        for ids in self._blocks(new) if len(new) else ():
            distances, rows = self._to_members(self.vectors[ids]), torch.arange(len(ids))
            # A seed may share its vector with those of its identity, and with its own copies.
            may_share = self._identities[ids, None] == self._identities
            if not self.seeds.labelled:
                may_share |= self._are_copies(ids, slice(None))
                self._has_copies[ids] = may_share.sum(1) > 1
            _, nearest, has_other = _nearest_on_each_side(distances, may_share)
            is_same = self._exact(self.vectors[ids], nearest) < _SAME_VECTOR * self.spread
            self._is_wrong[ids] = (is_same & has_other) | ~self._is_valid[ids]
            self._negative_distances[ids] = distances.masked_fill(self._are_own(ids), _NONE).amin(1)
            distances[rows, ids] = 0  # A seed that is dropped still matches itself.
            self._is_wrong[ids] |= ~self._retrieves(distances, ids)
            self._is_studied[ids] = True

    def _retrieves(self, distances: Tensor, seed_ids: Tensor) -> Tensor:
        (rows,) = self.has_mates[seed_ids].nonzero(as_tuple=True)
        distances[rows, seed_ids[rows]] = _NONE
        are_own = self._are_own(seed_ids)
        own, negative = (
            distances.masked_fill(~side, _NONE).amin(1) for side in (are_own, ~are_own)
        )
        return own < negative

    def _are_own(self, seed_ids: Tensor) -> Tensor:
        """Return `[rows, seeds]` bool: which seeds have the identity of each of these."""
        if self.seeds.labelled:
            return self._identities[seed_ids, None] == self._identities
        ids, places = seed_ids.unique(return_inverse=True)
        are_own = self._to_members(self.vectors[ids]) < _DUPLICATE_VECTOR * self.spread
        are_own.scatter_(1, ids[:, None], True)
        if len(rows := self._has_copies[ids].nonzero()[:, 0]):
            are_own[rows] |= self._are_copies(ids[rows], slice(None))
        return are_own[places]

    def _are_copies(self, seed_ids: Tensor, others: Tensor | slice) -> Tensor:
        """Return `[rows, others]` bool: the pairs of seeds whose inputs are nearly the same."""
        return torch.cdist(self._sketches[seed_ids], self._sketches[others]) <= _DUPLICATE_INPUT

    def _to_members(self, vectors: Tensor) -> Tensor:
        """Return `[rows, seeds]` distances without gradients. They are `_NONE` for non-members."""
        points = vectors.detach().nan_to_num() - self._centre
        squares = torch.addmm(self._lengths, points, self._points.T, alpha=-2)
        squares += points.square().sum(1, keepdim=True)
        return squares.div_(2).masked_fill_(~self._is_member, _NONE)

    def _exact(self, vectors: Tensor, seed_ids: Tensor) -> Tensor:
        """Return each vector's distance to one seed. That of a vector of zeros is 1."""
        return ((vectors - self.vectors[seed_ids]).square().sum(1) + ~vectors.any(1)) / 2

    def _blocks(self, rows: Tensor) -> tuple[Tensor, ...]:
        return tuple(rows.split(max(1, _BLOCK_VALUES // len(self.seeds))))


def _nearest_on_each_side(distances: Tensor, are_own: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the ids of each row's nearest own and other seed, and whether it has another."""
    least, others = distances.masked_fill(are_own, _NONE).min(1)
    return distances.masked_fill(~are_own, 2 * _NONE).argmin(1), others, least < _NONE


def _sketches(seeds: fuzzcore.Seeds) -> Tensor:
    """Return some values of each input, scaled so that two seeds are usually about 1 apart."""
    inputs, first = seeds.compact.flatten(1), len(seeds.original)
    columns = torch.randperm(
        inputs.shape[1], generator=torch.Generator().manual_seed(0), device="cpu"
    )
    values = inputs[:, columns[:_VALUES_COMPARED].to(inputs.device)].float()
    values = values - values[:first].mean(0)
    if seeds.compact.ndim == 2:  # The columns of a table may have different units.
        deviations = values[:first].square().mean(0).sqrt()
        values /= deviations.where(deviations > 0, 1)
    usual = (2 * values[:first].square().sum(1).mean()).sqrt()
    return values / usual.where(usual > 0, 1)
