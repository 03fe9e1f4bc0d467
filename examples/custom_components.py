"""Write your own mutator and oracle: can one dead line of pixels make the model unsure?"""

import tempfile
from pathlib import Path

import torch

import fuzzcore
from fuzzcore_corpora import DIGITS


class DeadLine(fuzzcore.Mutator):
    """Set one line of pixels to a fixed value, as a broken sensor does.

    value: what the line shows, in 0..1.
    """

    from_seeds = True  # so that a mutant never has two dead lines

    def __init__(self, setup, *, value: float = 0.0):
        setup.require_images()
        self.value = value

    def mutate(self, parents, step):
        images = parents.inputs  # [rows, channels, height, width]; a copy that we may change
        rows, _, height, _ = images.shape
        # A campaign repeats only if all of its random numbers come from `step.rng`.
        lines = torch.randint(height, (rows,), generator=step.rng, device=images.device)
        images[torch.arange(rows), :, lines] = self.value
        return images


class Unsure(fuzzcore.Oracle):
    """Fail a sample whose right class gets too low a probability.

    below: the lowest probability that passes.
    """

    checks_seeds = True  # skips the seeds on which the model is unsure already

    def __init__(self, setup, *, below: float = 0.9):
        setup.require_classes()
        self.below = below
        self.claim = f"gets its class with a probability of at least {below}"

    def judge(self, trial):
        probabilities = trial.logits.softmax(1).gather(1, trial.labels[:, None])[:, 0]
        shortfall = self.below - probabilities
        return fuzzcore.Verdict(failed=shortfall > 0, severity=shortfall)


class Plugin:
    """Offers both components by name. For `--plugin FILE.py`, make these plain functions."""

    @fuzzcore.hookimpl
    def fuzzcore_mutators(self):
        return {"dead-line": DeadLine}

    @fuzzcore.hookimpl
    def fuzzcore_oracles(self):
        return {"unsure": Unsure}


with tempfile.TemporaryDirectory() as folder:
    corpus = Path(folder, "corpus")
    summary = fuzzcore.run(
        DIGITS / "lenet.onnx",
        DIGITS / "seeds.npz",
        corpus=corpus,
        max_seeds=100,
        plugin=Plugin(),
        mutator="dead-line:value=1",
        oracle="unsure:below=0.8",
        radius=6,  # wide enough for a whole line, since fuzzcore keeps every mutant in the ball
        samples=3000,
        rng=1,
    )
    findings = list(fuzzcore.open(corpus).findings())

print(f"The claim: {summary.claim}")
print(f"It is false for {summary.seeds_broken} of {summary.seeds} seeds.")
