"""What `resume` is asked to change, and the header that the campaign would then have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from fuzzcore.campaign.loading import LoadedModels, load_models, require_known_preprocessing
from fuzzcore.campaign.model_paths import load_stored_models, settings_for
from fuzzcore.campaign.signed_specs import SIGNED, SignedSpecs
from fuzzcore.campaign.stored_plugins import stored_registry
from fuzzcore.corpus.schema.header import Header, MutatorInfo
from fuzzcore.errors import InputError
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.options import ComponentSpec, parse_spec
from fuzzcore.settings.declarations import KINDS, Settings, Trait, settings_with
from fuzzcore.target.model import Model
from fuzzcore.util.paths import shown_spec, stored_spec

#: What the header says of a new mutator until that has been made.
_UNMADE = MutatorInfo("ball", "")


@dataclass(frozen=True)
class ChangeRequest:
    """The CHANGEABLE settings that the user has given to `resume`."""

    values: Mapping[str, Any]

    @classmethod
    def split_from(cls, given: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Return the request among some parsed settings, and the other settings."""
        keys = settings_with(Trait.CHANGEABLE)
        others = {key: value for key, value in given.items() if key not in keys}
        return cls({key: given[key] for key in keys if key in given}), others

    def __bool__(self) -> bool:
        return bool(self.values)

    def plan(self, header: Header, registry: Registry) -> tuple[Header, list[str]]:
        """Return the header with the new radius and names, and a phrase for each change.

        Asking for what the campaign has already changes nothing. The new components have not been
        made, so the header does not yet have what they declare.
        """
        if header.levels:
            raise InputError(
                "this corpus holds the scores of `conditions`, and no search to change.",
                "Run `conditions` with other transformations and another -o, and `merge` the two.",
            )
        if not header.components.searching:
            raise InputError(
                "this corpus holds only sweeps or verifications, and no search to change.",
                "Run `sweep` or `verify` with the same -o for another claim, or start a `run`.",
            )
        phrases = []
        if (radius := self.values.get("radius")) and radius != header.settings["radius"]:
            phrases.append(f"changed the radius from {header.settings['radius']:g} to {radius:g}")
            header = replace(header, settings=header.settings | {"radius": radius})
        for key in (key for key in SIGNED if key in self.values):
            before = _present(header, key)
            after = self._edited(header, key, registry)
            phrases += [f"removed the {KINDS[key]} {n}" for n in before if n not in after]
            phrases += [
                f"added the {KINDS[key]} {shown_spec(spec).partition('/')[2]}"
                for name, spec in after.items()
                if before.get(name) != spec
            ]
            header = _with_specs(header, key, after)
        return header, phrases

    def _edited(self, header: Header, key: str, registry: Registry) -> dict[str, str]:
        """Return the stored specs by name that the campaign is to have for the setting `key`."""
        if not self.values[key]:  # That is --coverage none.
            return {}
        signed, specs = SignedSpecs.of(self.values[key]), _present(header, key)
        stored = header.specs_by_name(key)
        for text in signed.plain:
            if parse_spec(registry, KINDS[key], text).name not in specs:
                raise InputError(
                    f"--{key} {text} does not say what to change in a campaign that has begun.",
                    f"Write --{key} +{text} to add it, and --{key}=-NAME to remove another.",
                )
        for name in signed.removed:
            if name not in specs and not (name in stored and _is_removed(header, key, name)):
                signed.refuse_unknown(key, name, specs)
            specs.pop(name, None)
        for text in (*signed.plain, *signed.added):
            # A bare name stands for the campaign's own component, with its options.
            if text in stored and text not in signed.removed and not _is_proof(header, key, text):
                specs[text] = stored[text]
                continue
            spec = parse_spec(registry, KINDS[key], text)
            if _is_proof(header, key, spec.name):
                raise InputError(
                    f"a sweep or a verification of this campaign is called '{spec.name}'.",
                    f"Give the mutator a name of its own: --mutator +{_renamed(spec)}",
                )
            for replaced in getattr(spec.entry.value, "replaces", ()):
                specs = {n: s for n, s in specs.items() if _entry_name(s) != replaced}
            specs[spec.name] = stored_spec(spec.spec)
        if not specs and key != "coverage":
            raise InputError(
                f"the campaign would be left without any {KINDS[key]}.",
                f"Add another in the same command, with --{key} +NAME.",
            )
        return specs


