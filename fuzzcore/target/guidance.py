"""Checking that a model's scores and gradients can guide a search to its failures.

A search that finds nothing is evidence only if they can. Each check takes a few queries.
"""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from fuzzcore.errors import ModelRaised, RunError, describe
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import EIGHT_BIT, Space
from fuzzcore.target.executor import Executor
from fuzzcore.target.layers import LayerMap
from fuzzcore.target.plateaus import find_plateaus

#: A lead of under this share of the seeds' median lead shows that the scores near a tie.
_SMALL_LEAD = 0.25
_BISECTIONS = 10
#: A gradient is taken this many 8-bit levels from a seed. It is compared with the changes to this
#: many neighbours, in each of which at most this many values move by one level.
_START_LEVELS, _NEIGHBOURS, _MOST_MOVED = 6, 3, 1024
#: A change may differ from what a gradient predicts by this share of a usual change, and by at
#: least this share of the logits, which may be rounding.
_MOST_ERROR, _LEAST_ROUNDING = 0.2, 2e-6
#: The gradients of neighbours may differ by this share. It is up to 0.5 in LeNets and ResNets, and
#: 1.4 if they are unrelated.
_MOST_BEND = 1.0


def with_gradients(target: Executor, layer_map: LayerMap, inputs: Tensor) -> LayerMap:
    """Return the map with the steps that gradients must pass, or the reason why there are none."""
    if target.traits.gives_labels:
        return replace(layer_map, no_gradients="it returns bare labels")
    reason = None
    for steps in ("rounding", "all"):
        target.layer_map = replace(layer_map, steps=steps)
        try:
            gradient = _some_gradient(target, inputs)
        except RunError as error:
            reason = f"asking for one raises {describe(error.__cause__ or error)}"
            continue
        if gradient.any():
            if steps == "rounding" and _has_dead_zone(target, inputs, gradient):
                return _with_dead_zones(target, layer_map, inputs)
            return target.layer_map if target.has_met_step else layer_map
        reason = None
    return replace(
        layer_map, no_gradients=reason, steps="rounding" if target.has_met_step else "none"
    )


def check_guidance(target: Executor, seeds: Seeds, seed: Tensor) -> None:
    """Add to `target.layer_map` what may keep its scores or gradients from guiding a search."""
    found = target.layer_map
    # A model need not take inputs that are far from the seeds.
    if found.steps != "none" and seeds.compact.dtype == torch.uint8:
        with suppress(ModelRaised):
            found = replace(found, plateaus=find_plateaus(target, seed))
    if target.task.has_classes and len(seeds.scores):
        with suppress(ModelRaised):
            found = replace(found, scores_jump=_scores_jump(target, seeds))
    # On a plateau, a small change does nothing.
    if not (found.no_gradients or found.plateaus or found.partial_gradient):
        with suppress(ModelRaised):
            found = replace(found, partial_gradient=_gradient_is_partial(target, seed))
    target.layer_map = found


def _with_dead_zones(target: Executor, layer_map: LayerMap, inputs: Tensor) -> LayerMap:
    """Return the map that passes dead zones. Its gradient is partial if that does not help."""
    target.layer_map = replace(layer_map, steps="dead_zones")
    still_dead = _dead_values(target.space, inputs, _some_gradient(target, inputs))
    return replace(target.layer_map, partial_gradient=bool(still_dead.any()))


