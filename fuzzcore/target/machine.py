"""The device and threads that a campaign runs on."""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch

from fuzzcore.errors import InputError, describe


def choose_device(name: str) -> torch.device:
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except Exception as error:  # the type depends on the backend that is missing
        raise InputError(
            f"the device '{name}' cannot be used here. {describe(error)}",
            "Pass --device cpu, or install a build of torch that supports the device.",
        ) from error
    return probe.device


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """By default no more threads than cores that we may use: a waiting one stalls the rest."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or min(before, usable_cores()))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def exact_arithmetic(device: torch.device) -> AbstractContextManager[object]:
    """By default cuDNN rounds to 10 bits, which moves logits by more than a finding's margin."""
    if device.type != "cuda":
        return nullcontext()
    cudnn = torch.backends.cudnn
    return cudnn.flags(enabled=bool(cudnn.enabled), deterministic=True, allow_tf32=False)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores or 1, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no control group, or a quota of "max"
        return cores or 1
