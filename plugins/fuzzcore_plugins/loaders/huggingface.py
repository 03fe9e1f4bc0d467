"""The loader for image classifiers of the transformers library."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

import fuzzcore
from fuzzcore_plugins.optional import library

_SCHEME = "hf:"
_PROBE_SIZE = 480, 360


class BlueFirst(nn.Module):
    """Wraps a model that was trained on BGR images, so that it takes RGB."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Any:
        return self.model(inputs.flip(1))


class HuggingFace(fuzzcore.Loader):
    """Loads a classifier with its image size, normalisation and class names.

    No code from the model's repository is run.
    """

    form = "hf:ORG/NAME, or its folder"

    def accepts(self, source: str) -> bool:
        return source.startswith(_SCHEME) or Path(source, "config.json").is_file()

    def load(self, source: str) -> fuzzcore.Model:
        name, transformers = source.removeprefix(_SCHEME), library("transformers")
        try:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        except OSError as error:
            raise fuzzcore.InputError(
                f"cannot fetch {source}. {' '.join(str(error).split())[:300]}",
                "Check its name, the network and your access, or name a folder that holds it.",
            ) from error
        for architecture in config.architectures or ():
            _require_classifier(source, architecture)
        model, loading = transformers.AutoModelForImageClassification.from_pretrained(
            name, config=config, trust_remote_code=False, output_loading_info=True
        )
        if missing := sorted(loading["missing_keys"]):
            raise fuzzcore.InputError(
                f"{source} has no trained weights for {missing[0]}, so that would be random.",
                "Name a model that was trained as an image classifier.",
            )
        names = [str(config.id2label[number]) for number in range(config.num_labels)]
        are_placeholders = all(re.fullmatch(r"LABEL_\d+", name) for name in names)
        shape = (getattr(config, "num_channels", 3), None, None)
        loaded = fuzzcore.Model(model, shape, classes=None if are_placeholders else names)
        if Path(name).is_dir() and not any(Path(name).glob("*processor_config.json")):
            return loaded
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        return _with_preprocessing(loaded, processor, shape[0])


def _require_classifier(source: str, architecture: str) -> None:
    if re.search("Detection|Segmentation", architecture):
        raise fuzzcore.InputError(
            f"{source} is a {architecture}. Detectors and segmenters are not yet supported.",
            "Fuzz an image classifier.",
        )
    if "ImageClassification" not in architecture:
        raise fuzzcore.InputError(
            f"{source} is a {architecture}, and no image classifier.",
            "Name one, or wrap it in a module that returns scores, and pass FILE.py:NAME.",
        )


def _with_preprocessing(model: fuzzcore.Model, processor: Any, channels: int) -> fuzzcore.Model:
    """Return the model with the normalisation, size and channel order of its image processor.

    Each kind of processor names its settings differently, so they are measured by running the
    processor on a black, a white and a red image.
    """
    colours = (Image.new("RGB", _PROBE_SIZE, colour) for colour in ("black", "white", "red"))
    images = [image.convert("L") if channels == 1 else image for image in colours]
    values = np.asarray(processor(images, return_tensors="pt")["pixel_values"], np.float64)
    height, width = values.shape[2:]
    black, white, red = values[:, :, height // 2, width // 2]
    is_bgr = channels == 3 and np.abs(red - black).argmax() == 2
    order = slice(None, None, -1 if is_bgr else 1)
    std = 1 / (white - black)
    return replace(
        model,
        module=BlueFirst(model.module) if is_bgr else model.module,
        mean=(-black * std)[order].round(6).tolist(),
        std=[float(f"{value:.6g}") for value in std[order]],
        fit=_fit(processor, height, width),
    )


def _fit(processor: Any, height: int, width: int) -> fuzzcore.Fit:
    """Return the resizing and cropping by which the processor gets to this height and width."""
    size = getattr(processor, "size", None) or {}
    is_bicubic = getattr(processor, "resample", None) == Image.Resampling.BICUBIC
    method: Any = "bicubic" if is_bicubic else "bilinear"
    shorter, crop_share = size.get("shortest_edge"), getattr(processor, "crop_pct", None)
    is_cropped = getattr(processor, "do_center_crop", False)
    if shorter and crop_share and shorter < 384:  # ConvNeXt and ResNet crop small sizes.
        return fuzzcore.Fit(None, int(shorter / crop_share), (height, width), method)
    if shorter and (is_cropped or not crop_share):
        return fuzzcore.Fit(None, max(shorter, min(height, width)), (height, width), method)
    if is_cropped and size.get("height", 0) >= height and size.get("width", 0) >= width:
        return fuzzcore.Fit((size["height"], size["width"]), None, (height, width), method)
    return fuzzcore.Fit((height, width), method=method)
