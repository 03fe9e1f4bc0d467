"""Using the user's module without leaving a trace on it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def borrowed(module: nn.Module, device: torch.device) -> Iterator[None]:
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
