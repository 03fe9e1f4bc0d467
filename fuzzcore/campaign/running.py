"""A model made ready to run, for as long as a campaign needs it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from fuzzcore.campaign.rivals import Rival
from fuzzcore.campaign.settings import Settings
from fuzzcore.target.borrow import borrowed
from fuzzcore.target.machine import exact_arithmetic, keep_freed_memory, using_threads
from fuzzcore.target.model import Model
from fuzzcore.target.target import Target


@contextmanager
def running(
    model: Model,
    shape: tuple[int, ...],
    device: torch.device,
    settings: Settings,
    rivals: Sequence[Rival],
) -> Iterator[Target]:
    keep_freed_memory()
    with using_threads(settings.threads), exact_arithmetic(device), ExitStack() as loans:

        def ready(model: Model, **options: Any) -> Target:
            loans.enter_context(borrowed(model.module, device))
            shared: dict[str, Any] = {
                "batch_size": settings.batch_size,
                "black_box": settings.black_box,
            }
            return Target(model, shape, device, **shared, **options)

        target = ready(model, mean=settings.mean, std=settings.std)
        target.rivals = [
            ready(rival.model, role=f"--against {rival.name}", **rival.options) for rival in rivals
        ]
        target.step_rows = min(each.step_rows for each in (target, *target.rivals))
        yield target
