"""`run --resume`: one command line that starts a campaign, and goes on with it when run again."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fuzzcore.campaign.code import Code
from fuzzcore.campaign.intake import Intake
from fuzzcore.campaign.resume import ProofCheck, resume
from fuzzcore.campaign.settings import DEFINING, KINDS, Resumption, Settings
from fuzzcore.campaign.sources import load_model
from fuzzcore.campaign.start import require_essentials, start, with_preset
from fuzzcore.corpus import folder
from fuzzcore.corpus.access import snapshot
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.seeds import StoredSeeds
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import InputError, log
from fuzzcore.paths import stored_spec, usable_spec
from fuzzcore.registry.discovery import Registry


def run(
    given: Mapping[str, Any], watchers: Sequence[object] = (), *, check_proofs: ProofCheck
) -> Summary:
    """`given` comes from `user_settings`. `watchers` are plugins that are not remembered."""
    corpus, checkpoint = require_essentials(given), given.get("checkpoint")
    has_checkpoint = bool(checkpoint and checkpoint.exists())
    if not (given.get("resume") and (folder.has_corpus(corpus) or has_checkpoint)):
        if has_checkpoint:
            folder.require_vacant(corpus)
            raise InputError(
                f"--checkpoint {checkpoint} exists, and a new campaign never overwrites one.",
                "Add --resume to go on from it, or name another file.",
            )
        return start(given, watchers)
    is_here = folder.has_corpus(corpus)
    source = Corpus(corpus if is_here else given["checkpoint"])
    if not source.header.components.searching:
        raise _another(source.path, "it was made by a sweep or a verification")
    registry = Registry(given.get("plugin", ()))
    settings = _same_settings(source, given, registry)
    model = load_model(registry, settings.model, settings.weights)
    _require_same_seeds(source, Intake(registry, settings, model))
    log.info(f"going on with the campaign in {source.path}.")
    # The limits may be a preset's.
    wanted = given.keys() | {"samples", "queries", "time", "plateau", "plugin", "weights"}
    again = {key: getattr(settings, key) for key in wanted & Resumption.model_fields.keys()}
    again.setdefault("workers", None)
    return resume(
        source,
        again,
        watchers,
        None if is_here else corpus,
        are_totals=True,
        model=model,
        check_proofs=check_proofs,
    )


def require_same_campaign(
    source: Corpus, given: Mapping[str, Any], code: Code | None = None
) -> None:
    """With `code`, the model is not loaded again."""
    registry = code.registry if code else Registry(given.get("plugin", ()))
    settings = _same_settings(source, given, registry)
    model = code.model if code else load_model(registry, settings.model, settings.weights)
    _require_same_seeds(source, Intake(registry, settings, model))


def _same_settings(source: Corpus, given: Mapping[str, Any], registry: Registry) -> Settings:
    stored = source.header.settings
    stored = stored | {"mutator": stored["mutator"][: source.header.components.searching]}
    settings, choices = with_preset(registry, given)
    asked = {key: given[key] for key in DEFINING if key in given.keys() - Resumption.model_fields}
    asked |= {key: specs for key, specs in choices.specs().items() if key in given}
    if "preset" in given:
        asked["preset"] = settings.preset
    for key, value in asked.items():
        old = stored.get(key)
        if key in KINDS:  # `stored_spec` also notes the paths, for a user who is new here
            is_same = list(map(stored_spec, value)) == old
            old = value if is_same else list(map(usable_spec, stored[key]))
        if value != old:
            raise _another(source.path, f"--{key.replace('_', '-')} was {old}")
    return settings


def _require_same_seeds(source: Corpus, intake: Intake) -> None:
    seeds = intake.seeds()
    with snapshot(source.path) as records:
        old = StoredSeeds.read(records, source.header)
        is_same = len(seeds.compact) == len(old.table) and all(
            np.array_equal(seeds.compact[seed], old.one(records, seed))
            for seed in np.flatnonzero(old.table.whole).tolist()
        )
    if seeds.labels is not None or source.header.labelled:
        is_same &= seeds.labels is not None and np.array_equal(seeds.labels, old.table.labels)
    if not is_same:
        raise _another(source.path, "its seeds or labels were others")


def _another(path: Path, how: str) -> InputError:
    return InputError(
        f"{path} holds another campaign: {how}.",
        "Repeat the command that began it, or name new paths for a new one.",
    )
