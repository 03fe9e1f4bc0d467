"""The models of the timm library."""

import math
from collections.abc import Mapping
from typing import Any

import fuzzcore
from fuzzcore_plugins.optional import library

_SCHEME = "timm:"


class Timm(fuzzcore.Loader):
    """Pretrained, with its own size, normalisation and class names; or sized for --weights."""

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
        return _described(timm, module, _class_names(timm, module))

    def load_for(self, source: str, weights: Mapping[str, Any]) -> fuzzcore.Model:
        timm = library("timm")
        module, sizes = _create(timm, source), {}
        for option, layer, axis in (
            ("num_classes", "classifier", 0),
            ("in_chans", "first_conv", 1),
        ):
            names = module.pretrained_cfg.get(layer) or ""
            ending = f".{names if isinstance(names, str) else names[0]}.weight"
            if fits := [key for key in weights if f".{key}".endswith(ending)]:
                sizes[option] = weights[min(fits, key=len)].shape[axis]
        return _described(timm, _create(timm, source, **sizes), None, sizes.get("in_chans"))


def _create(timm: Any, source: str, **options: Any) -> Any:
    name = source.removeprefix(_SCHEME).removeprefix("timm/")
    if "/" in name:
        name = f"hf-hub:{name}"
    elif not timm.is_model(name):
        close = ", ".join(timm.list_models(f"{name[:6]}*")[:8])
        hint = f"It has {close}." if close else "See timm.list_models()."
        raise fuzzcore.InputError(f"timm has no model '{name}'.", hint)
    return timm.create_model(name, **options)


def _class_names(timm: Any, module: Any) -> list[str] | None:
    if isinstance(names := module.pretrained_cfg.get("label_names"), list):
        return names
    if not (subset := timm.data.infer_imagenet_subset(module)):
        return None
    known = timm.data.ImageNetInfo(subset)
    # With the names of ImageNet's folders, as the last synonym.
    return [f"{known.label_name_to_description(name)}, {name}" for name in known.label_names()]


def _described(
    timm: Any, module: Any, names: list[str] | None, channels: int | None = None
) -> fuzzcore.Model:
    config = timm.data.resolve_model_data_config(module)
    own, height, width = config["input_size"]
    mean, std = list(config["mean"]), list(config["std"])
    if channels not in (None, own):
        mean, std = [sum(mean) / own], [sum(std) / own]
    method: Any = "bicubic" if config["interpolation"] == "bicubic" else "bilinear"
    larger = math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"])
    fit = fuzzcore.Fit(larger, None, (height, width), method)
    if config["crop_mode"] != "squash" and height == width:
        fit = fuzzcore.Fit(None, larger[0], (height, width), method)
    shape = channels or own, None, None
    return fuzzcore.Model(module, shape, mean=mean, std=std, fit=fit, classes=names)
