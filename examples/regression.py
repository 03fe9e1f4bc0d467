"""Fuzz a regressor: does its answer stay the same when the camera shakes or the light changes?"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fuzzcore
from fuzzcore_corpora import DIGITS


class InkMeter(nn.Module):
    """Estimates what percentage of an image is covered with ink. Your own regressor goes here."""

    def forward(self, images):
        return 100 * images.mean(dim=(1, 2, 3)).unsqueeze(1)


model = InkMeter()
images = torch.from_numpy(np.load(DIGITS / "seeds.npz")["x"][:50]).unsqueeze(1) / 255

with tempfile.TemporaryDirectory() as folder:
    corpus = Path(folder, "corpus")
    summary = fuzzcore.run(
        model,
        images,
        corpus=corpus,
        task="regression",
        # No labels are needed. An answer fails if it is more than 5 away from that for its seed.
        oracle="metamorphic:tolerance=5",
        mutator=["rotate:low=-10,high=10", "brightness:low=-0.1,high=0.1"],
        coverage="none",  # this model has no neurons to cover
        samples=2000,
        rng=1,
    )
    findings = list(fuzzcore.open(corpus).findings())

for name, counts in summary.mutators.items():
    print(f"{name} broke {counts['seeds_broken']} of {summary.seeds} seeds.")
for finding in findings[:3]:
    print(
        f"Seed {finding.seed_index} goes from {finding.label:.1f} to {finding.predicted:.1f} "
        f"after {finding.steps}."
    )
