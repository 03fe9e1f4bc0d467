"""The models and seeds that the benchmarks use, from the folder that FUZZCORE_DATA names."""

import os
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray
from torch import nn

import fuzzcore
from fuzzcore_plugins.loaders.onnx import OnnxFile
from fuzzcore_plugins.loaders.onnx.graph import GraphBuilder


@dataclass(frozen=True)
class Case:
    model_file: str
    seeds_file: str
    #: By norm, a radius at which a search breaks many seeds, but not all.
    radii: dict[str, float]
    normalisation: dict[str, Any] = field(default_factory=dict)

    @property
    def model(self) -> Path:
        return data_folder() / self.model_file

    def module(self) -> nn.Module:
        """The network as its author would write it: without the converter's faster layers."""
        with patch.object(GraphBuilder, "_folds", return_value=False):
            module = OnnxFile().load(str(self.model)).module
        for name, layer in module.named_children():
            if isinstance(layer, nn.MaxPool2d):
                geometry = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
                setattr(module, name, nn.MaxPool2d(*geometry, ceil_mode=layer.ceil_mode))
            elif isinstance(layer, nn.BatchNorm1d):
                stock = nn.BatchNorm2d(layer.num_features, layer.eps).eval()
                stock.load_state_dict(layer.state_dict())
                setattr(module, name, stock)
        return module

    @property
    def seeds(self) -> Path:
        return data_folder() / self.seeds_file

    def first_seeds(self, count: int) -> tuple[NDArray[Any], NDArray[Any]]:
        with np.load(self.seeds) as archive:
            return archive["x"][:count], archive["y"][:count]

    def campaign(self, seeds: int = 1000, **settings: Any) -> fuzzcore.Summary:
        """A campaign on the first `seeds`, whose corpus is thrown away."""
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_STATE_HOME"] = folder
            settings = {"model": self.model, **self.normalisation, **settings}
            return fuzzcore.run(seeds=self.first_seeds(seeds), corpus=Path(folder, "c"), **settings)


def data_folder() -> Path:
    if not (folder := os.environ.get("FUZZCORE_DATA")):
        sys.exit("Set FUZZCORE_DATA to the reference data; docs/benchmarks.md says what it holds.")
    return Path(folder)


CASES = {
    **{
        f"{prefix}lenet{size}": Case(
            f"mnist/models/{source}_lenet{size}.onnx",
            "mnist/mul2_inputs1000.npz",
            {"l2": 2, "linf": 25 / 255},
        )
        for prefix, source in (("", "deephunter"), ("deepxplore-", "deepxplore"))
        for size in (1, 4, 5)
    },
    "dronet": Case("driving/models/dronet_steering.onnx", "driving/prepared.npz", {}),
    "resnet20": Case(
        "cifar10/models/deephunter_resnet20.onnx",
        "cifar10/test1000.npz",
        {"l2": 0.25, "linf": 2 / 255},
        {"mean": [0.4914, 0.4822, 0.4465], "std": [0.2470, 0.2435, 0.2616]},
    ),
}
