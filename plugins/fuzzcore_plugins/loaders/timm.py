"""The loader for the models of the timm library."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

import fuzzcore
from fuzzcore_plugins.loaders.preprocessing import LibraryFit, to_pillow
from fuzzcore_plugins.optional import library

_SCHEME = "timm:"
#: How timm itself marks a folder, and a repository on the Hugging Face Hub.
_FOLDER, _HUB = "local-dir:", "hf-hub:"
#: For each size that is read from --weights: timm's option, the key of `pretrained_cfg` that names
#: the layer, and the axis of that layer's weight that has the size.
_SIZE_OPTIONS = (("num_classes", "classifier", 0), ("in_chans", "first_conv", 1))


class Timm(fuzzcore.Loader):
    """Loads a pretrained model with its own preprocessing and class names.

    With --weights, it builds the model with as many classes and channels as those weights have.
    """

    form = "timm:NAME, timm:FOLDER"

    def accepts(self, source: str) -> bool:
        # A folder from timm has "architecture", and one from transformers has "model_type".
        config = _configuration(source.removeprefix("hf:"))
        return source.startswith(_SCHEME) or (
            "architecture" in config and "model_type" not in config
        )

    def load(self, source: str) -> fuzzcore.Model:
        timm = library("timm")
        module = _create(timm, source, pretrained=True)
        if not module.num_classes:
            raise fuzzcore.InputError(
                f"{source} has no classifier.", "Name a model that has, or pass yours as --weights."
            )
        return _as_model(timm, source, module, _class_names(timm, module))

    def load_for(self, source: str, weights: Mapping[str, Any]) -> fuzzcore.Model:
        timm = library("timm")
        module, sizes = _create(timm, source), {}
        for option, layer, axis in _SIZE_OPTIONS:
            names = module.pretrained_cfg.get(layer) or ""
            ending = f".{names if isinstance(names, str) else names[0]}.weight"
            if matches := [key for key in weights if f".{key}".endswith(ending)]:
                sizes[option] = weights[min(matches, key=len)].shape[axis]
        module = _create(timm, source, **sizes)
        return _as_model(timm, source, module, None, sizes.get("in_chans"))


def _configuration(folder: str | Path) -> dict[str, Any]:
    """Return the contents of a folder's config.json, or nothing if there is no such file."""
    file = Path(folder, "config.json")
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def _name(source: str) -> str:
    """Return what timm calls the model. A name with a slash is a folder, or else a repository."""
    name = source.removeprefix(_SCHEME).removeprefix("hf:")
    if name.startswith(_HUB):
        return name
    folder = Path(name.removeprefix(_FOLDER)).expanduser()
    if name.startswith((_FOLDER, ".", "/", "~")) or _configuration(folder):
        fuzzcore.existing_file(folder / "config.json", "model's configuration")
        return f"{_FOLDER}{folder}"
    name = name.removeprefix("timm/")
    return f"{_HUB}{name}" if "/" in name else name


def _create(timm: Any, source: str, **options: Any) -> Any:
    """Build the model, or raise `InputError` if timm has none of that name."""
    name = _name(source)
    if not (name.startswith((_FOLDER, _HUB)) or timm.is_model(name)):
        similar = ", ".join(timm.list_models(f"{name[:6]}*")[:8])
        hint = f"It has {similar}." if similar else "See timm.list_models()."
        raise fuzzcore.InputError(f"timm has no model '{name}'.", hint)
    return timm.create_model(name, **options)


def _class_names(timm: Any, module: Any) -> list[str] | None:
    """Return the class names from the model's configuration, or else ImageNet's, or None."""
    if isinstance(names := module.pretrained_cfg.get("label_names"), list):
        return names
    if not (subset := timm.data.infer_imagenet_subset(module)):
        return None
    imagenet = timm.data.ImageNetInfo(subset)
    # The last synonym is the name of the class's ImageNet folder, such as n01440764.
    return [
        f"{imagenet.label_name_to_description(name)}, {name}" for name in imagenet.label_names()
    ]


def _as_model(
    timm: Any, source: str, module: Any, names: list[str] | None, channels: int | None = None
) -> fuzzcore.Model:
    """Return the module as a `Model`, with timm's preprocessing and with `names` for its classes.

    `channels` overrides the usual number of input channels.
    """
    config = timm.data.resolve_model_data_config(module)
    usual_channels = config["input_size"][0]
    mean, std = list(config["mean"]), list(config["std"])
    if channels not in (None, usual_channels):
        mean, std = [sum(mean) / usual_channels], [sum(std) / usual_channels]
    channels = channels or usual_channels
    transform = timm.data.create_transform(**config | {"mean": mean, "std": std}, normalize=False)

    def pixels(image: Tensor) -> Tensor:
        # timm takes what Pillow cannot hold, such as 16 bits or more channels, as a tensor.
        is_plain = channels in (1, 3) and not image.is_floating_point()
        fitted: Tensor = transform(to_pillow(image, channels) if is_plain else image)
        return fitted.clamp(0, 1) if image.is_floating_point() else fitted  # Bicubic overshoots.

    method = "bicubic" if config["interpolation"] == "bicubic" else "bilinear"
    fit = LibraryFit.of(pixels, channels, method)
    model = fuzzcore.Model(module, (channels, None, None), fit=fit, classes=names)
    if _lacks_preprocessing(source):
        return replace(model, fit=fuzzcore.Fit(), needs_normalisation=True)
    return replace(model, mean=mean, std=std)


def _lacks_preprocessing(source: str) -> bool:
    """Return whether this is a folder that gives no normalisation. timm would make one up."""
    if not (name := _name(source)).startswith(_FOLDER):
        return False
    config = _configuration(name.removeprefix(_FOLDER))
    return "mean" not in config.get("pretrained_cfg", config)
