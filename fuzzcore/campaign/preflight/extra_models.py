"""Checking that the models of --against and --surrogate fit the target and its seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fuzzcore.campaign.loading import LoadedModels, with_weights
from fuzzcore.campaign.preflight.model import choose_layout, failing_as_bad_input
from fuzzcore.contracts.model_probe import ModelProbe
from fuzzcore.contracts.task import Task
from fuzzcore.corpus.schema.header import OtherModel
from fuzzcore.errors import InputError, ModelError, log
from fuzzcore.inputs.scores import are_probabilities
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import Space
from fuzzcore.target.calls import WatchedCall
from fuzzcore.target.executor import Executor
from fuzzcore.target.layer_discovery import ModelInfo

_SEEDS_FOR_AGREEMENT, _SEEDS_FOR_GRADIENTS = 64, 8
#: If a surrogate's first convolution has fewer output channels, channels-last slows its gradients.
_FEWEST_CHANNELS_LAST = 16
_OWN_OPTIONS = "It inherits nothing from the target: check its weights=, mean=, std= and size=."
#: Smaller differences, as a share of the target's scores, may be rounding.
_NOISE = 1e-4
#: A correlation of fewer independent values than this may be an accident.
_FEWEST_VALUES = 8
#: How many more seeds must agree after normalising. Four do so by chance once in 16 times.
_FEWEST_SEEDS_GAINED = 4


def check_extra_models(
    target: Executor, task: Task, models: LoadedModels, seeds: Seeds, space: Space
) -> tuple[tuple[ModelInfo, ...], tuple[ModelInfo, ...]]:
    """Refuse an extra model whose outputs are not like the target's, or a useless surrogate.

    Returns:
        A `ModelInfo` for each model of --against, and one for each surrogate.
    """
    outputs, against, surrogates = seeds.scores.shape[1], [], []
    for model, (_, facts) in zip(target.against_models, models.extra["against"], strict=True):
        width = _align(model, task, seeds, space)
        if width != outputs:
            raise InputError(
                f"{model.traits.role} has {width} outputs, and the target {outputs}.",
                "Compare models that have the same outputs, in the same order.",
            )
        against.append(ModelInfo(model, seeds, name=facts.name))
    for model, (_, facts) in zip(target.surrogates, models.extra["surrogate"], strict=True):
        role, width = model.traits.role, _align(model, task, seeds, space)
        first = next((m for m in model.module.modules() if isinstance(m, nn.Conv2d)), None)
        if first is not None and first.out_channels < _FEWEST_CHANNELS_LAST:
            model.use_channels_last(False)
        surrogates.append(ModelInfo(model, seeds, name=facts.name, relative_to=target))
        if reason := surrogates[-1]._discover().no_gradients:
            raise InputError(
                f"{role} gives no gradients: {reason.rstrip('.')}.",
                "Name a torch module or a float32 ONNX file that returns a score for each class.",
            )
        if width != outputs:
            what = "classes" if task.has_classes else "outputs"
            raise InputError(
                f"{role} has {width} {what}, and the target {outputs}.",
                f"Name a surrogate that has the target's {what}, in the same order.",
            )
        _check_gradients(model, seeds)
        if task.has_classes:
            _check_accuracy(model, seeds)
        model.budget.collect()  # These checks are not counted as the surrogate's work.
    return tuple(against), tuple(surrogates)


def check_normalisation(target: Executor, models: LoadedModels, seeds: Seeds) -> None:
    """Raise `InputError` for an extra model that seems to need the target's mean and std.

    Such a model agrees much better with the target under them. One with mean= or std= is exempt.
    """
    if target.preprocess.normalisation == (None, None):
        return
    for flag, executors in (("against", target.against_models), ("surrogate", target.surrogates)):
        for model, (_, facts) in zip(executors, models.extra[flag], strict=True):
            is_chosen = facts.options.keys() & {"mean", "std"}
            if not is_chosen and _lacks_normalisation(model, target, seeds):
                raise _normalisation_error(flag, facts, model, target)


def _align(model: Executor, target_task: Task, seeds: Seeds, space: Space) -> int:
    """Set up an extra model's layout and task to match the target. Return its number of scores."""
    assert isinstance(model.task, Task)
    choose_layout(model, seeds.compact)
    model.task.class_names = target_task.class_names
    with failing_as_bad_input(space):
        return model.task.align(ModelProbe(model, space), target_task, seeds)


def _check_gradients(surrogate: Executor, seeds: Seeds) -> None:
    """Refuse a surrogate whose gradients are zero or NaN on every seed that is tried."""
    ids, role = seeds.some(_SEEDS_FOR_GRADIENTS), surrogate.traits.role
    is_finite = has_direction = False
    for part in ids.split(surrogate.batch_size):
        with torch.enable_grad():
            inputs = seeds.inputs(part).requires_grad_()
            logits = surrogate.logits(inputs)
            # The weights are uneven, since the sum of a model's outputs may be constant.
            total = (logits * torch.arange(1, logits.shape[1] + 1, device=ids.device)).sum()
        with WatchedCall(role):
            (gradient,) = torch.autograd.grad(total, inputs)
        sizes = gradient.flatten(1).abs().nan_to_num(0, 0, 0).amax(1)
        is_finite |= bool(gradient.isfinite().all() and logits.isfinite().all())
        has_direction |= bool((sizes[~logits.isnan().any(1)] > 0).any())
    if not has_direction:
        raise InputError(
            f"the gradients of {role} are {'zero' if is_finite else 'NaN or infinite'} "
            f"on all {len(ids)} seeds that were tried, so they show no direction.",
            "Rounding, thresholds and saturated outputs give zeros; a root or a logarithm of 0 "
            f"gives NaN. Name a surrogate without them.\n{_OWN_OPTIONS}",
        )


