"""The torch state that a campaign needs: device, threads, precision, and the model's mode.

Each context manager restores what it changed, since the process may be the caller's own.
"""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

import torch
from torch import nn

from fuzzcore.errors import InputError, describe


def choose_device(name: str) -> torch.device:
    """Return the device of this name. Raise `InputError` unless a tensor can be made on it."""
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except Exception as error:  # Each missing backend raises another type.
        raise InputError(
            f"the device '{name}' cannot be used here. {describe(error)}",
            "Pass --device cpu, or install a build of torch that supports the device.",
        ) from error
    return probe.device


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """Set torch's number of threads within a `with` block.

    By default it is at most the number of usable cores, since a waiting thread stalls the others.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(count or min(before, usable_cores()))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def exact_arithmetic(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which cuDNN is deterministic, and computes in full float32.

    By default cuDNN rounds to TF32's 10 bits, which moves logits enough to make or undo a failure.
    """
    if device.type != "cuda":
        return nullcontext()
    cudnn = torch.backends.cudnn
    return cudnn.flags(enabled=bool(cudnn.enabled), deterministic=True, allow_tf32=False)


def usable_cores() -> int:
    """Return how many cores this process may use, given its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores or 1, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # There is no control group, or the quota is "max".
        return cores or 1


@contextmanager
def eval_mode(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Put `module` in eval mode on `device`, with frozen weights, within a `with` block.

    Afterwards it has its earlier modes, and the same tensor objects as before. Working on a copy
    would double the memory, and not every module can be copied.
    """
    with ExitStack() as undo:
        for layer in module.modules():
            undo.callback(setattr, layer, "training", layer.training)
            for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False):
                undo.callback(setattr, layer, name, buffer)
        for parameter in module.parameters():
            # Callbacks run in reverse, so the data is back on its device before the gradient is.
            undo.callback(setattr, parameter, "grad", parameter.grad)
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.grad = None
            # Gradients are taken only for inputs, and frozen weights keep fewer tensors alive.
            if parameter.requires_grad and not parameter.is_inference():
                undo.callback(setattr, parameter, "requires_grad", True)
                parameter.requires_grad = False
        if device.type == "cuda" and _is_recurrent(module):
            # cuDNN refuses the backward pass of a recurrent layer in eval mode.
            undo.enter_context(torch.backends.cudnn.flags(enabled=False))
        module.eval()
        module.to(device)
        yield


def _is_recurrent(module: nn.Module) -> bool:
    """Return whether `module` has an RNN, an LSTM or a GRU of torch's.

    This goes by the weights' names, because an exported or scripted module has lost its types.
    """
    return any("weight_hh_l0" in name for name, _ in module.named_parameters())


def set_layout(module: nn.Module, layout: torch.memory_format) -> None:
    """Set the memory layout of the convolutions' weights, which all later tensors then follow."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d) and isinstance(layer.weight, nn.Parameter):
            layer.weight.data = layer.weight.data.clone(memory_format=layout)
