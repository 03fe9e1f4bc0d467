"""The device and threads that a campaign runs on."""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch
from torch import nn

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


@contextmanager
def eval_mode(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Put `module` in eval mode on `device`; afterwards restore its modes and its very tensors.

    A copy would double the memory, and not every module can be copied.
    """
    modes = [(layer, layer.training) for layer in module.modules()]
    parameters = [(p, p.data, p.grad) for p in module.parameters()]
    # Gradients are taken for inputs only, and frozen weights keep fewer tensors alive for that.
    frozen = [p for p in module.parameters() if p.requires_grad and not p.is_inference()]
    buffers = [
        (layer, name, buffer)
        for layer in module.modules()
        for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False)
    ]
    try:
        for parameter, _, _ in parameters:
            parameter.grad = None
        for parameter in frozen:
            parameter.requires_grad = False
        module.eval()
        module.to(device)
        yield
    finally:
        for layer, training in modes:
            layer.training = training
        for parameter, data, grad in parameters:
            parameter.data, parameter.grad = data, grad
        for parameter in frozen:
            parameter.requires_grad = True
        for layer, name, buffer in buffers:
            setattr(layer, name, buffer)


def set_layout(module: nn.Module, layout: torch.memory_format) -> None:
    """Lay out the convolutions' weights, which decide the layout of everything after them."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d) and isinstance(layer.weight, nn.Parameter):
            layer.weight.data = layer.weight.data.clone(memory_format=layout)