def _check_accuracy(surrogate: Executor, seeds: Seeds) -> None:
    """Warn of a surrogate that gets most seeds wrong, since it may have other classes."""
    ids = seeds.some(min(_SEEDS_FOR_AGREEMENT, 4 * surrogate.batch_size))  # Few, if it is heavy.
    right = int((surrogate.run(seeds.inputs(ids)).predicted == seeds.labels[ids]).sum())
    if right < len(ids) / 2:
        log.warning(
            f"{surrogate.traits.role} gets only {right} of {len(ids)} seeds right, so little will "
            f"transfer.\nIts classes must be the target's, in the same order. {_OWN_OPTIONS}"
        )


class _Disagreement(NamedTuple):
    """How far a classifier's answers for the seeds are from the target's."""

    #: The mean difference of the scores, as a share of the target's.
    difference: float
    #: 1 minus their correlation, which does not depend on the scale of either model.
    angle: float
    #: The seeds that get another class.
    seeds: int


def _lacks_normalisation(model: Executor, target: Executor, seeds: Seeds) -> bool:
    """Return whether `model` agrees clearly better with the target when normalised like it."""
    ids, normalisation = seeds.some(_SEEDS_FOR_AGREEMENT), target.preprocess.normalisation
    ids = ids[~seeds.scores[ids].isnan().any(1)]
    if model.preprocess.normalisation == normalisation or not len(ids):
        return False
    with model.budget.uncounted():
        as_it_is = model.run(seeds.inputs(ids)).scores
        try:
            with model.preprocess.normalising(normalisation):
                normalised = model.run(seeds.inputs(ids)).scores
        except ModelError:  # It does not take normalised inputs.
            return False
    reference = seeds.scores[ids]
    if not target.task.has_classes:
        before_gap, after_gap = (
            _value_difference(actual, reference) for actual in (as_it_is, normalised)
        )
        return before_gap > max(_NOISE, 2 * after_gap)
    before, after = (_disagreement(actual, reference) for actual in (as_it_is, normalised))
    if before.seeds >= max(2 * after.seeds, after.seeds + _FEWEST_SEEDS_GAINED):
        return True
    if after.seeds > before.seeds or model.traits.gives_labels or target.traits.gives_labels:
        # One-hot scores say no more than the classes do.
        return before.seeds > after.seeds == 0 and len(ids) >= _FEWEST_VALUES
    # The scores of two classifiers may differ in scale, so their difference must fall further.
    return before.difference > max(_NOISE, 10 * after.difference) or (
        reference.numel() - len(reference) >= _FEWEST_VALUES
        and before.angle > max(_NOISE, 2 * after.angle)
    )


def _value_difference(scores: Tensor, reference: Tensor) -> float:
    """Return the mean difference of two sets of scores, relative to each output's spread."""
    actual, expected = (each.cpu().double().nan_to_num(0, 0, 0) for each in (scores, reference))
    spread = (expected - expected.mean(0)).abs().mean(0)
    unit = spread.where(spread > 0, expected.abs().mean(0))
    return float(((actual - expected).abs().mean(0) / unit.where(unit > 0, 1)).mean())


def _disagreement(scores: Tensor, reference: Tensor) -> _Disagreement:
    actual, expected = _centred_logits(scores), _centred_logits(reference)
    return _Disagreement(
        difference=float((actual - expected).abs().mean() / expected.abs().mean()),
        angle=1 - float(torch.cosine_similarity(actual.flatten(), expected.flatten(), 0, 1e-100)),
        seeds=int((scores.argmax(1) != reference.argmax(1)).sum()),
    )


def _centred_logits(scores: Tensor) -> Tensor:
    scores = scores.cpu().double().nan_to_num(0, 0, 0)
    if are_probabilities(scores):
        scores = scores.clamp(min=1e-30).log()
    return scores - scores.mean(1, keepdim=True)


def _normalisation_error(
    flag: str, facts: OtherModel, model: Executor, target: Executor
) -> InputError:
    """Return the refusal of a model that lacks the target's normalisation, with the fix."""
    return InputError(
        f"{model.traits.role} agrees much better with the target when it gets the target's "
        "normalisation (--mean and --std), which it does not inherit.",
        f"Write --{flag} {with_weights(facts)},{_as_options(*target.preprocess.normalisation)}\n"
        f"To use it as it is, write {_as_options(*model.preprocess.normalisation)} there.",
    )


def _as_options(mean: Sequence[float] | None, std: Sequence[float] | None) -> str:
    """Return a normalisation as the options of an extra model, such as "mean=0,std=1"."""
    means, stds = (":".join(f"{value:.9g}" for value in each) for each in (mean or [0], std or [1]))
    return f"mean={means},std={stds}"
