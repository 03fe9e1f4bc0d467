"""Checking that the models of --against and --surrogate fit the target and its seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fuzzcore.campaign.loading import ExtraModels, Other
from fuzzcore.campaign.preflight.model import choose_layout, score_seeds
from fuzzcore.campaign.single_output import cut_for
from fuzzcore.errors import InputError, ModelError, log
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import Space
from fuzzcore.target.calls import WatchedCall
from fuzzcore.target.executor import Executor
from fuzzcore.target.layer_discovery import ModelInfo

_SEEDS_FOR_ACCURACY, _SEEDS_FOR_GRADIENTS, _SEEDS_FOR_CUT = 64, 8, 1024
#: Through fewer channels, gradients are faster in the plain layout.
_FEWEST_CHANNELS_LAST = 16
_OWN_OPTIONS = "It inherits nothing from the target: check its weights=, mean=, std= and size=."


def outputs_of(model: Executor, compact: Tensor, space: Space) -> int:
    choose_layout(model, compact)
    return score_seeds(model, compact[:2], space).shape[1]


def _outputs_in_use(model: Executor, seeds: Seeds, space: Space) -> int:
    """A classifier's single output stands for two classes."""
    outputs = outputs_of(model, seeds.compact, space)
    if outputs > 1 or seeds.task == "regression" or seeds.scores.shape[1] != 2:
        return outputs
    ids = seeds.some(_SEEDS_FOR_CUT)
    single = model(seeds.inputs(ids))
    model.outputs.cut = cut_for(model, single, seeds.labels[ids], seeds.compact, space)
    return 2


def meet(
    target: Executor, others: ExtraModels, seeds: Seeds, space: Space
) -> tuple[tuple[ModelInfo, ...], tuple[ModelInfo, ...]]:
    """What components may know of the rivals, and of the surrogates."""
    return _meet_rivals(target, others, seeds, space), _meet_surrogates(
        target, others, seeds, space
    )


def _meet_rivals(
    target: Executor, others: ExtraModels, seeds: Seeds, space: Space
) -> tuple[ModelInfo, ...]:
    outputs = seeds.scores.shape[1]
    for rival in target.against_models:
        rival.classes, rival.outputs.names = outputs, target.outputs.names
        if (own := _outputs_in_use(rival, seeds, space)) != outputs:
            raise InputError(
                f"{rival.role} has {own} outputs, and the target {outputs}.",
                "Compare models that have the same outputs, in the same order.",
            )
    pairs = zip(target.against_models, others["against"], strict=True)
    return tuple(ModelInfo(rival, seeds, name=other.name) for rival, other in pairs)


def _meet_surrogates(
    target: Executor, others: ExtraModels, seeds: Seeds, space: Space
) -> tuple[ModelInfo, ...]:
    insights, outputs = [], seeds.scores.shape[1]
    for surrogate, other in zip(target.surrogates, others["surrogate"], strict=True):
        own = _outputs_in_use(surrogate, seeds, space)
        first = next((m for m in surrogate.module.modules() if isinstance(m, nn.Conv2d)), None)
        if first is not None and first.out_channels < _FEWEST_CHANNELS_LAST:
            surrogate.channels_last = False
        insights.append(ModelInfo(surrogate, seeds, name=other.name, relative_to=target))
        if reason := insights[-1].anatomy().no_gradients:
            raise InputError(
                f"{surrogate.role} gives no gradients: {reason.rstrip('.')}.",
                "Name a torch module or a float32 ONNX file that returns a score for each class.",
            )
        if own != outputs:
            kind = "classes" if seeds.task == "classification" else "outputs"
            raise InputError(
                f"{surrogate.role} has {own} {kind}, and the target {outputs}.",
                f"Name a surrogate that has the target's {kind}, in the same order.",
            )
        _check_gradients(surrogate, seeds)
        if seeds.task == "classification":
            _check_accuracy(surrogate, seeds)
        surrogate.take_queries()
    return tuple(insights)


def _check_gradients(surrogate: Executor, seeds: Seeds) -> None:
    ids, finite, moving = seeds.some(_SEEDS_FOR_GRADIENTS), False, False
    for part in ids.split(surrogate.batch_size):
        with torch.enable_grad():
            logits = surrogate.logits(inputs := seeds.inputs(part).requires_grad_())
            # Uneven weights, since the sum of a model's outputs may be constant.
            total = (logits * torch.arange(1, logits.shape[1] + 1, device=ids.device)).sum()
        with WatchedCall(surrogate.role):
            (gradient,) = torch.autograd.grad(total, inputs)
        sizes = gradient.flatten(1).abs().nan_to_num(0, 0, 0).amax(1)
        finite |= bool(gradient.isfinite().all() and logits.isfinite().all())
        moving |= bool((sizes[~logits.isnan().any(1)] > 0).any())
    if not moving:
        raise InputError(
            f"the gradients of {surrogate.role} are {'zero' if finite else 'NaN or infinite'} "
            f"on all {len(ids)} seeds that were tried, so they show no direction.",
            "Rounding, thresholds and saturated outputs give zeros; a root or a logarithm of 0 "
            f"gives NaN. Name a surrogate without them.\n{_OWN_OPTIONS}",
        )


def _check_accuracy(surrogate: Executor, seeds: Seeds) -> None:
    """The same number of classes may be other classes."""
    ids = seeds.some(min(_SEEDS_FOR_ACCURACY, 4 * surrogate.batch_size))  # few, if it is heavy
    agrees = surrogate(seeds.inputs(ids)).argmax(1) == seeds.labels[ids]
    if (right := int(agrees.sum())) < len(ids) / 2:
        log.warning(
            f"{surrogate.role} gets only {right} of {len(ids)} seeds right, so little will "
            f"transfer.\nIts classes must be the target's, in the same order. {_OWN_OPTIONS}"
        )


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


def check_normalisation(target: Executor, others: ExtraModels, seeds: Seeds) -> None:
    """Raise InputError for a model that agrees much better under the target's mean and std."""
    if target.feed.normalisation == (None, None):
        return
    for flag, models in (("against", target.against_models), ("surrogate", target.surrogates)):
        for model, other in zip(models, others[flag], strict=True):
            is_chosen = other.facts.options.keys() & {"mean", "std"}
            if not is_chosen and _lacks_normalisation(model, target, seeds):
                raise _refusal(flag, other, model, target)


def _lacks_normalisation(model: Executor, target: Executor, seeds: Seeds) -> bool:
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


def _refusal(flag: str, other: Other, model: Executor, target: Executor) -> InputError:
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
