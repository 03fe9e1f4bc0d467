"""Generators for the demo's digits, which need no training."""

import torch
from torch import nn

from support import digits


def linear_decoder(size=48, scale=1.0, shift=0.0):
    """Return the decoder of the digits' first principal components. It may overshoot 0..1.

    A digit's code has a standard deviation of `scale` in each value, around `shift`.
    """
    x = torch.tensor(digits()[0]).flatten(1) / 255
    _, spreads, axes = torch.linalg.svd(x - x.mean(0), full_matrices=False)
    layer = nn.Linear(size, x.shape[1])
    layer.weight.data = (axes[:size].T * spreads[:size] / len(x) ** 0.5 / scale).contiguous()
    layer.bias.data = x.mean(0) - shift * layer.weight.data.sum(1)
    return nn.Sequential(layer, nn.Unflatten(1, (1, 28, 28)))


class Then(nn.Module):
    """A decoder whose output goes through a function."""

    def __init__(self, decoder, function):
        super().__init__()
        self.decoder, self.function = decoder, function

    def forward(self, codes):
        return self.function(self.decoder(codes))


def export(decoder, path, size=48):
    """Save a decoder as an ONNX file with a free batch size, and return the path."""
    axes = {"codes": {0: "rows"}}
    arguments = (torch.zeros(2, size),)
    torch.onnx.export(
        decoder, arguments, path, input_names=["codes"], dynamic_axes=axes, dynamo=False
    )
    return path
