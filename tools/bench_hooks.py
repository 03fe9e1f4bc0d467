"""The peak memory that each criterion adds on microsoft/resnet-50, which is downloaded.

pip install transformers
"""

import argparse
import os
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from torch import Tensor, nn

import fuzzcore
from bench_feedback import CRITERIA
from reference import CASES

_SEEDS, _BATCH = 32, 4


class ResNet50(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModelForImageClassification

        super().__init__()
        self.model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.model((inputs - 0.45) / 0.225).logits
        return logits


def peak_megabytes(coverage: str | None, samples: int) -> tuple[float, object]:
    """Of this process, after a campaign or, without `coverage`, after only running the model."""
    # Any pictures will do, since only memory is measured.
    small = torch.from_numpy(CASES["resnet20"].first_seeds(_SEEDS)[0]).permute(0, 3, 1, 2)
    seeds, model, covered = nn.functional.interpolate(small, 224), ResNet50().eval(), None
    if coverage is None:
        with torch.no_grad():
            for batch in seeds.split(_BATCH):
                model(batch / 255)
    else:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_STATE_HOME"] = folder
            settings = {"corpus": f"{folder}/c", "coverage": coverage, "samples": samples, "rng": 1}
            covered = fuzzcore.run(model, seeds, **settings).coverage
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6, covered


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("criteria", nargs="*", default=CRITERIA)
    parser.add_argument("--samples", type=int, default=200)
    options = parser.parse_args()
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        alone, _ = fresh.submit(peak_megabytes, None, 0).result()
        print(f"the model alone: {alone:,.0f} MB", flush=True)
        for name in options.criteria:
            peak, covered = fresh.submit(peak_megabytes, name, options.samples).result()
            print(f"{name}: {peak - alone:+,.0f} MB, {covered}", flush=True)


if __name__ == "__main__":
    main()
