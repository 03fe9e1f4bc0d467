"""Writing a campaign's header, and checking that its plugins still declare what it has stored."""

import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import torch

from fuzzcore.campaign.build import Components, ComponentSpecs
from fuzzcore.campaign.harness import Harness
from fuzzcore.campaign.loading import model_name
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.schema import header as schema
from fuzzcore.corpus.schema.header import (
    Change,
    Declaration,
    Header,
    MutatorInfo,
    OtherModel,
    TaskInfo,
)
from fuzzcore.engine.guards import GuardedOracle
from fuzzcore.engine.mutator_guard import GuardedMutator
from fuzzcore.errors import InputError
from fuzzcore.inputs.frame import Frame
from fuzzcore.inputs.images import Fit
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.registry.options import option_values
from fuzzcore.settings.declarations import KINDS, SETTINGS, Settings, Trait, settings_with
from fuzzcore.target.digests import class_digest
from fuzzcore.util.paths import without_folders

#: The placeholder that `with_proof_mutator` puts in a header until the mutator has been made.
_NOT_YET_STATED = MutatorInfo("transform", "", proof_only=True)
_MODEL_ID_LENGTH = 12


def new_header(
    harness: Harness, components: Components, excluded: Mapping[str, list[int]]
) -> Header:
    """Return the header of a new campaign, once its model has run and its components are made.

    `excluded` is the result of `prepare_mutators`.
    """
    settings, setup, models = harness.settings, harness.setup, harness.models
    task, layer_map = setup.task_plugin, harness.model_info._layer_map
    keys = ["preset", *settings_with(Trait.STORED)]
    stored = {key: getattr(settings, key) for key in keys if key not in KINDS}
    # The mean and std are stored as they are used, since the model may supply its own.
    stored["mean"], stored["std"] = harness.target.preprocess.normalisation
    present = {spec.name for spec in models.specs.by_kind["mutator"]}
    mutators, oracles = [m for m in components.mutators if m.name in present], components.oracles
    fit = Fit(settings.size, settings.resize, settings.crop) or models.target.fit
    infos = {
        m.name: replace(m.info(n >= components.searching), excluded=excluded.get(m.name, []))
        for n, m in enumerate(mutators)
    }
    header = Header(
        id=uuid.uuid4().hex,
        revision=0,
        settings=stored | {"radius": setup.radius, "task": task.name} | models.specs.as_settings(),
        components=schema.Components(
            mutators=infos,
            oracles=[oracle.name for oracle in oracles],
            trackers=[tracker.name for tracker in components.trackers],
            ball=str(setup.ball),
            claim=claim_of_all(oracles),
        ),
        task=TaskInfo(
            task.name,
            task.spec,
            task.answer_kind,
            task.state_dict(),
            class_digest(type(task)),
            dict(task.options.label_form),
            bool(task.has_gallery),
            str(task.score_name),
            bool(task.score_is_error),
            bool(task.tests_enough(setup.seeds.labels)),
        ),
        space=setup.space.to_json(),
        outputs=setup.outputs,
        labelled=setup.seeds.labelled,
        profiled=settings.profile is not None,
        model=model_name(settings.model),
        weights=settings.weights.name if settings.weights else None,
        plugins=plugin_names(settings),
        seed_arguments=_typed_flags(settings),
        model_id=models.digests.weights[:_MODEL_ID_LENGTH],
        weights_digest=models.digests.weights,
        definition_digest=models.digests.definition,
        fingerprint=models.digests.fingerprint,
        extra_models=extra_models_of(harness),
        model_traits=harness.target.traits_json(),
        layer_map=layer_map.to_json() if layer_map else None,
        versions={"fuzzcore": version("fuzzcore"), "torch": str(torch.__version__)},
        frame=frame_of(fit, setup),
    )
    return with_declarations(header, models.specs, mutators, oracles)


def extra_models_of(harness: Harness) -> dict[str, list[OtherModel]]:
    """Return what a header stores of the models of --against, --surrogate and --generator."""
    extra = {flag: [each.facts for each in loaded] for flag, loaded in harness.models.extra.items()}
    if generator := harness.setup.generator:
        extra["generator"] = [replace(extra["generator"][0], sample=generator.sample)]
    return extra


