"""A model made ready to run, for as long as a campaign needs it."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from fuzzcore.campaign.others import Others
from fuzzcore.campaign.settings import Settings
from fuzzcore.errors import InputError
from fuzzcore.target.borrow import borrowed
from fuzzcore.target.calls import aborts_as_errors
from fuzzcore.target.estimator import Estimator
from fuzzcore.target.machine import exact_arithmetic, using_threads
from fuzzcore.target.model import Model
from fuzzcore.target.target import Target


@contextmanager
def running(
    model: Model,
    shape: tuple[int, ...],
    device: torch.device,
    settings: Settings,
    others: Others,
) -> Iterator[Target]:
    with (
        aborts_as_errors(),
        using_threads(settings.threads),
        exact_arithmetic(device),
        ExitStack() as loans,
    ):
        if "torch._dynamo" in sys.modules:  # a compiled part would compile anew for each batch size
            loans.enter_context(torch.compiler.set_stance("force_eager"))

        def ready(model: Model, **options: Any) -> Target:
            loans.enter_context(borrowed(model.module, device))
            if isinstance(estimator := getattr(model.module, "function", None), Estimator):
                estimator.class_is_judged, estimator.scores_are_judged = _judged(settings.oracle)
            return Target(model, shape, device, batch_size=settings.batch_size, **options)

        def all_of(flag: str, **shared: Any) -> list[Target]:
            return [
                ready(other.model, role=f"--{flag} {other.name}", **other.facts.options, **shared)
                for other in others[flag]
            ]

        own = ("mean", "std", "black_box", "output", "threshold", "rate")
        target = ready(model, **{name: getattr(settings, name) for name in own})
        if settings.bfloat16 and (target.is_closed or others["against"]):
            raise InputError(
                "--bfloat16 is for a torch or ONNX model that is not compared with another.",
                "Leave it out.",
            )
        target.may_be_rough = settings.bfloat16
        target.rivals = all_of("against", black_box=settings.black_box)
        target.surrogates = all_of("surrogate", for_gradients=True)
        target.step_rows = min(each.step_rows for each in (target, *target.rivals))
        yield target


def _judged(oracles: Sequence[str]) -> tuple[bool, bool]:
    """Whether any oracle judges the class, and whether any holds the scores to a tolerance."""
    judging = [spec for spec in oracles if "nonfinite" not in spec]
    by_tolerance = [bool(re.search(r"tolerance\s*=\s*[\d.]", spec)) for spec in judging]
    return not (by_tolerance and all(by_tolerance)), any(by_tolerance)
