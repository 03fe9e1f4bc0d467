"""Refusing a model of --against or --surrogate that lacks the target's normalisation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fuzzcore.campaign.others import Other, Others
from fuzzcore.errors import InputError, ModelError
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.target.target import Target

_MOST_SEEDS = 64
#: Smaller differences, as a share of the target's scores, may be rounding.
_NOISE = 1e-4
#: A correlation of fewer independent values than this may be chance.
_FEWEST_VALUES = 8
#: Four coin tosses all fall one way once in 16 times.
_FEWEST_SEEDS_GAINED = 4


class _Disagreement(NamedTuple):
    """How far a model's answers for the seeds are from the target's."""

    #: The mean difference of the scores, as a share of the target's.
    difference: float
    #: 1 minus their correlation, which does not depend on the scale of either model.
    angle: float = 0.0
    #: The seeds that get another class.
    seeds: int = 0


def check_normalisation(target: Target, others: Others, seeds: Seeds) -> None:
    """Raise InputError for a model that agrees much better under the target's mean and std."""
    if target.feed.normalisation == (None, None):
        return
    for flag, models in (("against", target.rivals), ("surrogate", target.surrogates)):
        for model, other in zip(models, others[flag], strict=True):
            is_chosen = other.facts.options.keys() & {"mean", "std"}
            if not is_chosen and _lacks_normalisation(model, target, seeds):
                raise _refusal(flag, other, model, target)


def _lacks_normalisation(model: Target, target: Target, seeds: Seeds) -> bool:
    own, ids = model.feed.normalisation, seeds.some(_MOST_SEEDS)
    ids = ids[~seeds.scores[ids].isnan().any(1)]
    if own == target.feed.normalisation or not len(ids):
        return False
    plain = model(seeds.inputs(ids))
    model.feed.normalise(*target.feed.normalisation)
    try:
        normalised = model(seeds.inputs(ids))
    except ModelError:  # it does not take normalised inputs
        return False
    finally:
        model.feed.normalise(*own)
        model.take_queries()
    wanted, is_classifier = seeds.scores[ids], seeds.task == "classification"
    before, after = (_disagreement(got, wanted, is_classifier) for got in (plain, normalised))
    if not is_classifier:
        return before.difference > max(_NOISE, 2 * after.difference)
    if before.seeds >= max(2 * after.seeds, after.seeds + _FEWEST_SEEDS_GAINED):
        return True
    if after.seeds > before.seeds or model.gives_labels or target.gives_labels:
        # One-hot scores say no more than the classes do.
        return before.seeds > after.seeds == 0 and len(ids) >= _FEWEST_VALUES
    # The scores of two classifiers may differ in scale, so their difference must fall further.
    return before.difference > max(_NOISE, 10 * after.difference) or (
        wanted.numel() - len(wanted) >= _FEWEST_VALUES
        and before.angle > max(_NOISE, 2 * after.angle)
    )


def _disagreement(scores: Tensor, wanted: Tensor, is_classifier: bool) -> _Disagreement:
    got, want = (each.cpu().double().nan_to_num(0, 0, 0) for each in (scores, wanted))
    if not is_classifier:
        # Each output has its own unit, and its mean says nothing about the inputs.
        spread = (want - want.mean(0)).abs().mean(0)
        unit = spread.where(spread > 0, want.abs().mean(0))
        return _Disagreement(float(((got - want).abs().mean(0) / unit.where(unit > 0, 1)).mean()))
    got, want = _centred_logits(got), _centred_logits(want)
    return _Disagreement(
        float((got - want).abs().mean() / want.abs().mean()),
        1 - float(torch.cosine_similarity(got.flatten(), want.flatten(), 0, 1e-100)),
        int((scores.argmax(1) != wanted.argmax(1)).sum()),
    )


def _centred_logits(scores: Tensor) -> Tensor:
    if (scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-2).all():
        scores = scores.clamp(min=1e-30).log()
    return scores - scores.mean(1, keepdim=True)


def _refusal(flag: str, other: Other, model: Target, target: Target) -> InputError:
    named = other.name + (f",weights={other.facts.weights}" if other.facts.weights else "")
    return InputError(
        f"{model.role} agrees much better with the target when it gets the target's "
        "normalisation (--mean and --std), which it does not inherit.",
        f"Write --{flag} {named},{_options(*target.feed.normalisation)}\n"
        f"To use it as it is, write {_options(*model.feed.normalisation)} there.",
    )


def _options(mean: Sequence[float] | None, std: Sequence[float] | None) -> str:
    means, stds = (":".join(f"{value:.9g}" for value in each) for each in (mean or [0], std or [1]))
    return f"mean={means},std={stds}"
