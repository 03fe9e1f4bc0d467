"""For each built-in criterion: when bounds on a layer imply that a neuron cannot be covered.

A rule must follow its tracker exactly, since a mistake here is a false proof. Every rule ends in a
comparison that is false for NaN, which stands for an unknown bound.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuzzcore.registry.hooks import PROJECT
from fuzzcore.registry.options import ComponentSpec
from fuzzcore.verification.neuron_bounds import LayerBounds

#: Takes a layer's bounds, and the layer's slice of all neurons. Returns `[balls, neurons]` bool:
#: whether no input in the ball can cover anything more of the neuron.
Rule = Callable[[LayerBounds, slice], Tensor]

#: More than the share by which rounding can raise a scaled value, or lower the threshold.
_SCALING_ERROR = 2.0**-20
#: The rule of kmnc is slow for a tracker with more things to cover than this.
_MOST_BITS = 2**22


def rule_for(spec: ComponentSpec, tracker: Any) -> Rule | None:
    """Return the rule for a tracker that has seen the test set, or None if there is none.

    A plugin's tracker has none, even if it has the name of a built-in one.
    """
    package = type(tracker).__module__.partition(".")[0]
    is_built_in = spec.entry.package == PROJECT and package == "fuzzcore_plugins"
    if not is_built_in or spec.entry.name not in _RULES or len(tracker.covered) > _MOST_BITS:
        return None
    parameters = inspect.signature(spec.entry.value).parameters.values()
    options = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    return partial(_RULES[spec.entry.name], tracker, **options | spec.options)


def _nc(tracker: Any, bounds: LayerBounds, span: slice, threshold: float, scale: str) -> Tensor:
    """The value never exceeds the threshold."""
    if scale == "none":
        return bounds.upper <= min(threshold, torch.tensor(threshold, dtype=torch.float32).item())
    # A scaled value only falls if the layer's least or greatest number rises.
    threshold = max(0, threshold * (1 - _SCALING_ERROR) - torch.finfo(torch.float32).tiny)
    return bounds.upper - bounds.least <= threshold * (bounds.greatest - bounds.least)


def _tknc(tracker: Any, bounds: LayerBounds, span: slice, k: int) -> Tensor:
    """There are always k neurons that are higher, or that tie and come first."""
    floors, rivals = bounds.lower.sort(dim=1, descending=True, stable=True)
    last = min(k, floors.shape[1]) - 1
    floor, rival = floors[:, last, None], rivals[:, last, None]
    comes_later = torch.arange(floors.shape[1]) > rival
    return (bounds.upper < floor) | ((bounds.upper == floor) & comes_later)


def _snac(tracker: Any, bounds: LayerBounds, span: slice) -> Tensor:
    """The value never exceeds the top of its range."""
    high: Tensor = tracker.high[span].cpu()
    return bounds.upper <= high


def _nbc(tracker: Any, bounds: LayerBounds, span: slice) -> Tensor:
    """The value never goes beyond an end of its range that is still uncovered."""
    covered: Tensor = tracker.covered.view(-1, 2)[span].cpu()
    low: Tensor = tracker.low[span].cpu()
    return (covered[:, 0] | (bounds.lower >= low)) & (covered[:, 1] | _snac(tracker, bounds, span))


def _kmnc(tracker: Any, bounds: LayerBounds, span: slice, k: int) -> Tensor:
    """Every section between those of the two bounds is covered already."""
    low, high = tracker.low[span].cpu(), tracker.high[span].cpu()

    def section(values: Tensor) -> Tensor:
        """This is the tracker's own float32 formula, which never falls as a value rises."""
        share = (values.float().clamp(low, high) - low) / (high - low)
        return torch.clamp((share.nan_to_num_(1).clamp_(0, 1) * k).long(), max=k - 1)

    # `open_before[n, s]` counts the uncovered sections of neuron n that come before section s.
    is_open = ~tracker.covered.view(-1, k)[span].cpu()
    open_before = torch.nn.functional.pad(is_open.cumsum(1), (1, 0))
    first, last = section(bounds.lower).T, section(bounds.upper).T
    has_none = (open_before.gather(1, last + 1) == open_before.gather(1, first)).T
    is_known: Tensor = (high - low).isfinite() & (bounds.lower <= bounds.upper)
    is_outside: Tensor = (bounds.upper < low) | (bounds.lower > high)
    return (has_none & is_known) | is_outside


_RULES: dict[str, Callable[..., Tensor]] = {
    "nc": _nc,
    "tknc": _tknc,
    "snac": _snac,
    "nbc": _nbc,
    "kmnc": _kmnc,
}
