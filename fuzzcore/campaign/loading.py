"""Loading the models that the user names: the target, and extra ones such as --against's."""

import copy
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from fuzzcore.campaign.build import ComponentSpecs
from fuzzcore.corpus.identity import ModelDigests
from fuzzcore.corpus.schema.header import Fingerprint, Header, OtherModel
from fuzzcore.errors import PLUGIN_ERRORS, FuzzcoreError, InputError, describe, existing_file
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.settings.declarations import EXTRA_MODELS, KINDS, Settings
from fuzzcore.target.calls import WatchedCall, aborts_as_errors
from fuzzcore.target.checkpoint import Checkpoint
from fuzzcore.target.digests import code_digests, definition_digest, weights_digest
from fuzzcore.target.executor import TARGET
from fuzzcore.target.heads import with_head
from fuzzcore.target.model import Model
from fuzzcore.target.weights import load_sized, load_weights
from fuzzcore.target.wrapping import model_of
from fuzzcore.util.paths import without_folders


class ExtraModel(NamedTuple):
    """A model of --against, --surrogate or --generator."""

    model: Model
    #: What the corpus stores about it.
    facts: OtherModel


@dataclass(frozen=True)
class LoadedModels:
    """All the code of a campaign: its plugins and its models. Nothing has been run yet."""

    registry: Registry
    specs: ComponentSpecs
    target: Model
    #: The target's digests. They are taken before it runs, since running may change a module.
    digests: ModelDigests
    #: The other models, by the setting that names them: "against", "surrogate" or "generator".
    extra: Mapping[str, Sequence[ExtraModel]]


def load_models(
    registry: Registry,
    settings: Settings,
    specs: ComponentSpecs | None = None,
    target: Model | None = None,
    header: Header | None = None,
) -> LoadedModels:
    """Load the target and the extra models. Pass `target` if the target is loaded already.

    A command that makes no components needs no `specs`. `header` is that of a stored campaign.
    """
    specs = specs or ComponentSpecs.of(registry, settings, dict.fromkeys(KINDS, PROJECT))
    target = target or load_target(registry, settings, bool(settings.mean or settings.std))
    others = [other.digest for other in header.extra_models["against"]] if header else []
    target = _as_stored(target, [header.weights_digest] if header else [])
    extra: dict[str, list[ExtraModel]] = {flag: [] for flag in EXTRA_MODELS}
    in_use = [target.module]
    for flag, loaded in extra.items():
        for spec in getattr(settings, flag):
            loaded.append(_load_extra(registry, flag, spec, in_use, others))
            in_use.append(loaded[-1].model.module)
    fingerprint = _fingerprint(target, settings.weights)
    digests = ModelDigests(
        weights_digest(target), definition_digest(target), fingerprint, model_name(settings.model)
    )
    return LoadedModels(registry, specs, target, digests, extra)


def load_target(registry: Registry, settings: Settings, is_normalised: bool = True) -> Model:
    """Load MODEL with its weights and its head. `is_normalised` is as for `load_model`."""
    model = load_model(registry, settings.model, settings.weights, (), is_normalised)
    return _with_named_head(registry, model, settings.head, TARGET)


def load_model(
    registry: Registry,
    source: object,
    weights: Path | None,
    in_use: Sequence[nn.Module] = (),
    is_normalised: bool = True,
) -> Model:
    """Load MODEL, which is text or an object, and put these weights into it.

    A module that was passed as an object, or that shares layers with one `in_use`, is copied before
    weights are loaded, so that the original keeps its own. Without `is_normalised`, which says that
    the user gave a mean or a standard deviation, weights that need a normaliser are refused.
    """
    checkpoint = Checkpoint(weights) if weights else None
    if isinstance(source, str | os.PathLike):
        text = os.path.expanduser(source)  # noqa: PTH111 (a Path would rewrite `hf:org//name`)
        with plugin_for(registry, "loader", "model", text) as loader:
            model = load_sized(loader, text, checkpoint) if checkpoint else loader.load(text)
            if not isinstance(model, Model):
                raise TypeError(f"the result is a {type(model).__name__}, not a fuzzcore.Model")
    else:
        model = model_of(source)
    if checkpoint:
        if model.black_box:
            raise InputError(
                f"weights cannot be loaded into {model_name(source)}, which is a black box.",
                "Leave them out, or name a torch module.",
            )
        layers = set(model.module.modules())
        is_shared = any(layers.intersection(other.modules()) for other in in_use)
        if is_shared or not isinstance(source, str | os.PathLike):
            model = replace(model, module=copy.deepcopy(model.module))
        load_weights(model, checkpoint, is_normalised)
        model = replace(model, reference=None)  # That still has the file's own weights.
    return model


