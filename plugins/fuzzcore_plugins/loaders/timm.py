"""The loader for the models of the timm library."""

import math
from collections.abc import Mapping
from typing import Any

import fuzzcore
from fuzzcore_plugins.optional import library

_SCHEME = "timm:"
#: For each size that is read from --weights: timm's option, the key of `pretrained_cfg` that names
#: the layer, and the axis of that layer's weight that has the size.
_SIZE_OPTIONS = (("num_classes", "classifier", 0), ("in_chans", "first_conv", 1))


class Timm(fuzzcore.Loader):
    """Loads a pretrained model with its image size, normalisation and class names.

    With --weights, it builds the model with as many classes and channels as those weights have.
    """

    form = "timm:NAME"

    def accepts(self, source: str) -> bool:
        return source.startswith(_SCHEME)

    def load(self, source: str) -> fuzzcore.Model:
        timm = library("timm")
        module = _create(timm, source, pretrained=True)
        if not module.num_classes:
            raise fuzzcore.InputError(
                f"{source} has no classifier.", "Name a model that has, or pass yours as --weights."
            )
        return _as_model(timm, module, _class_names(timm, module))

    def load_for(self, source: str, weights: Mapping[str, Any]) -> fuzzcore.Model:
        timm = library("timm")
        module, sizes = _create(timm, source), {}
        for option, layer, axis in _SIZE_OPTIONS:
            names = module.pretrained_cfg.get(layer) or ""
            ending = f".{names if isinstance(names, str) else names[0]}.weight"
            if matches := [key for key in weights if f".{key}".endswith(ending)]:
                sizes[option] = weights[min(matches, key=len)].shape[axis]
        return _as_model(timm, _create(timm, source, **sizes), None, sizes.get("in_chans"))


def _create(timm: Any, source: str, **options: Any) -> Any:
    """Build the model. A name with a slash is a repository on the Hugging Face Hub."""
    name = source.removeprefix(_SCHEME).removeprefix("timm/")
    if "/" in name:
        name = f"hf-hub:{name}"
    elif not timm.is_model(name):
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
    timm: Any, module: Any, names: list[str] | None, channels: int | None = None
) -> fuzzcore.Model:
    """Return the module as a `Model`, with timm's preprocessing and with `names` for its classes.

    `channels` overrides the usual number of input channels.
    """
    config = timm.data.resolve_model_data_config(module)
    usual_channels, height, width = config["input_size"]
    mean, std = list(config["mean"]), list(config["std"])
    if channels not in (None, usual_channels):
        mean, std = [sum(mean) / usual_channels], [sum(std) / usual_channels]
    method: Any = "bicubic" if config["interpolation"] == "bicubic" else "bilinear"
    larger = math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"])
    fit = fuzzcore.Fit(larger, None, (height, width), method)
    if config["crop_mode"] != "squash" and height == width:
        fit = fuzzcore.Fit(None, larger[0], (height, width), method)
    shape = channels or usual_channels, None, None
    return fuzzcore.Model(module, shape, mean=mean, std=std, fit=fit, classes=names)
