"""Whether a classifier's single output is a probability or a logit, whatever its scale."""

import torch
from torch import Tensor

from fuzzcore.errors import InputError, ModelError
from fuzzcore.inputs.seeds import expand
from fuzzcore.inputs.space import Space
from fuzzcore.target.executor import Executor
from fuzzcore.target.outputs import BinaryThreshold

_PROBES = 64
#: An output that is never larger may be a probability as well as a logit on a small scale.
_TINY = 1e-3


def cut_for(
    model: Executor, outputs: Tensor, labels: Tensor | None, compact: Tensor, space: Space
) -> BinaryThreshold:
    """`outputs` are `[seeds, 1]`. Where the seeds leave it open, other valid inputs are run."""
    cut, is_finite = BinaryThreshold.of(outputs, model.threshold), outputs[:, 0].isfinite()
    if model.threshold is not None or not cut.is_probability or not is_finite.any():
        return cut
    values = outputs[is_finite, 0]
    above = values > cut.threshold
    if labels is None:
        fits_logit, fits_probability = False, bool(above.any() and not above.all())
    else:
        is_one = labels[is_finite] == 1
        gain = int((above == is_one).sum() - ((values > 0) == is_one).sum())
        fits_logit = gain < 0 and not above.any()
        fits_probability = gain > 0
    if fits_probability:
        return cut
    values = torch.cat([values, _probed(model, compact, space)])
    if not (cut := BinaryThreshold.of(values, None)).is_probability:
        return cut
    if fits_logit or 0 < values.max() < _TINY:
        raise InputError(
            f"{model.role} has a single output from {values.min():.3g} to {values.max():.3g}, "
            "and it is not plain whether that is a probability or a logit.",
            "Say above which value it means class 1, with --threshold or, for a second model, "
            "with threshold=. That is 0.5 for a probability, and 0 for a logit.",
        )
    return cut


def _probed(model: Executor, compact: Tensor, space: Space) -> Tensor:
    """The finite outputs for random corners of the space, where a logit is at its extremes."""
    count = int(min(_PROBES, 4 * model.batch_size, model.queries_left / 4))
    seeds = expand(compact[torch.arange(count, device=compact.device) % len(compact)])
    if not count:
        return seeds.new_empty(0)
    rng = torch.Generator().manual_seed(0)
    is_high = (torch.rand(seeds.shape, generator=rng, device="cpu") < 0.5).to(seeds.device)
    low, high = space.bounds
    try:
        outputs = model(space.hold(space.snap(torch.where(is_high, high, low)), seeds)).flatten()
    except ModelError:  # the campaign will meet that too, and knows what to do
        return seeds.new_empty(0)
    return outputs[outputs.isfinite()]
