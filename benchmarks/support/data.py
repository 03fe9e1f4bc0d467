"""The models and seeds that the benchmarks use, from the folder that FUZZCORE_DATA names."""

import gzip
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import fuzzcore
from benchmarks.support.campaigns import run_campaign
from fuzzcore_plugins import fuzzcore_loaders
from fuzzcore_plugins.loaders.onnx.graph import GraphBuilder

IMAGENET_NORMALISATION = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def data_folder() -> Path:
    """Return the folder of the reference data, or exit with a hint."""
    folder = os.environ.get("FUZZCORE_DATA")
    if not folder:
        sys.exit("Set FUZZCORE_DATA to the reference data; docs/benchmarks.md says what it holds.")
    return Path(folder).resolve()


def converted_module(file: Path) -> nn.Module:
    """Return the torch module that a campaign runs for an ONNX file."""
    return fuzzcore_loaders()["onnx"].load(str(file)).module.eval()


def stock_module(file: Path) -> nn.Module:
    """Return the network of an ONNX file as its author would write it, in torch's own layers.

    The converter folds batch-norm into convolutions and has a faster max-pool. Both are undone.
    """
    with patch.object(GraphBuilder, "_fold_batch_norm", return_value=False):
        module = converted_module(file)
    for name, layer in module.named_children():
        if isinstance(layer, nn.MaxPool2d):
            pool = nn.MaxPool2d(layer.kernel_size, layer.stride, layer.padding, layer.dilation)
            pool.ceil_mode = layer.ceil_mode
            setattr(module, name, pool)
        elif isinstance(layer, nn.BatchNorm1d):
            norm = nn.BatchNorm2d(layer.num_features, layer.eps).eval()
            norm.load_state_dict(layer.state_dict())
            setattr(module, name, norm)
    return module


def as_batch(images: NDArray[np.uint8]) -> Tensor:
    """Convert grey or channels-last 8-bit images to `[rows, channels, height, width]` in 0..1."""
    channels_last = torch.from_numpy(images).reshape(*images.shape[:3], -1)
    return channels_last.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format) / 255


@dataclass(frozen=True)
class Case:
    """An ONNX model of the reference data, with its seeds."""

    model_file: str
    seeds_file: str
    #: By norm, a radius at which a search breaks many seeds, but not all.
    radii: dict[str, float]
    #: The settings `mean` and `std`, if the model needs them.
    normalisation: dict[str, Any] = field(default_factory=dict)

    @property
    def model(self) -> Path:
        return data_folder() / self.model_file

    @property
    def seeds(self) -> Path:
        return data_folder() / self.seeds_file

    def first_seeds(self, count: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the first `count` images, as they are stored, and their labels."""
        if self.seeds.suffix == ".gz":  # MNIST's own files have headers of 16 and 8 bytes.
            labels = self.seeds.with_name("t10k-labels-idx1-ubyte.gz")
            x, y = (
                np.frombuffer(gzip.decompress(f.read_bytes()), np.uint8)
                for f in (self.seeds, labels)
            )
            return x[16:].reshape(-1, 28, 28)[:count].copy(), y[8:][:count].astype(np.int64)
        with np.load(self.seeds) as archive:
            return archive["x"][:count], archive["y"][:count]

    def campaign(self, seeds: int = 1000, **settings: Any) -> fuzzcore.Summary:
        """Run a campaign on the first `seeds` images, and return its totals."""
        return run_campaign(
            model=self.model, seeds=self.first_seeds(seeds), **self.normalisation, **settings
        )


def _digit_case(model: str) -> Case:
    radii = {"l2": 2, "linf": 25 / 255}
    return Case(f"mnist/models/{model}.onnx", "mnist/mul2_inputs1000.npz", radii)


CASES = {
    "lenet1": _digit_case("deephunter_lenet1"),
    "lenet4": _digit_case("deephunter_lenet4"),
    "lenet5": _digit_case("deephunter_lenet5"),
    "deepxplore-lenet1": _digit_case("deepxplore_lenet1"),
    "deepxplore-lenet4": _digit_case("deepxplore_lenet4"),
    "deepxplore-lenet5": _digit_case("deepxplore_lenet5"),
    "dronet": Case("driving/models/dronet_steering.onnx", "driving/prepared.npz", {}),
    "resnet20": Case(
        "cifar10/models/deephunter_resnet20.onnx",
        "cifar10/test1000.npz",
        {"l2": 0.25, "linf": 2 / 255},
        {"mean": [0.4914, 0.4822, 0.4465], "std": [0.2470, 0.2435, 0.2616]},
    ),
}


def photos(count: int) -> dict[str, Any]:
    """Return the settings that take `count` ImageNet photos of 224 by 224 pixels as seeds."""
    return {"seeds": data_folder() / "imagenet/labels.csv", "size": 224, "max_seeds": count}
