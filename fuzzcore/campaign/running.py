"""A model made ready to run, for as long as a campaign needs it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fuzzcore.campaign.settings import Settings
from fuzzcore.target.borrow import borrowed
from fuzzcore.target.machine import exact_arithmetic, keep_freed_memory, using_threads
from fuzzcore.target.model import Model
from fuzzcore.target.target import Target


@contextmanager
def running(
    model: Model, shape: tuple[int, ...], device: torch.device, settings: Settings
) -> Iterator[Target]:
    keep_freed_memory()
    with (
        using_threads(settings.threads),
        exact_arithmetic(device),
        borrowed(model.module, device),
    ):
        yield Target(
            model,
            shape,
            device,
            mean=settings.mean,
            std=settings.std,
            batch_size=settings.batch_size,
            black_box=settings.black_box,
        )