def plan_changes(
    header: Header, given: Mapping[str, Any], places: Sequence[Path]
) -> tuple[ChangeRequest, Header, Settings]:
    """Return what `given` asks to change, and the header and the settings after that change.

    The request is empty if the campaign is as `given` asks already.
    """
    request, others = ChangeRequest.split_from(given)
    if request:
        saved = settings_for(header, {}, places).plugin
        others["plugin"] = _with_saved_plugins(saved, others.get("plugin", []))
        header, phrases = request.plan(header, stored_registry(header, others["plugin"]))
        request = request if phrases else ChangeRequest({})
    if request and others.get("new_model"):
        raise InputError(
            "a campaign cannot get a new model and another change at once.",
            "Resume with --new-model first, and then again with the change.",
        )
    return request, header, settings_for(header, others, places)


def load_with_new_models(
    header: Header,
    settings: Settings,
    listeners: Sequence[object],
    model: Model | None,
    command: Sequence[object],
    may_add: bool,
) -> LoadedModels:
    """Load a campaign's models. If `may_add`, a first surrogate or generator joins them."""
    flags = ("surrogate", "generator") if may_add else ()
    new = [flag for flag in flags if getattr(settings, flag) and not header.extra_models[flag]]
    without: dict[str, Any] = {flag: [] for flag in new}
    models = load_stored_models(header, replace(settings, **without), listeners, model, command)
    if not new:
        return models
    more = load_models(models.registry, settings, models.specs, models.target)
    require_known_preprocessing(settings, more)
    return replace(models, extra={**models.extra, **{flag: more.extra[flag] for flag in new}})


def _with_saved_plugins(saved: list[Any], given: list[Any]) -> list[Any]:
    """Return the plugins of a campaign that is given more. A given file replaces its namesake."""
    names = {Path(each).name for each in given if isinstance(each, str | Path)}
    return [*(each for each in saved if Path(each).name not in names), *given]


def _present(header: Header, key: str) -> dict[str, str]:
    """Return the specs by name that the user can remove."""
    specs, infos = header.specs_by_name(key), header.components.mutators
    return {name: spec for name, spec in specs.items() if key != "mutator" or infos[name].searches}


def _is_removed(header: Header, key: str, name: str) -> bool:
    return key == "mutator" and header.components.mutators[name].is_removed


def _is_proof(header: Header, key: str, name: str) -> bool:
    return key == "mutator" and header.components.mutators.get(name, _UNMADE).proof_only


def _entry_name(spec: str) -> str:
    return spec.partition(":")[0].rpartition("/")[2]


def _renamed(spec: ComponentSpec) -> str:
    return spec.with_defaults({"as": f"{spec.name}2"}, force=True).partition("/")[2]


def _with_specs(header: Header, key: str, specs: Mapping[str, str]) -> Header:
    """Return the header in which just these components of one kind take part in the search."""
    parts = header.components
    if key != "mutator":
        names: dict[str, Any] = {"oracles" if key == "oracle" else "trackers": list(specs)}
        settings = header.settings | {key: list(specs.values())}
        return replace(header, settings=settings, components=replace(parts, **names))
    infos = dict.fromkeys(parts.mutators | dict.fromkeys(specs), _UNMADE) | parts.mutators
    for name, info in infos.items():
        if not info.proof_only and info.is_removed == (name in specs):
            infos[name] = replace(info, removals=info.removals + 1, excluded=[])
    return header.with_mutators(infos, header.specs_by_name(key) | dict(specs))
