"""The loader for the vision models of the transformers library."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor, nn

import fuzzcore
from fuzzcore_plugins.loaders.huggingface_modules import Boxes, Pooled, WithoutPadding
from fuzzcore_plugins.loaders.preprocessing import LibraryFit, PaddingFit, PlacingFit, to_pillow
from fuzzcore_plugins.optional import library

_SCHEME = "hf:"
_PROBE_SIZE = 480, 360
#: Pillow's mode for each number of channels.
_MODES = {1: "L", 3: "RGB"}
#: These detectors were trained to give each object one box, so nothing suppresses any.
_DETECTION = "detection:nms=1"


class BlueFirst(nn.Module):
    """Wraps a model that was trained on BGR images, so that it takes RGB."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Any:
        return self.model(inputs.flip(1))


class HuggingFace(fuzzcore.Loader):
    """Loads a vision model with its own preprocessing, class names and task.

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
        factory, task = _kind_of(transformers, source, config)
        model, loading = factory.from_pretrained(
            name, config=config, trust_remote_code=False, output_loading_info=True
        )
        missing = sorted(loading["missing_keys"])
        # A ViT that was trained without its pooler, as in DINO, has its vector in the class token.
        lacks_pooler = missing == ["pooler.dense.bias", "pooler.dense.weight"]
        if missing and not lacks_pooler:
            raise fuzzcore.InputError(
                f"{source} has no trained weights for {missing[0]}, so that would be random.",
                "Name a model that was saved with all of its layers.",
            )
        loaded = fuzzcore.Model(model, classes=_class_names(config), task=task)
        if task == "embedding":
            if lacks_pooler:
                model.pooler = None
            loaded = replace(loaded, module=Pooled(model, lacks_pooler), classes=None)
        elif task == _DETECTION:
            # The gradient for one photo takes gigabytes.
            loaded = replace(loaded, module=Boxes(model), batch_size=1)
        # The configuration of a model from timm does not name its channels.
        first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
        channels = getattr(config, "num_channels", first.in_channels if first else 3)
        loaded = replace(loaded, input_shape=(channels, None, None))
        processor = _processor(transformers, name, config) if channels in _MODES else None
        if processor is None:
            return replace(loaded, needs_normalisation=True)
        return _with_preprocessing(loaded, processor, channels)


def _kind_of(transformers: Any, source: str, config: Any) -> tuple[Any, str | None]:
    """Return the class that loads a model, and its task. A classifier's labels choose that."""
    name, *_ = config.architectures or ["ImageClassification"]
    if "ImageClassification" in name:
        has_tags = getattr(config, "problem_type", None) == "multi_label_classification"
        return transformers.AutoModelForImageClassification, "multilabel" if has_tags else None
    known = transformers.models.auto.modeling_auto
    # PaddlePaddle's layout and text detectors each have a decoding of their own.
    if name in known.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES.values() and name[:2] != "PP":
        return transformers.AutoModelForObjectDetection, _DETECTION
    if name in known.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES.values():
        return transformers.AutoModelForSemanticSegmentation, "segmentation"
    encoders = (
        *known.MODEL_FOR_IMAGE_MAPPING_NAMES.values(),
        *known.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES.values(),
    )
    is_vision_tower = re.fullmatch(r"\w+VisionModel(WithProjection)?", name)
    if (name in encoders or is_vision_tower) and hasattr(transformers, name):
        return getattr(transformers, name), "embedding"
    raise fuzzcore.InputError(
        f"{source} is a {name}, and no image classifier, image encoder, semantic segmenter, or "
        "detector like DETR.",
        "Wrap it in a module that takes images alone, and pass FILE.py:NAME with --task.",
    )


def _class_names(config: Any) -> list[str] | None:
    labels = getattr(config, "id2label", None) or {}
    names = [str(labels.get(number, number)) for number in range(len(labels))]
    return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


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
        inputs = processor(image, return_tensors="pt")
        if "pixel_mask" in inputs and not inputs["pixel_mask"].all():
            raise fuzzcore.InputError(
                f"the model's {type(processor).__name__} pads each image, and masks the padding.",
                "Save the processor without pad_size.",
            )
        values: Tensor = inputs["pixel_values"][0]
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
    method = "bicubic" if is_bicubic else "bilinear"
    has_places = model.task in (_DETECTION, "segmentation")
    fit = (PlacingFit if has_places else LibraryFit).of(pixels, channels, method)
    module = BlueFirst(model.module) if is_bgr else model.module
    means = (-black * std).flatten()[order].numpy().round(6).tolist()
    deviations = [float(f"{value:.6g}") for value in std.flatten()[order].tolist()]
    if model.task == _DETECTION and not fit.result:
        fit = PaddingFit.of(pixels, channels, method)
        module = WithoutPadding(module, means, deviations)
    return replace(model, module=module, mean=means, std=deviations, fit=fit)
