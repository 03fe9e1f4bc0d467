"""Measure the peak memory that each coverage criterion adds on a ResNet-50.

It downloads microsoft/resnet-50, and needs `pip install transformers`.
"""

from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.feedback import CRITERIA
from benchmarks.support.arguments import make_parser
from benchmarks.support.campaigns import run_campaign, with_peak_memory
from benchmarks.support.data import CASES

_SEEDS, _BATCH_SIZE = 32, 4


class ResNet50(nn.Module):
    """Hugging Face's ResNet-50, for images in 0..1."""

    def __init__(self) -> None:
        from transformers import AutoModelForImageClassification

        super().__init__()
        self.model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.model((inputs - 0.45) / 0.225).logits
        return logits


def large_images() -> Tensor:
    """Return enlarged 8-bit CIFAR-10 images. Any will do, since only memory is measured."""
    images, _ = CASES["resnet20"].first_seeds(_SEEDS)
    large: Tensor = nn.functional.interpolate(torch.from_numpy(images).permute(0, 3, 1, 2), 224)
    return large


@torch.no_grad()
def run_model_alone() -> None:
    model = ResNet50().eval()
    for batch in large_images().split(_BATCH_SIZE):
        model(batch / 255)


def run_guided_by(criterion: str, samples: int) -> object:
    """Run a campaign, and return its coverage."""
    model, seeds = ResNet50().eval(), large_images()
    run = run_campaign(model=model, seeds=seeds, coverage=criterion, samples=samples, rng=1)
    return run.coverage


def main(arguments: list[str]) -> None:
    parser = make_parser(__doc__, CRITERIA)
    parser.add_argument("--samples", type=int, default=200)
    options = parser.parse_args(arguments)
    _, alone = with_peak_memory(run_model_alone)
    print(f"the model alone: {alone:,.0f} MB", flush=True)
    for criterion in options.parts:
        coverage, peak = with_peak_memory(partial(run_guided_by, criterion, options.samples))
        print(f"{criterion}: {peak - alone:+,.0f} MB, {coverage}", flush=True)