def plugin_names(settings: Settings) -> list[str]:
    """Return the names of the plugins that are files."""
    return [Path(each).name for each in settings.plugin if isinstance(each, str | os.PathLike)]


def claim_of_all(oracles: Sequence[GuardedOracle]) -> str:
    """Return in words what all these oracles require of a sample."""
    return ", and ".join(map(_claim_of, oracles))


def frame_of(fit: Fit, setup: Setup) -> Frame | None:
    """Return where a campaign's images lie in a file that `fit` is applied to, or else None."""
    if setup.space.kind != "image":
        return None
    shape = setup.shape[1], setup.shape[2]
    return Frame(*shape) if fit.pads and not fit.result else fit.frame(shape)


def require_unchanged_plugins(
    header: Header,
    specs: ComponentSpecs,
    mutators: Sequence[GuardedMutator],
    oracles: Sequence[GuardedOracle],
) -> None:
    """Refuse components whose limits or claims have changed. The findings would not fit them."""
    refuse_changes(schema.changes(header, with_declarations(header, specs, mutators, oracles)))


def refuse_changes(changes: Iterable[Change]) -> None:
    """Raise `InputError` for the first of these changes, if there is any."""
    for what, old, new in changes:
        raise InputError(
            f"a plugin has changed {what} since the campaign began, from {old} to {new}.",
            "Restore the plugin as it was then, or start a new campaign with `run`.",
        )


def _claim_of(oracle: GuardedOracle) -> str:
    return without_folders(str(oracle.component.claim or f"passes the oracle '{oracle.name}'"))


def with_declarations(
    header: Header,
    specs: ComponentSpecs,
    mutators: Sequence[GuardedMutator],
    oracles: Sequence[GuardedOracle],
) -> Header:
    """Return the header with what these components declare now, in place of what it has stored."""
    by_key = {f"{kind}/{s.name}": s for kind, of_kind in specs.by_kind.items() for s in of_kind}
    parts = header.components
    infos, declared = dict(parts.mutators), dict(parts.declared)
    for mutator in (each for each in mutators if f"mutator/{each.name}" in by_key):
        key, stored = f"mutator/{mutator.name}", infos[mutator.name]
        declared[key] = Declaration(option_values(by_key[key]), admits=mutator.implements("admits"))
        if stored != _NOT_YET_STATED:
            kept = {name: getattr(stored, name) for name in ("excluded", "removals", "spec")}
            infos[mutator.name] = replace(mutator.info(stored.proof_only), **kept)
    for oracle in oracles:
        key = f"oracle/{oracle.name}"
        # A later release may reword a built-in claim. A plugin task's claim is the plugin's.
        is_built_in = by_key[key].entry.package == PROJECT and header.task.spec.startswith(
            f"{PROJECT}/"
        )
        context = [*sorted(oracle.setup.regions), *(model.name for model in oracle.setup.against)]
        claim = None if is_built_in else _claim_of(oracle)
        declared[key] = Declaration(option_values(by_key[key]), claim, context)
    if oracles:
        parts = replace(
            parts, compares_seeds=any(each.component.compares_seeds for each in oracles)
        )
    return replace(header, components=replace(parts, mutators=infos, declared=declared))


def _typed_flags(settings: Settings) -> dict[str, str]:
    """Return the AS_TYPED settings that are set, as text for the command that the report shows."""
    values = {key: getattr(settings, key) for key in settings_with(Trait.AS_TYPED)}
    return {
        key: _as_typed(key, value)
        for key, value in values.items()
        if value is not None and value is not False
    }


def _as_typed(key: str, value: object) -> str:
    """Return a setting's value as a user would type it, but without folders.

    A switch has no text. An object from Python is replaced by its setting's name in capitals.
    """
    traits = SETTINGS[key].traits
    if value is True:
        return ""
    if not traits & (Trait.PATH | Trait.MAYBE_PATH):
        return (
            "x".join(map(str, value)) if isinstance(value, tuple) else without_folders(str(value))
        )
    if not isinstance(value, str | os.PathLike):
        return key.upper()
    is_path = key == "seeds" or os.path.exists(Path(value).expanduser())  # noqa: PTH110
    return Path(value).absolute().name if is_path else without_folders(str(value))
