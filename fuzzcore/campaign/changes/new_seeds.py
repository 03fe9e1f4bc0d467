"""Reading more seeds for a campaign, in the form and with the class numbers of its own."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fuzzcore.campaign.loading import LoadedModels
from fuzzcore.campaign.seeds import LoadedSeeds, SeedLoader
from fuzzcore.corpus.changes.geometry import united_space
from fuzzcore.corpus.changes.seeds import ids_by_input, input_digest
from fuzzcore.corpus.schema.groups import groups_at
from fuzzcore.corpus.schema.header import Header
from fuzzcore.corpus.state import CorpusState
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.arrays import is_on_grid, to_levels
from fuzzcore.inputs.classes import CLASSES_HINT, ClassNames
from fuzzcore.inputs.features import declared_features, join_first
from fuzzcore.inputs.prepare import PreparedInputs
from fuzzcore.inputs.space import EIGHT_BIT, space_from_json
from fuzzcore.settings.declarations import Settings
from fuzzcore.settings.parsing import parse_settings
from fuzzcore.util.paths import restore_spec

_GEOMETRY = ("size", "resize", "crop")
_LABEL_FILES = (".csv", ".tsv", ".txt", ".json", ".npy", ".npz", ".gz", ".parquet", ".xlsx")
_NAMES_SHOWN = 8


def read_new_seeds(
    header: Header,
    class_names: Sequence[str],
    by: Sequence[str],
    settings: Settings,
    models: LoadedModels,
) -> LoadedSeeds:
    """Read `settings.seeds` as the campaign's first seeds were read, unless the settings differ.

    `by` are the columns by which the campaign groups its seeds. The new seeds may lack them.
    """
    settings = replace(
        settings, **_as_before(header, settings), task=restore_spec(header.task.spec)
    )
    classes = ClassNames(list(class_names), are_given=True) if class_names else None
    features = declared_features(header.space) or None
    shape = header.space["shape"]
    size = (shape[1], shape[2]) if header.space["input"] == "image" else None
    loader = SeedLoader(
        models.registry, settings, models.target, classes, features, size, header.task.label_form
    )
    loaded = loader.seeds(by, may_lack=True)
    if header.labelled and loaded.labels is None:
        raise InputError(
            "the new seeds have no labels, and the campaign's seeds have.",
            "Save labels with them, or name theirs with --label.",
        )
    if not header.labelled and loaded.labels is not None:
        log.warning(
            "the labels of the new seeds are not used, since the campaign's seeds have none.\n"
            "The model's own answers are taken as right, for these seeds too."
        )
        loaded = replace(loaded, labels=None)
    names = loaded.task.options.classes
    is_renumbered = bool(class_names) and (names.names or [])[: len(class_names)] != class_names
    # Each format of label files has its own way to number classes, which only names can settle.
    formats = {
        form.get("format") for form in (header.task.label_form, loaded.task.options.label_form)
    }
    is_renumbered |= len(formats - {None}) > 1 and not (class_names or settings.classes)
    if header.labelled and (names.are_guessed or is_renumbered):
        known = join_first(class_names, _NAMES_SHOWN) or "by number"
        raise InputError(
            f"the new labels are not the campaign's classes, which are {known}.", CLASSES_HINT
        )
    return replace(loaded, inputs=_in_space(loaded.inputs, header))


def without_known(loaded: LoadedSeeds, state: CorpusState) -> LoadedSeeds | None:
    """Return the seeds that the campaign lacks, each once, or None if there are none.

    A seed that was dropped counts as new if its label differs, so that a label can be corrected.
    """
    table, inputs, labels = state.table, loaded.inputs, loaded.labels
    if table.targets is not None and loaded.targets is None:
        raise InputError(
            "the campaign's seeds have targets, and the new ones none.", "Save theirs."
        )
    known, is_dropped = ids_by_input(table, state.seeds), table.dropped
    new: dict[bytes, int] = {}
    dropped, conflicts = 0, []

    def has_label(others: Any, other: int, row: int) -> bool:
        return labels is None or np.array_equal(others[other], labels[row])

    for row, digest in enumerate(map(input_digest, inputs.compact)):
        twins = known.get(digest, [])
        same = [seed for seed in twins if has_label(table.given_labels, seed, row)]
        if same:
            dropped += bool(is_dropped[same].all())
        elif not is_dropped[twins].all():
            conflicts.append(table.name(next(n for n in twins if not is_dropped[n])))
        elif not has_label(labels, new.setdefault(digest, row), row):
            raise InputError(
                f"rows {inputs.rows[new[digest]]} and {inputs.rows[row]} of the new seeds have "
                "the same input, and different labels.",
                "Remove the one that is wrong.",
            )
    if repeated := len(inputs.compact) - len(new):
        undo = (
            f" {dropped:,} of those are dropped: `drop --undo` takes them back." if dropped else ""
        )
        log.info(f"{repeated:,} of the seeds are left out, as the campaign has them.{undo}")
    if conflicts:
        log.warning(
            f"the new data has other labels for these seeds: {join_first(conflicts, _NAMES_SHOWN)}."
            "\nThe campaign keeps its own. To use the new labels, drop those seeds and add again."
        )
    if not new:
        return None
    rows = list(new.values())
    names = inputs.names and [inputs.names[row] for row in rows]
    return replace(
        loaded,
        inputs=replace(inputs, compact=inputs.compact[rows], rows=inputs.rows[rows], names=names),
        labels=None if labels is None else labels[rows],
        targets=None if table.targets is None or loaded.targets is None else loaded.targets[rows],
        groups=groups_at(loaded.groups, rows),
    )


def _as_before(header: Header, settings: Settings) -> dict[str, Any]:
    """Return the flags with which the first seeds were read, less those that are given now."""
    typed = header.seed_arguments
    keys = [] if any(getattr(settings, key) for key in _GEOMETRY) else list(_GEOMETRY)
    # A file or a folder of labels belongs to the first seeds alone.
    is_file = Path(typed.get("label", "")).suffix.lower() in _LABEL_FILES
    if not (settings.label or is_file or header.task.label_form.get("format")):
        keys.append("label")
    if settings.ignore is None:
        keys.append("ignore")
    return parse_settings({key: typed.get(key) for key in keys})


def _in_space(inputs: PreparedInputs, header: Header) -> PreparedInputs:
    """Return the inputs in the form in which the campaign stores its own, or raise `InputError`."""
    space, compact = space_from_json(header.space, torch.device("cpu")), inputs.compact
    mismatch = InputError(
        f"each new seed is {inputs.space}, and each of the campaign's is {space}.",
        "Save them in the same form, or pass --size, --resize or --crop for images.",
    )
    if inputs.space.shape != space.shape:
        raise mismatch
    if inputs.space.is_padded and not space.is_padded:
        raise InputError(
            "the new seeds would need padding, and the campaign's own seeds have none.",
            "Save them in the campaign's proportions, stretch them with --size, or start a new "
            "campaign with all the seeds.",
        )
    if space.features:
        if united_space(header.space, inputs.space.to_json()) is None:
            raise InputError(
                "the new seeds have other features than the campaign's.", mismatch.hint
            )
        return inputs
    # A few rows may not show that they are pixels, or that they lie on no grid.
    if compact.dtype == np.uint8 and not space.levels:
        compact = compact / np.float32(EIGHT_BIT)
    elif compact.dtype != np.uint8:
        is_unit = compact.min() >= 0 and compact.max() <= 1
        if not is_unit or (space.levels and not is_on_grid(compact)):
            raise mismatch
        compact = to_levels(compact) if space.levels else compact
    return replace(inputs, space=space, compact=compact)
