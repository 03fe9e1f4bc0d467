"""Write your own mutator and oracle: can one dead line of pixels make the model unsure?"""

from functools import partial

import torch

import fuzzcore
from fuzzcore_corpora import DIGITS


class DeadLine(fuzzcore.Mutator):
    """Set one line of pixels to a fixed value, as a broken sensor does.

    value: what the line shows, in 0..1.
    """

    # In the ball, a dead line would fade to fit the radius. Here its parents are always seeds, so a
    # mutant never has two dead lines.
    region = "transform"

    def __init__(self, setup, *, value: float = 0.0):
        setup.require_images()
        self.value = value
        self.limits = f"one line set to {value:g}"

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


summary = fuzzcore.run(
    DIGITS / "lenet.onnx",
    DIGITS / "seeds.npz",
    max_seeds=100,
    mutator=partial(DeadLine, value=1),
    oracle=partial(Unsure, below=0.8),
    samples=3000,
    rng=1,
)
findings = list(summary.corpus.findings())

print(f"The claim: {summary.claim}")
print(f"It is false for {summary.seeds_broken} of {summary.seeds} seeds.")
