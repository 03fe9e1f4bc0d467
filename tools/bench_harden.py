"""A denoiser against transferred noise, and fine-tuning against transformations.

Both are judged under onnxruntime, on inputs that the training never saw.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import fuzzcore
import networks
from fuzzcore.hardening.evaluate import BASELINES
from fuzzcore.target.weights import load_weights, read_weights
from fuzzcore_plugins.readers.arrays import IdxFile
from reference import CASES, data_folder

SURROGATE = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def accuracy(model: Path, inputs: NDArray[Any], labels: NDArray[Any]) -> str:
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    name, parts = session.get_inputs()[0].name, np.array_split(inputs.astype(np.float32), 20)
    scores = np.concatenate([session.run(None, {name: part})[0] for part in parts])
    return f"{(scores.argmax(1) == labels).mean():.1%}"


def denoising(folder: Path, seconds: float) -> None:
    import torchattacks

    case, weights = (
        CASES["resnet20"],
        data_folder() / "cifar10/models/akamaster_resnet20.safetensors",
    )
    attacker = {"model": networks.resnet20(), "weights": weights, **SURROGATE}
    settings = {
        "mutator": "mi",
        "surrogate": attacker,
        "radius": "8/255",
        "samples": 1000,
        "rng": 1,
    }
    seeds, settings = data_folder() / "cifar10/train1000.npz", settings | case.normalisation
    fuzzcore.run(case.model, seeds, corpus=folder / "mi", preset="taefuzz", **settings)
    result = fuzzcore.harden(folder / "mi", folder / "swin.onnx", time=seconds)
    print(result)

    surrogate = networks.resnet20().eval()
    load_weights(surrogate, read_weights(weights), weights)
    levels, labels = case.first_seeds(1000)
    clean = torch.from_numpy(levels).permute(0, 3, 1, 2) / 255
    mean, std = (torch.tensor(SURROGATE[key]).view(3, 1, 1) for key in ("mean", "std"))
    normalising = torch.nn.BatchNorm2d(3, eps=1e-12)
    normalising.running_mean, normalising.running_var = mean.flatten(), std.flatten() ** 2
    attack = torchattacks.MIFGSM(
        torch.nn.Sequential(normalising, surrogate).eval(), 8 / 255, 0.8 / 255
    )
    parts = zip(clean.split(100), torch.from_numpy(labels).long().split(100), strict=True)
    attacked = (torch.cat([attack(*part) for part in parts]) * 255).round() / 255
    mean, std = (torch.tensor(case.normalisation[key]).view(3, 1, 1) for key in ("mean", "std"))
    for name, inputs in (("clean", clean), ("fresh MI", attacked)):
        figures = {
            defence: accuracy(case.model, ((change(inputs) - mean) / std).numpy(), labels)
            for defence, change in ({"original": torch.clone} | BASELINES).items()
        }
        print(name, figures, "hardened", accuracy(Path(result.path), inputs.numpy(), labels))


def finetuning(folder: Path) -> None:
    case = CASES["lenet5"]
    options: dict[str, Any] = {"rng": 1, "samples": 200_000}
    fuzzcore.run(case.model, case.seeds, corpus=folder / "hunt", preset="deephunter", **options)
    result = fuzzcore.harden(folder / "hunt", folder / "tuned.onnx", method="finetune")
    print(result)

    with np.load(case.seeds) as archive:
        used = {image.tobytes() for image in archive["x"]}
    test_set = read_seeds(next(data_folder().glob("mnist/*images*")))
    is_new = np.array([image.tobytes() not in used for image in test_set[0]])
    x, y = test_set[0][is_new], test_set[1][is_new]
    names = "translate", "scale", "shear", "rotate", "contrast", "brightness", "blur", "noise"
    for model in (case.model, Path(result.path)):
        rates = []
        for name in names:
            corpus, unguided = (
                folder / f"{model.stem}-{name}",
                {"preset": "mul2", "oracle": "label"},
            )
            settings = options | unguided | {"samples": 40_000}
            summary = fuzzcore.run(model, (x, y), corpus=corpus, mutator=name, **settings)
            rates.append(summary.failures / summary.samples)
        clean = accuracy(model, x[:, None] / 255, y)
        print(
            f"{model.name}: {np.mean(rates):.2%} of samples fail; {clean} of {len(x):,} are right"
        )


def read_seeds(path: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    data = IdxFile().read(str(path), fuzzcore.SeedOptions())
    return np.asarray(data.x), np.asarray(data.y)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["denoise", "finetune"])
    parser.add_argument("--seconds", type=float, default=240, help="of the denoiser's training")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"XDG_STATE_HOME": folder, "ORT_DISABLE_TELEMETRY": "1"}
        if "denoise" in options.parts:
            denoising(Path(folder), options.seconds)
        if "finetune" in options.parts:
            finetuning(Path(folder))


if __name__ == "__main__":
    main()
