"""Fuzz a black box: a function that returns scores, and has no gradients or layers to see."""

import tempfile
from pathlib import Path

import numpy as np

import fuzzcore
from fuzzcore_corpora import DIGITS

digits = np.load(DIGITS / "seeds.npz")
images, labels = digits["x"], digits["y"]
mean_digits = np.stack([images[labels == digit].mean(axis=0).ravel() / 255 for digit in range(10)])


def predict(batch):
    """Score each class by how near its mean digit is. A call to your service could go here.

    `batch` is a float32 array of [rows, 1, 28, 28] in 0..1. The result is [rows, classes].
    """
    pixels = batch.reshape(len(batch), 1, -1)
    return -np.linalg.norm(pixels - mean_digits, axis=2)


with tempfile.TemporaryDirectory() as folder:
    corpus = Path(folder, "corpus")
    summary = fuzzcore.run(
        predict,
        (images[:50], labels[:50]),
        corpus=corpus,
        radius=2,
        queries=5000,  # the most rows that `predict` gets in all, the checks at the start included
        batch_size=100,  # the most rows in one call
        rng=1,
    )
    findings = list(fuzzcore.open(corpus).findings())

print(f"{summary.queries:,} queries broke {summary.seeds_broken} of {summary.seeds} seeds.")
print(f"{summary.seeds_skipped} more were skipped, because the model gets them wrong as they are.")
