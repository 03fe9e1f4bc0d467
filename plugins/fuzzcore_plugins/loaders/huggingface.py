"""The loader for image classifiers of the transformers library."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor, nn

import fuzzcore
from fuzzcore_plugins.loaders.preprocessing import LibraryFit, to_pillow
from fuzzcore_plugins.optional import library

_SCHEME = "hf:"
_PROBE_SIZE = 480, 360
#: Pillow's mode for each number of channels.
_MODES = {1: "L", 3: "RGB"}


class BlueFirst(nn.Module):
    """Wraps a model that was trained on BGR images, so that it takes RGB."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Any:
        return self.model(inputs.flip(1))


class HuggingFace(fuzzcore.Loader):
    """Loads a classifier with its own preprocessing and class names.

    No code from the model's repository is run.
    """

    form = "hf:ORG/NAME, or its folder"

    def accepts(self, source: str) -> bool:
        return source.startswith(_SCHEME) or Path(source, "config.json").is_file()

    def load(self, source: str) -> fuzzcore.Model:
        name = os.path.expanduser(source.removeprefix(_SCHEME))  # noqa: PTH111 (it may be no path)
        transformers = library("transformers")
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
        loaded = fuzzcore.Model(model, classes=None if are_placeholders else names)
        # The configuration of a model from timm does not name its channels.
        first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
        channels = getattr(config, "num_channels", first.in_channels if first else 3)
        loaded = replace(loaded, input_shape=(channels, None, None))
        processor = _processor(transformers, name, config) if channels in _MODES else None
        if processor is None:
            return replace(loaded, needs_normalisation=True)
        return _with_preprocessing(loaded, processor, channels)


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


def _processor(transformers: Any, name: str, config: Any) -> Any:
    """Return the model's image processor, or None if it was saved without one."""
    if config.model_type == "timm_wrapper":  # timm would make up what the file does not say.
        has_processor = "mean" in (getattr(config, "pretrained_cfg", None) or {})
    else:
        files = ("preprocessor_config.json", "processor_config.json")
        has_processor = any(transformers.utils.has_file(name, file) for file in files)
    if not has_processor:
        return None
    return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)


def _with_preprocessing(model: fuzzcore.Model, processor: Any, channels: int) -> fuzzcore.Model:
    """Return the model with the normalisation, geometry and channel order of its image processor.

    Each kind of processor names its settings differently, so the normalisation and the order are
    measured on images of one colour. Seeds are what the processor returns, with those two undone.
    """

    def process(image: Image.Image) -> Tensor:
        values: Tensor = processor(image, return_tensors="pt")["pixel_values"][0]
        return values.double()

    def middle(colour: str) -> Tensor:
        values = process(Image.new("RGB", _PROBE_SIZE, colour).convert(_MODES[channels]))
        return values[:, values.shape[1] // 2, values.shape[2] // 2, None, None]

    black, white, grey, red = map(middle, ("black", "white", "#333333", "red"))
    std = 1 / (white - black)
    if not ((grey - black) * std - 0x33 / 255).abs().max() < 1e-3:
        raise fuzzcore.InputError(
            f"the model's {type(processor).__name__} does more to a pixel than scale and shift it.",
            "Put those steps into a module with the model, and pass FILE.py:NAME.",
        )
    is_bgr = channels == 3 and int((red - black).abs().argmax()) == 2
    order = [2, 1, 0] if is_bgr else list(range(channels))

    def pixels(image: Tensor) -> Tensor:
        levels = (process(to_pillow(image, channels)) - black) * std * 255
        return levels[order].round().clamp(0, 255).byte()

    is_bicubic = getattr(processor, "resample", None) == Image.Resampling.BICUBIC
    return replace(
        model,
        module=BlueFirst(model.module) if is_bgr else model.module,
        mean=(-black * std).flatten()[order].numpy().round(6).tolist(),
        std=[float(f"{value:.6g}") for value in std.flatten()[order].tolist()],
        fit=LibraryFit.of(pixels, channels, "bicubic" if is_bicubic else "bilinear"),
    )
