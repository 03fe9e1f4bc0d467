"""Fuzz a torch module: train a small digit classifier, and look for noise that misleads it."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fuzzcore
from fuzzcore_corpora import DIGITS

# 1,000 MNIST digits come with fuzzcore. Images are [rows, channels, height, width], in 0..1.
digits = np.load(DIGITS / "seeds.npz")
images = torch.from_numpy(digits["x"]).unsqueeze(1) / 255
labels = torch.from_numpy(digits["y"])

# Your own trained model goes here. This one learns from all but the first 100 digits.
torch.manual_seed(0)
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(50):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images[100:]), labels[100:]).backward()
    optimizer.step()

with tempfile.TemporaryDirectory() as folder:
    corpus = Path(folder, "corpus")
    # Search within L2 distance 1 of each seed. The same `rng` gives the same findings.
    seeds = images[:100], labels[:100]
    summary = fuzzcore.run(model, seeds, corpus=corpus, radius=1, samples=3000, rng=1)
    findings = list(fuzzcore.open(corpus).findings())

print(f"{summary.seeds_broken} of {summary.seeds} seeds broke, in {summary.findings} ways.")
for finding in sorted(findings, key=lambda finding: finding.distance)[:3]:
    # `finding.input` is the failing image, and `finding.seed` the image that it was made from.
    print(
        f"Seed {finding.seed_index}, a {finding.label}, is taken for a {finding.predicted} "
        f"at distance {finding.distance:.2f}."
    )
