"""Whether campaigns test the same thing on the same model, so that they can be merged."""

from collections.abc import Callable, Mapping
from itertools import combinations

import numpy as np

from fuzzcore.corpus.alignment import SeedUnion
from fuzzcore.corpus.changes.geometry import Space, united_feature, united_space
from fuzzcore.corpus.identity import Identity, ModelDigests, identify
from fuzzcore.corpus.schema.header import Header, changes
from fuzzcore.corpus.state import CorpusState
from fuzzcore.errors import InputError
from fuzzcore.settings.declarations import Trait, flag_name, settings_with
from fuzzcore.util.paths import portable_spec

_HINT = (
    "Only campaigns that test the same thing can be merged. `fuzzcore resume` can change a radius "
    "or a component, and `fuzzcore add` takes in another campaign's data without its findings."
)


def require_same_definition(sources: Mapping[str, CorpusState]) -> None:
    """Raise InputError if two campaigns, which are given by their names, test other things."""
    _require_agreement(sources, lambda one, other: difference_between(sources[one], sources[other]))


def require_same_answers(sources: Mapping[str, CorpusState], seeds: SeedUnion) -> None:
    """Raise InputError if the seeds that two campaigns share show that their models differ."""
    _require_agreement(sources, lambda one, other: _other_answers(sources, seeds, one, other))


def _require_agreement(
    sources: Mapping[str, CorpusState], difference: Callable[[str, str], str | None]
) -> None:
    for one, other in combinations(sources, 2):
        if reason := difference(one, other):
            has_scores = sources[one].header.levels or sources[other].header.levels
            hint = (
                "Make both with `conditions`, with the same model and flags."
                if has_scores
                else _HINT
            )
            raise InputError(f"{one} and {other} cannot be merged: {reason}.", hint)


def difference_between(one: CorpusState, other: CorpusState) -> str | None:
    """Return in words why two campaigns cannot be merged, or None if they can."""
    a, b = one.header, other.header
    if not have_same_model(a, b):
        return f"they test other models or weights ({a.model} and {b.model})"
    if bool(a.levels) != bool(b.levels):
        return "only one of them holds the scores of `conditions`"
    if a.levels and (a.levels, a.settings["rng"]) != (b.levels, b.settings["rng"]):
        return "their --levels or their --rng differ"
    if portable_spec(a.task.spec) != portable_spec(b.task.spec):
        return f"--task is {a.task.spec} in one and {b.task.spec} in the other"
    if a.task.code != b.task.code:
        return f"the code of the task '{a.task.name}' differs"
    if a.outputs != b.outputs:
        return "they know of different numbers of classes, which --classes would have settled"
    forms = {
        (header.labelled, table.labels.shape[1:], table.labels.dtype, table.targets is None)
        for header, table in ((a, one.table), (b, other.table))
    }
    if len(forms) > 1:
        return "their labels differ in kind, or only one has labels or targets"
    if united_space(a.space, b.space) is None:
        return _other_space(a.space, b.space)
    for key in settings_with(Trait.SAME_IN_MERGE):
        ours, theirs = a.settings.get(key), b.settings.get(key)
        if ours != theirs:
            return f"{flag_name(key)} is {ours} in one and {theirs} in the other"
    for flag in a.extra_models:
        ours, theirs = ([(o.digest, o.options) for o in h.extra_models[flag]] for h in (a, b))
        if ours != theirs:
            return f"their models of --{flag} differ"
    ours, theirs = (h.specs_by_name("oracle").items() for h in (a, b))
    if {(n, portable_spec(s)) for n, s in ours} != {(n, portable_spec(s)) for n, s in theirs}:
        ours, theirs = (" and ".join(h.settings["oracle"]) for h in (a, b))
        return f"their oracles differ: {ours} in one, and {theirs} in the other"
    for kind in ("mutator", "coverage"):
        ours, theirs = a.specs_by_name(kind), b.specs_by_name(kind)
        for name in sorted(ours.keys() & theirs.keys()):
            if portable_spec(ours[name]) != portable_spec(theirs[name]):
                return f"'{name}' is {ours[name]} in one and {theirs[name]} in the other"
    if change := next(changes(a, b), None):
        return str(change)
    if a.layer_map and b.layer_map and a.settings.get("layers") != b.settings.get("layers"):
        return "their --layers differ"
    ours, theirs = one.class_names or [], other.class_names or []
    if ours[: len(theirs)] != theirs[: len(ours)]:
        return "they number the classes differently, which --classes would have settled"
    return None


def _other_space(one: Space, other: Space) -> str:
    """Return in words how two spaces that cannot be united differ."""
    ours, theirs = ([each["name"] for each in space.get("features", ())] for space in (one, other))
    if one["shape"] != other["shape"] or not (ours and theirs):
        return "the shapes, the bounds or the grids of their seeds differ"
    column = next(n for n in range(len(ours)) if united_feature(one, other, n) is None)
    if ours[column] != theirs[column]:
        return f"column {column} is '{ours[column]}' in one and '{theirs[column]}' in the other"
    return f"they declare other bounds, values or kinds for the feature '{ours[column]}'"


def _other_answers(
    sources: Mapping[str, CorpusState], seeds: SeedUnion, one: str, other: str
) -> str | None:
    """Return in words why two campaigns may be of different models, going by their shared seeds."""
    a, b = sources[one], sources[other]
    _, ours, theirs = np.intersect1d(seeds.places[one], seeds.places[other], return_indices=True)
    both = a.table.has_input[ours] & b.table.has_input[theirs]
    if not both.any():
        is_same = identify(a.header, ModelDigests.of(b.header)) is Identity.SAME
        return None if is_same else "their models' code differs, and they share no seed to compare"
    scores = a.table.scores[ours[both]], b.table.scores[theirs[both]]
    # Either header may have seen that the model is nondeterministic.
    pairs = (a.header, b.header), (b.header, a.header)
    if Identity.SAME not in (identify(x, ModelDigests.of(y), scores=scores) for x, y in pairs):
        return "their models answer differently for the seeds"
    return None


def have_same_model(one: Header, other: Header) -> bool:
    """Return whether two campaigns test one model: with the same id, or the same model file.

    `resume --new-model` gives a model a new id, even if its weights are the same.
    """
    return one.model_id == other.model_id or ModelDigests.of(one).is_same_file(other)
