"""Test a denoiser against transferred noise, and fine-tuning against transformations.

Both are judged under onnxruntime, on inputs that the training never saw.
"""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import fuzzcore
from benchmarks.support.arguments import make_parser
from benchmarks.support.campaigns import run_campaign
from benchmarks.support.data import CASES, IMAGENET_NORMALISATION, as_batch, data_folder
from benchmarks.support.networks import Normalised, cifar_resnet
from benchmarks.support.runtime import onnx_classifier
from fuzzcore.hardening.evaluate import BASELINES
from fuzzcore_plugins import fuzzcore_readers

#: The transformations that fine-tuning is tested with. The preset `deephunter` has them all.
_TRANSFORMATIONS = "translate scale shear rotate contrast brightness blur noise"


def accuracy(model: Path, inputs: Tensor, labels: NDArray[Any]) -> str:
    """Return the accuracy of an ONNX file under onnxruntime, as a percentage."""
    classify = onnx_classifier(model)
    classes = np.concatenate([classify(batch.numpy()) for batch in inputs.tensor_split(20)])
    return f"{(classes == labels).mean():.1%}"


def transferred_noise(clean: Tensor, labels: NDArray[Any]) -> Tensor:
    """Return 8-bit adversarial images, made on the surrogate by torchattacks' MI at 8/255."""
    import torchattacks

    surrogate = Normalised(cifar_resnet(20), **IMAGENET_NORMALISATION).eval()
    attack = torchattacks.MIFGSM(surrogate, 8 / 255, 0.8 / 255)
    batches = zip(clean.split(100), torch.from_numpy(labels).long().split(100), strict=True)
    attacked = torch.cat([attack(images, classes) for images, classes in batches])
    return (attacked * 255).round() / 255


def denoise(folder: Path, seconds: float) -> None:
    """Train a denoiser for ResNet-20, and compare it with JPEG and with fewer bits."""
    case = CASES["resnet20"]
    fuzzcore.run(
        case.model,
        data_folder() / "cifar10/train1000.npz",
        corpus=folder / "mi",
        preset="taefuzz",
        mutator="mi",
        surrogate={"model": cifar_resnet(20), **IMAGENET_NORMALISATION},
        radius="8/255",
        samples=1000,
        rng=1,
        **case.normalisation,
    )
    hardened = folder / "denoised.onnx"
    print(fuzzcore.harden(folder / "mi", hardened, time=seconds))

    images, labels = case.first_seeds(1000)
    clean = as_batch(images)
    # The hardened file normalises its inputs itself, and the original does not.
    normalise = Normalised(nn.Identity(), **case.normalisation)
    for name, inputs in (("clean", clean), ("fresh MI", transferred_noise(clean, labels))):
        figures = {"original": accuracy(case.model, normalise(inputs), labels)}
        for baseline, defend in BASELINES.items():
            figures[baseline] = accuracy(case.model, normalise(defend(inputs)), labels)
        print(name, figures, "hardened", accuracy(hardened, inputs, labels))


def unseen_digits(seen: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the images and labels of MNIST's test set, without the images in `seen`."""
    file = data_folder() / "mnist/t10k-images-idx3-ubyte.gz"
    test_set = fuzzcore_readers()["idx"].read(str(file), fuzzcore.SeedOptions())
    images, labels = np.asarray(test_set.x), np.asarray(test_set.y)
    seen_bytes = {image.tobytes() for image in seen}
    unseen = [image.tobytes() not in seen_bytes for image in images]
    return images[unseen], labels[unseen]


def finetune(folder: Path) -> None:
    """Fine-tune LeNet-5 on DeepHunter's findings, and compare the failure rates of both models."""
    case, corpus, tuned = CASES["lenet5"], folder / "deephunter", folder / "tuned.onnx"
    fuzzcore.run(case.model, case.seeds, corpus=corpus, preset="deephunter", samples=200_000, rng=1)
    print(fuzzcore.harden(corpus, tuned, method="finetune"))

    images, labels = unseen_digits(case.first_seeds(1000)[0])
    unguided = {"preset": "mul2", "oracle": "label", "samples": 40_000, "rng": 1}
    for model in (case.model, tuned):
        rates = []
        for mutator in _TRANSFORMATIONS.split():
            run = run_campaign(model=model, seeds=(images, labels), mutator=mutator, **unguided)
            rates.append(run.failures / run.samples)
        print(
            f"{model.name}: {statistics.mean(rates):.2%} of samples fail; "
            f"{accuracy(model, as_batch(images), labels)} of {len(images):,} are right"
        )


def main(arguments: list[str]) -> None:
    parser = make_parser(__doc__, ["denoise", "finetune"])
    parser.add_argument("--seconds", type=float, default=240, help="of the denoiser's training")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        if "denoise" in options.parts:
            denoise(Path(folder), options.seconds)
        if "finetune" in options.parts:
            finetune(Path(folder))