def _scores_jump(target: Executor, seeds: Seeds) -> bool:
    """Return whether a classifier's best score stays far ahead until the class changes.

    Such scores, as one-hot ones with a little noise, do not say how near a boundary is. Usually
    some seed has a small lead, which settles it. Otherwise this bisects between two classes.
    """
    answer = target.known_answer(seeds.scores)
    leads, classes = _leads(answer.logits), answer.logits.argmax(1)
    (ids,) = leads.isfinite().nonzero(as_tuple=True)
    if not len(ids):
        return False
    small, others = _SMALL_LEAD * leads[ids].median(), ids[classes[ids] != classes[ids[0]]]
    if not len(others) or leads[ids].min() <= small:
        return False
    start, end = seeds.inputs(torch.stack([ids[0], others[0]])).split(1)
    # The values move one after another, or many might cross a threshold of the model at once.
    delays, low, high = _noise(start), 0.0, 2.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        logits = target.run(
            target.space.snap(start.lerp(end, (middle - delays).clamp(0, 1)))
        ).logits
        if not _leads(logits) > small:
            return False
        low, high = (middle, high) if logits.argmax() == classes[ids[0]] else (low, middle)
    return True


def _some_gradient(target: Executor, inputs: Tensor) -> Tensor:
    """Return the gradient of a mix of two outputs, since one of them may be a constant."""
    return target.gradient(inputs, lambda y, _: 2 * y[:, 0] - y[:, -1])[1]


def _dead_values(space: Space, inputs: Tensor, gradient: Tensor) -> Tensor:
    """Return a mask of the values that lie on a bound at which no value has a gradient."""
    low, high = (inputs == bound for bound in space.bounds)
    return (low & ~gradient[low].any()) | (high & ~gradient[high].any())


def _has_dead_zone(target: Executor, inputs: Tensor, gradient: Tensor) -> bool:
    """Return whether the values on a bound lack a gradient that they have further inside."""
    space = target.space
    if not (is_dead := _dead_values(space, inputs, gradient)).any():
        return False
    low, high = space.bounds
    moved = space.snap(space.hold(inputs.where(~is_dead, (low + high) / 2), inputs))
    try:
        return bool(_some_gradient(target, moved)[is_dead].any())
    except RunError:  # A model need not take inputs that are far from the seeds.
        return False


def _gradient_is_partial(target: Executor, seed: Tensor) -> bool:
    """Return whether small changes near one seed move the logits otherwise than the gradient says.

    That happens if a branch of the model is detached, or runs outside torch. Steps along such a
    gradient do what it promises, so only steps in other directions show what it lacks. It also
    happens if the logits are so rough that the gradient is another one after a single level.
    """

    def mixed(logits: Tensor, _: object = None) -> Tensor:
        return logits @ torch.arange(1, logits.shape[1] + 1, device=logits.device).float().cos()

    def moved(start: Tensor, levels: Tensor) -> Tensor:
        return space.snap(space.hold(start + space.unscale(levels / EIGHT_BIT), start))

    space, noise = target.space, 2 * _noise(seed.expand(1 + _NEIGHBOURS, *seed.shape)) - 1
    # In an image's flat parts, max-pooling has ties, and so no single gradient.
    start = moved(seed[None], _START_LEVELS * noise[:1])
    ends = moved(start, noise[1:].sign() * (noise[1:].abs() < _MOST_MOVED / space.size))
    logits, gradients = target.gradient(torch.cat([start, ends]), mixed)
    values, gradients, moves = mixed(logits), gradients.flatten(1), (ends - start).flatten(1)
    before, after = gradients[0] * moves, gradients[1:] * moves
    errors = values[1:] - values[0] - (before + after).sum(1) / 2
    # Where the model bends, its gradients at the two ends differ, and so they predict less well.
    bends = after - before
    allowed = _MOST_ERROR * before.norm() + bends.norm() + bends.sum(1).norm() / 2
    rounding = max(torch.finfo(target.preprocess.dtype).eps, _LEAST_ROUNDING) * logits.norm()
    return bool(errors.norm() > allowed + rounding or bends.norm() > _MOST_BEND * before.norm())


def _leads(logits: Tensor) -> Tensor:
    return -logits.topk(2, dim=1).values.diff(dim=1)[:, 0]


def _noise(like: Tensor) -> Tensor:
    """Return uniform values from 0 to 1. Each call gives the same ones, so that runs repeat."""
    rng = torch.Generator().manual_seed(0)
    return torch.rand(like.shape, generator=rng, device="cpu").to(like.device)
