"""Checking that the models of --against and --surrogate fit the target and its seeds."""

import torch
from torch import Tensor, nn

from fuzzcore.campaign import health
from fuzzcore.campaign.others import Others
from fuzzcore.campaign.single_output import cut_for
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import Space
from fuzzcore.target.calls import WatchedCall
from fuzzcore.target.insight import Insight
from fuzzcore.target.target import Target

_SEEDS_FOR_ACCURACY, _SEEDS_FOR_GRADIENTS, _SEEDS_FOR_CUT = 64, 8, 1024
#: Through fewer channels, gradients are faster in the plain layout.
_FEWEST_CHANNELS_LAST = 16
_OWN_OPTIONS = "It inherits nothing from the target: check its weights=, mean=, std= and size=."


def outputs_of(model: Target, compact: Tensor, space: Space) -> int:
    health.choose_layout(model, compact)
    return health.score_seeds(model, compact[:2], space).shape[1]


def _outputs_in_use(model: Target, seeds: Seeds, space: Space) -> int:
    """A classifier's single output stands for two classes."""
    outputs = outputs_of(model, seeds.compact, space)
    if outputs > 1 or seeds.task == "regression" or seeds.scores.shape[1] != 2:
        return outputs
    ids = seeds.some(_SEEDS_FOR_CUT)
    single = model(seeds.inputs(ids))
    model.outputs.cut = cut_for(model, single, seeds.labels[ids], seeds.compact, space)
    return 2


def meet(
    target: Target, others: Others, seeds: Seeds, space: Space
) -> tuple[tuple[Insight, ...], tuple[Insight, ...]]:
    """What components may know of the rivals, and of the surrogates."""
    return _meet_rivals(target, others, seeds, space), _meet_surrogates(
        target, others, seeds, space
    )


def _meet_rivals(target: Target, others: Others, seeds: Seeds, space: Space) -> tuple[Insight, ...]:
    outputs = seeds.scores.shape[1]
    for rival in target.rivals:
        rival.classes, rival.outputs.names = outputs, target.outputs.names
        if (own := _outputs_in_use(rival, seeds, space)) != outputs:
            raise InputError(
                f"{rival.role} has {own} outputs, and the target {outputs}.",
                "Compare models that have the same outputs, in the same order.",
            )
    pairs = zip(target.rivals, others["against"], strict=True)
    return tuple(Insight(rival, seeds, name=other.name) for rival, other in pairs)


def _meet_surrogates(
    target: Target, others: Others, seeds: Seeds, space: Space
) -> tuple[Insight, ...]:
    insights, outputs = [], seeds.scores.shape[1]
    for surrogate, other in zip(target.surrogates, others["surrogate"], strict=True):
        own = _outputs_in_use(surrogate, seeds, space)
        first = next((m for m in surrogate.module.modules() if isinstance(m, nn.Conv2d)), None)
        if first is not None and first.out_channels < _FEWEST_CHANNELS_LAST:
            surrogate.channels_last = False
        insights.append(Insight(surrogate, seeds, name=other.name, relative_to=target))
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


def _check_gradients(surrogate: Target, seeds: Seeds) -> None:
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


def _check_accuracy(surrogate: Target, seeds: Seeds) -> None:
    """The same number of classes may be other classes."""
    ids = seeds.some(min(_SEEDS_FOR_ACCURACY, 4 * surrogate.batch_size))  # few, if it is heavy
    agrees = surrogate(seeds.inputs(ids)).argmax(1) == seeds.labels[ids]
    if (right := int(agrees.sum())) < len(ids) / 2:
        log.warning(
            f"{surrogate.role} gets only {right} of {len(ids)} seeds right, so little will "
            f"transfer.\nIts classes must be the target's, in the same order. {_OWN_OPTIONS}"
        )