def require_known_preprocessing(settings: Settings, models: LoadedModels) -> None:
    """Refuse a model for which neither its source nor the user says what it must be given."""
    if models.target.needs_normalisation and not (settings.mean and settings.std):
        raise InputError(
            f"{model_name(settings.model)} comes without an image processor or other "
            "preprocessing, so the normalisation that it was trained with is not known.",
            "Save its processor beside it, or pass --mean and --std: 0 and 1 if it takes 0..1.",
        )
    for flag in ("against", "surrogate"):
        for model, facts in models.extra[flag]:
            start = f"--{flag} {with_weights(facts)}"
            if model.needs_normalisation and not facts.options.keys() >= {"mean", "std"}:
                raise InputError(
                    f"--{flag} {facts.name} comes without an image processor or other "
                    "preprocessing.",
                    f"Save its processor beside it, or write {start},mean=A:B:C,std=A:B:C",
                )
            if settings.bgr and "bgr" not in facts.options:
                raise InputError(
                    f"--{flag} {facts.name} does not inherit --bgr, so its order is not known.",
                    f"Write {start},bgr=true if it takes blue first too, and bgr=false if not.",
                )


def for_new_model(settings: Settings, header: Header, model: Model) -> Settings:
    """Return a stored campaign's settings, with the own normalisation of a new model that has one.

    That replaces only a normalisation which the old model came with, and never the user's.
    """
    is_stored = all(getattr(settings, key) == header.settings[key] for key in ("mean", "std"))
    was_own = is_stored and header.model_traits.get("own_normalisation")
    has_other_head = settings.head != header.settings.get("head")
    if settings.new_model and was_own and (model.mean or model.std or has_other_head):
        return replace(settings, mean=None, std=None)
    return settings


def named_task(settings: Settings, model: Model) -> str | None:
    """Return --task, or else the model's. If both name one task, the model's options are kept."""
    if not (settings.task and model.task):
        return settings.task or model.task
    (name, given), (own_name, own) = (
        spec.partition(":")[::2] for spec in (settings.task, model.task)
    )
    keys = {option.partition("=")[0].strip() for option in given.split(",")}
    kept = [option for option in own.split(",") if option and option.partition("=")[0] not in keys]
    if not kept or name.lower() != own_name:
        return settings.task
    return f"{name}:{','.join(filter(None, [*kept, given]))}"


def model_name(source: object) -> str:
    """Return MODEL's name for people. It has no folder, since a corpus holds no path."""
    if not isinstance(source, str | os.PathLike):
        return str(getattr(source, "__name__", type(source).__name__))
    text = os.fspath(source)
    if re.fullmatch(r"[a-z]{2,}:\w[\w.-]*/\w[\w.-]*", text):  # Such as hf:org/name.
        return text
    return without_folders(Path(text).name)  # A plugin's loader may take a Windows path.


def with_weights(model: OtherModel) -> str:
    """Return an extra model's name and weights, as --against and --surrogate take them."""
    return f"{model.name},weights={model.weights}" if model.weights else model.name


@contextmanager
def plugin_for(registry: Registry, kind: str, role: str, source: str) -> Iterator[Any]:
    """Yield the loader or the reader that accepts `source`. Raise `InputError` if none does.

    A plugin's exception within the block becomes an `InputError` too, which calls `source` by its
    `role`. Later plugins are asked first, so that a user's own can take over a file type.
    """
    entries = registry.entries(kind)
    for entry in reversed(entries):
        # A built-in plugin may take long over a large file, but runs none of the user's code.
        is_plain = entry.package == PROJECT and os.path.exists(source)  # noqa: PTH110
        watch = nullcontext() if is_plain else WatchedCall(f"loading {source}", is_loading=True)
        with aborts_as_errors(), watch:
            try:
                if entry.value.accepts(source):
                    yield entry.value
                    return
            except FuzzcoreError:
                raise
            except PLUGIN_ERRORS as error:
                raise InputError(
                    f"cannot load the {role} {source}. {describe(error)}",
                    f"It was given to the {kind} '{entry.name}'. "
                    "Add --debug to see where that failed.",
                ) from error
    if ":" not in source and not Path(source).is_dir():
        existing_file(source, role)
    forms = ", or ".join(filter(None, (getattr(e.value, "form", e.name) for e in entries)))
    raise InputError(f"the {role} {source} is in no form that fuzzcore reads.", f"Pass {forms}.")


