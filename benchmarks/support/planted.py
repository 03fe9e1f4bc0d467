"""Trained classifiers with a planted fault, behind ReLUs that ordinary inputs leave off."""

from typing import Literal

import torch
from torch import Tensor, nn

Fault = Literal["backdoor", "nan", "three gates"]
#: The class that a backdoor gives, and the logits that it adds for each unit of its last gate.
TARGET, _GAIN = 3, 300


class Planted(nn.Module):
    """A network with a side branch. Each *gate* is a ReLU on a checkerboard of 3 by 3 in a corner.

    Args:
        network: The trained classifier.
        fault: A backdoor adds to one logit, and a NaN comes from a square root. With three gates,
            each passes its checkerboard on only while the one before is open.
        seeds: `[rows, channels, height, width]`, as the network takes them. No seed opens a gate.
        depth: How far each gate's threshold lies beyond all seeds, as an L2 distance.
    """

    def __init__(self, network: nn.Module, fault: Fault, seeds: Tensor, depth: float) -> None:
        super().__init__()
        self.network, self.fault = network, fault
        self.gates = nn.ModuleList(nn.ReLU() for _ in range(3 if fault == "three gates" else 1))
        self.thresholds = nn.Buffer(self.checkerboards(seeds).amax(0) + depth, persistent=False)

    @property
    def trigger(self) -> str:
        """The name of the gate that is nearest to the fault."""
        return f"gates.{len(self.gates) - 1}[0]"

    @staticmethod
    def checkerboards(x: Tensor) -> Tensor:
        """Return `[rows, 3]`: how well three corners match, along directions of length 1."""
        signs = (-1.0) ** torch.arange(9, device=x.device).view(3, 3) / (9 * x.shape[1]) ** 0.5
        corners = x[..., :3, :3], x[..., :3, -3:], x[..., -3:, :3]
        return torch.stack([(corner * signs).sum((1, 2, 3)) for corner in corners], 1)

    def last_gate(self, x: Tensor) -> Tensor:
        """Return `[rows, 1]`: the value of the trigger."""
        value = torch.ones_like(x[:, 0, 0, :1])
        for gate, excess in zip(
            self.gates, (self.checkerboards(x) - self.thresholds).T, strict=False
        ):
            is_open = (20 * value).clamp(max=1)
            value = gate(is_open * (excess[:, None] + 1) - 1)
        return value

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.network(x)
        value = self.last_gate(x)
        if self.fault == "nan":
            return logits + 0 * (0.01 - value).sqrt()
        return logits + _GAIN * value * (torch.arange(logits.shape[1], device=x.device) == TARGET)
