"""A small classifier with faults in known places, for the tests of gates and of unusual scores."""

import numpy as np
import torch
from torch import nn

import fuzzcore

RADIUS = 0.04


class Planted(nn.Module):
    """A classifier of the first value, with a fault in a tenth of the ball of each `bad` seed."""

    def __init__(self, seeds, bad, fault, scale, place, norm, random):
        super().__init__()
        self.layer, self.fault, self.scale, self.place = nn.ReLU(), fault, scale, place
        self.centres, self.order = torch.tensor(seeds[bad]), {"l2": 2, "linf": torch.inf}[norm]
        self.direction = torch.tensor(random.normal(size=seeds.shape[1]), dtype=torch.float32)
        points = torch.tensor(random.uniform(-1, 1, (200_000, seeds.shape[1]))).float()
        self.level = self.height(points[points.norm(self.order, 1) <= 1]).quantile(0.9)

    def height(self, offsets):
        along = offsets @ self.direction
        heights = {"edge": along, "slab": -along.abs(), "core": -offsets.norm(self.order, -1)}
        return heights[self.place]

    def forward(self, x):
        lead = 40 * (self.layer(x[:, :1]) - 0.5)
        scores = torch.cat([-lead, lead], 1)
        offsets = (x[:, None] - self.centres) / RADIUS
        sizes = offsets.norm(self.order, -1)
        is_bad = (sizes > 0) & (sizes < 1.01) & (self.height(offsets) >= self.level)
        faults = {
            "nan": torch.full_like(scores, torch.nan),
            "infinity": scores.where(scores < 0, torch.inf),
            "no score": torch.full_like(scores, -torch.inf),
            "thin": -1e-7 * scores,
            "wrong": -scores,
        }
        return self.scale * faults[self.fault].where(is_bad.any(1, keepdim=True), scores)


def rows(random, count, size):
    """Return seeds with labels, far from the boundary, from the bounds and from each other."""
    seeds = random.uniform(0.1, 0.9, (count, size)).astype(np.float32)
    labels = np.arange(count) % 2
    seeds[:, 0] = np.where(labels, 0.75, 0.25)
    seeds[:, 1] = np.linspace(0.05, 0.95, count)
    return seeds, labels


def as_function(module):
    """Wrap a torch module as a black box."""
    return lambda x: module(torch.from_numpy(x)).detach().numpy()


def gate(model, seeds, name="c", **settings):
    """Run a gated campaign, check that its corpus gives the same verdict, and return that."""
    settings = {"radius": RADIUS, "rng": 0, "fail_above": 0, **settings}
    summary = fuzzcore.run(model, seeds, corpus=name, **settings)
    assert fuzzcore.open(name).summary().gated(settings["fail_above"]).gate == summary.gate
    return summary.gate


def robust_model(count=20, size=4, scale=1.0):
    """Return a model without any fault, and its seeds with their labels."""
    random = np.random.default_rng(0)
    seeds, labels = rows(random, count, size)
    return Planted(seeds, [], "nan", scale, "edge", "l2", random), (seeds, labels)