def with_stored_options(
    models: LoadedModels, stored: Mapping[str, Sequence[OtherModel]]
) -> LoadedModels:
    """Return `models` with the extra models' stored options, which the user need not repeat.

    Raises:
        InputError: The extra models differ from the corpus's in number, weights or given options.
    """
    extra: dict[str, list[ExtraModel]] = {flag: [] for flag in models.extra}
    for flag, loaded in models.extra.items():
        if flag == "generator" and stored[flag] and not loaded:
            raise InputError(
                f"the search needs its generator, {stored[flag][0].name}, "
                "and the corpus does not say where that is."
            )
        if len(loaded) != len(stored[flag]):
            raise InputError(
                f"the campaign has {len(stored[flag])} of --{flag}, and {len(loaded)} are named."
            )
        for (model, now), then in zip(loaded, stored[flag], strict=True):
            if now.digest != then.digest or then.options | now.options != then.options:
                raise InputError(
                    f"--{flag} {now.name} has other weights or options than {then.name} had.",
                    "Name the same models in the same order, or start a new campaign with `run`.",
                )
            extra[flag].append(ExtraModel(model, then))
    return replace(models, extra=extra)


def _load_extra(
    registry: Registry,
    flag: str,
    spec: Mapping[str, Any],
    in_use: Sequence[nn.Module],
    stored_digests: Sequence[str],
) -> ExtraModel:
    """Load one extra model, from its parsed spec."""
    options = dict(spec)
    source, weights = options.pop("model"), options.pop("weights", None)
    if isinstance(source, str | Path) and str(source).endswith((".safetensors", ".ckpt")):
        raise InputError(
            f"--{flag} {source} holds weights, and does not say which network they are for.",
            f"Write --{flag} FILE.py:NAME,weights={source}",
        )
    if flag == "generator" and (unknown := options.keys() & {"size", "threshold"}):
        raise InputError(
            f"--generator takes no {min(unknown)}=.",
            "Leave it out. The size of a code is an option of the mutator.",
        )
    model = load_model(registry, source, weights, in_use, "mean" in options or "std" in options)
    model = _with_named_head(registry, model, None, f"--{flag} {model_name(source)}")
    model = _as_stored(model, stored_digests)
    facts = OtherModel(
        name=model_name(source),
        weights=weights.name if weights else None,
        digest=weights_digest(model),
        fingerprint=_fingerprint(model, weights),
        options=options,
    )
    return ExtraModel(model, facts)


def _with_named_head(registry: Registry, model: Model, name: str | None, role: str) -> Model:
    """Return the model with the head of this name, or else with one that plainly fits it."""
    name = name or model.head
    if name is None:
        heads = (entry.value for entry in reversed(registry.entries("head")))
        head = next((each for each in heads if each.recognises(model)), None)
    else:
        head = None if name.lower() == "none" else registry.find("head", name).value
    return model if head is None else with_head(model, head, role)


def _as_stored(model: Model, digests: Sequence[str]) -> Model:
    """Return the model's reference as a black box, if a corpus knows that by one of these digests.

    A release may convert a file that an earlier one could not. The campaign goes on as it began.
    """
    if model.reference is None or not digests:
        return model
    black_box = replace(
        model, module=model.reference, reference=None, black_box=True, repeatable=False
    )
    return black_box if weights_digest(black_box) in digests else model


def _fingerprint(model: Model, weights: Path | None) -> Fingerprint | None:
    """Return the fingerprint of an ONNX file that alone defines the model, or else None.

    Other kinds of file may run code, and a plugin's loader may wrap the file in code of its own.
    """
    file = model.file
    if not file or file.suffix.lower() != ".onnx" or weights or code_digests(model.module, file):
        return None
    return Fingerprint.of(file)
