"""The seeds and their labels: read from SEEDS, or taken from a corpus."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fuzzcore.campaign.loading import named_task, plugin_for
from fuzzcore.campaign.tasks import choose_task, make_task, storable, takes_text, task_options
from fuzzcore.contracts.task import Task
from fuzzcore.corpus.schema.groups import Groups, groups_at
from fuzzcore.corpus.state import CorpusState
from fuzzcore.engine.label_motion import moves_labels
from fuzzcore.errors import InputError, is_out_of_memory
from fuzzcore.inputs.arrays import check_array, check_sparse, is_sparse, seeds_from_python, to_numpy
from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.class_lists import read_classes
from fuzzcore.inputs.classes import ClassNames, exported_classes
from fuzzcore.inputs.exports import Export, are_exported_images, find_export
from fuzzcore.inputs.features import Feature, join_first, read_features
from fuzzcore.inputs.groups import asked_columns, checked_columns, column_names, texts_at
from fuzzcore.inputs.images import Fit
from fuzzcore.inputs.limits import check_size
from fuzzcore.inputs.named_tables import has_titles, in_order, split_table
from fuzzcore.inputs.placement import Placement
from fuzzcore.inputs.prepare import PreparedInputs, PrepareOptions, prepare
from fuzzcore.inputs.reader import SeedData, SeedOptions
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import space_from_json
from fuzzcore.inputs.text import positions_of
from fuzzcore.registry.discovery import Registry
from fuzzcore.settings.declarations import Settings
from fuzzcore.target.executor import TARGET
from fuzzcore.target.model import Model
from fuzzcore.target.table_inputs import begins_with_embedding
from fuzzcore.target.wrapping import BlackBox, takes_float32
from fuzzcore.util.csv import without_escape
from fuzzcore.util.parsing import shape_text
from fuzzcore.util.result import Progress, no_progress, throttled

_SECONDS_BEFORE_PROGRESS = 0.25
_NAMES_SHOWN = 30


@dataclass(frozen=True)
class LoadedSeeds:
    """The seeds that were read and prepared, with their task, before the model has run on them."""

    inputs: PreparedInputs
    task: Task
    #: `[seeds, ...]`, in the task's form, or None if the user gave none.
    labels: NDArray[Any] | None
    #: `[seeds]`: the classes that a targeted attack is to reach.
    targets: NDArray[np.int64] | None = None
    #: The number of scores that an earlier model of the campaign had, or 0.
    least_outputs: int = 0
    #: Shows the progress of their first run through the model.
    progress: Progress = no_progress
    #: For each column that the user groups the seeds by, one text for each seed.
    groups: Groups = field(default_factory=dict)


class SeedLoader:
    """Reads SEEDS and --profile as the settings and the model ask."""

    def __init__(
        self,
        registry: Registry,
        settings: Settings,
        model: Model,
        classes: ClassNames | None = None,
        features: Sequence[Feature] | None = None,
        earlier_size: tuple[int, int] | None = None,
        earlier_form: Mapping[str, Any] | None = None,
    ) -> None:
        """The last four are those of a stored campaign. The settings override them."""
        if settings.size and settings.resize:
            raise InputError(
                "--size and --resize cannot both be given.",
                "--size stretches images to one size. --resize sets their shorter side.",
            )
        self._registry, self._settings, self._model = registry, settings, model
        self._earlier_form = earlier_form or {}
        self._progress = throttled(
            lambda label, done, total: registry.notify(
                "fuzzcore_starting", task=label, done=done, total=total
            ),
            _SECONDS_BEFORE_PROGRESS,
        )
        self._classes = classes or ClassNames(list(model.classes) if model.classes else None)
        if settings.classes is not None:
            self._classes = read_classes(settings.classes)
        given = features if settings.features is None else read_features(settings.features)
        self._has_features = given is not None
        in_seeds, in_model = _features_for(model, given)
        shape = model.likely_shape()
        size = math.prod(filter(None, shape)) if shape and all(shape) else None
        is_size_declared = size is not None and model.input_shape is not None
        named = model.module.named_inputs if isinstance(model.module, BlackBox) else None
        dropped = named.dropped if named else ()
        self._reading = SeedOptions(
            *(settings.label, in_seeds, size, is_size_declared, settings.max_seeds, dropped),
            wants_text=takes_text(registry, named_task(settings, model)),
        )
        self._preparing = PrepareOptions(
            max_seeds=settings.max_seeds,
            features=in_model,
            has_model_features=given is None,
            is_normalised=bool(settings.mean or settings.std),
            takes_indices=begins_with_embedding(model.module),
            fit=Fit(settings.size, settings.resize, settings.crop, model.fit.method),
            model_fit=model.fit,
            shape=shape,
            progress=self._progress,
            earlier_size=earlier_size,
        )

    def seeds(
        self, by: Sequence[str] | Mapping[str, Sequence[Any]] = (), may_lack: bool = False
    ) -> LoadedSeeds:
        """Read SEEDS, and make the task that fits their labels.

        `by` names the columns of SEEDS to keep as groups, or gives each column's value for every
        row of SEEDS. With `may_lack`, a column that SEEDS lacks is left out with a warning.
        """
        given = by if isinstance(by, Mapping) else None
        reading = replace(self._reading, by=column_names(by), is_by_optional=may_lack)
        source, preparing = self._settings.seeds, self._preparing
        return self._load(source, reading, preparing, self._classes, None, given)

    def profile(self, seeds: LoadedSeeds) -> LoadedSeeds:
        """Read all of --profile, which must have the form of the seeds."""
        reading = replace(self._reading, max_seeds=None)
        preparing = replace(self._preparing, max_seeds=None)
        has_label_files = seeds.task.options.label_form.get("format")
        if reading.label and (has_label_files or Path(reading.label).is_file()):  # For the seeds.
            reading = replace(reading, label="none")
        classes, features = seeds.task.options.classes, seeds.inputs.space.features
        profile = self._load(self._settings.profile, reading, preparing, classes, features)
        ours, theirs = seeds.inputs.space, profile.inputs.space
        if (type(ours), ours.shape) != (type(theirs), theirs.shape):
            raise InputError(
                f"each input of --profile is {theirs}, but each seed is {ours}.",
                "Save the profile data in the same form as the seeds.",
            )
        return profile

    def _load(
        self,
        source: object,
        reading: SeedOptions,
        preparing: PrepareOptions,
        classes: ClassNames,
        order: Sequence[Feature] | None = None,
        groups: Mapping[str, Sequence[Any]] | None = None,
    ) -> LoadedSeeds:
        """Read a data set, let a task read its labels, and choose and prepare its rows.

        A table whose columns have the names of the features `order` is put in their order. `groups`
        are columns that the caller gives, in place of those that `reading.by` names.
        """
        with _within_memory():
            export = find_export(source)
            if export and export.labels and not reading.label:
                reading = replace(reading, label=str(export.labels.absolute()))
            if export and export.features:
                data, preparing = self._read_exported(source, export, reading, preparing)
            else:
                data = self._read(source, reading)
            if not export and are_exported_images(data):
                export = Export()
            # Labels that are names may add to the classes, so the task gets its own copy.
            classes = replace(classes, are_exported=False)
            if export and (reading.label or "label").lower() == "label":
                data = _with_exported_labels(data, export, classes)
            groups = groups or asked_columns(data, reading, source)
            return self._prepare(replace(data, groups=groups), preparing, classes, order)

    def _read_exported(
        self, source: object, export: Export, reading: SeedOptions, preparing: PrepareOptions
    ) -> tuple[SeedData, PrepareOptions]:
        """Read an export's rows. Without --features, its own features describe them."""
        wanted = reading.features or ()
        if not self._has_features:
            own = export.features_for(self._model.features or () if self._model.columns else ())
            in_seeds, in_model = _features_for(self._model, own, "the export")
            wanted = in_seeds or ()
            preparing = replace(preparing, features=in_model, has_model_features=False)
        data = self._read(source, replace(reading, features=export.to_read(wanted)))
        return export.renumbered(data, wanted), preparing

    def _prepare(
        self,
        data: SeedData,
        preparing: PrepareOptions,
        classes: ClassNames,
        order: Sequence[Feature] | None,
    ) -> LoadedSeeds:
        settings = self._settings
        x: Any = data.x
        is_array = isinstance(x, np.ndarray) or is_sparse(x)
        if is_array:
            x = check_array(x) if isinstance(x, np.ndarray) else check_sparse(x)
            data = self._in_order(replace(data, x=x), order or preparing.features)
        count = x.shape[0] if is_array else len(x)
        check_size((count,), 1, "SEEDS")
        if data.y is not None and (data.y.shape[:1] != (count,) or not data.y.size):
            raise InputError(
                f"there are {count:,} seeds, but their labels have the shape "
                f"{shape_text(data.y.shape)}.",
                "Save one label per row of x.",
            )
        columns = checked_columns(data.groups or {}, count)
        named, form = named_task(settings, self._model), data.label_form or {}
        options = task_options(settings, classes, bool(named), form)
        options = replace(options, ignore=settings.ignore, earlier_form=self._earlier_form)
        task = make_task(choose_task(self._registry, named, data.y, options), options)
        labels, places_labels = None, type(task).place_labels is not Task.place_labels
        if data.y is not None and not places_labels:
            labels = storable(task.read_labels(data.y), count, task)
        targets = None if data.targets is None else task.read_targets(data.targets, count)
        strata = labels if task.has_classes else None
        if task.has_gallery and labels is not None and preparing.max_seeds:
            strata = np.unique(labels, axis=0, return_inverse=True)[1].ravel()
        inputs = prepare(data, replace(preparing, letterboxes=places_labels), strata)
        require_exact(inputs, self._model.module, bool(settings.mean or self._model.mean), TARGET)
        labels, targets = (
            None if each is None else each[inputs.rows] for each in (labels, targets)
        )
        if data.y is not None and places_labels:
            placed = task.place_labels(data.y[inputs.rows], _placements(inputs, may_move=True))
            labels = storable(placed, len(inputs.rows), task)
        elif labels is not None and moves_labels(task):
            _placements(inputs, may_move=False)
        # A model that answers with names may add class names, unless the labels are class numbers.
        task.class_names = options.classes.names or ([] if labels is None else None)
        groups = texts_at(columns, inputs.rows)
        return LoadedSeeds(inputs, task, labels, targets, progress=self._progress, groups=groups)

    def _in_order(self, data: SeedData, features: Sequence[Feature] | None) -> SeedData:
        """Return a table with its columns in the order of `features`, if it has their names."""
        shape, described = np.shape(data.x), self._reading.features or ()
        if len(shape) != 2 or not features:
            return data
        names = [feature.name for feature in features]
        if not has_titles(data.columns) and len(described) == shape[1]:
            data = replace(data, columns=[feature.name for feature in described])
        if self._model.columns and has_titles(data.columns):
            _require_columns(names, data.columns or (), "SEEDS")
        elif self._model.columns and len(names) != shape[1]:
            raise InputError(
                f"each seed has {shape[1]:,} values, and the model takes {len(names):,} columns: "
                f"{join_first(names, _NAMES_SHOWN)}.",
                "Save just those, in that order, or save a table whose columns have titles.",
            )
        return in_order(data, names)

    def _read(self, source: object, options: SeedOptions) -> SeedData:
        """Return the data of a file, through the reader that accepts it, or of Python objects."""
        if isinstance(source, str | os.PathLike):
            text = str(Path(source).expanduser())
            with plugin_for(self._registry, "reader", "seeds file", text) as reader:
                data: SeedData = reader.read(text, options)
                y, targets = (None if v is None else to_numpy(v) for v in (data.y, data.targets))
                x = to_numpy(data.x) if isinstance(data.x, torch.Tensor) else data.x
                data = replace(data, x=x, y=y, targets=targets)
            if not data.columns:  # A reader that names the columns has chosen them already.
                data = split_table(data, options)
        else:
            labels = source[1] if isinstance(source, tuple) and len(source) > 1 else None
            data = seeds_from_python(source, self._progress)
            data = split_table(data, options, getattr(labels, "name", None))
        return data if options.wants_labels else replace(data, y=None)


#: Reads SEEDS with a loader, as `SeedLoader.seeds` does.
SeedReading = Callable[[SeedLoader], LoadedSeeds]


@contextmanager
def _within_memory() -> Iterator[None]:
    """Turn a lack of memory in the block into an `InputError`, also if a reader has wrapped it."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error.__cause__ or error):
            raise
        raise InputError(
            "the seeds do not fit in the memory that this process may use.",
            "Save fewer or smaller seeds, or allow it more memory. For image files and sparse "
            "arrays, --max-seeds will do.",
        ) from error


def _placements(inputs: PreparedInputs, may_move: bool) -> list[Placement]:
    """Return where each image lies. Raise `InputError` if its labels could not follow it there."""
    if may_move and not inputs.placements:
        raise InputError(
            f"the labels are places in images, and each seed is {inputs.space}.",
            "Save the seeds as image files, or as NxHxW or NxHxWxC.",
        )
    known = [
        each
        for each in inputs.placements
        if each and (may_move or each.source == each.resized == each.shape)
    ]
    if len(known) < len(inputs.placements):
        raise InputError(
            "the images would be resized or cropped, and their labels would not move with them.",
            "Save the images and their labels at the model's size, or pass --label none.",
        )
    return known


def _with_exported_labels(data: SeedData, export: Export, classes: ClassNames) -> SeedData:
    """Return an export with its labels as the model's class numbers, and tell `classes` so."""
    y = data.y
    if y is None or y.size != len(y):
        return data
    if y.dtype.kind == "U" and np.char.isdecimal(y).all():  # These are the names of folders.
        y = y.astype(np.int64)
    if y.dtype.kind == "U" and export.is_certain:
        return replace(data, y=np.reshape(list(map(without_escape, y.ravel().tolist())), y.shape))
    if y.dtype.kind not in "iuf" or (y % 1).any():
        return data
    if not export.is_certain:
        names = [export.names.get(label) for label in np.unique(y).tolist()]
        if any(name is None or classes.find(name) is None for name in names):
            return data
        return replace(data, y=np.array([export.names[label] for label in y.ravel().tolist()]))
    classes.are_exported = True
    if not classes.names:
        return replace(data, y=y)
    return replace(data, y=exported_classes(classes, y.ravel().astype(np.int64), export.names))


def _features_for(
    model: Model, given: Sequence[Feature] | None, source: str = "--features"
) -> tuple[Sequence[Feature] | None, Sequence[Feature] | None]:
    """Return the features to read from SEEDS, and the features in the order that the model takes.

    `given` are those of `--features`. They keep any categories that only the model knows.
    """
    if not model.columns:
        return given, given or model.features
    own = model.features or list(map(Feature, model.columns))
    if not given:
        return own, own
    merged = list(given)
    positions = _require_columns(model.columns, [feature.name for feature in given], source)
    for known, position in zip(own, positions, strict=True):
        feature = given[position]
        is_open = feature.kind in (None, "categorical") and not (feature.values or feature.numbers)
        if is_open and (known.values or known.numbers):
            merged[position] = replace(known, name=feature.name, frozen=feature.frozen)
    return merged, [merged[position] for position in positions]


def _require_columns(columns: Sequence[str], titles: Sequence[str], source: str) -> list[int]:
    """Return the positions of a model's `columns` among `titles`. Raise if any is missing."""
    positions = positions_of(columns, titles)
    if missing := [f"'{name}'" for name, at in zip(columns, positions, strict=True) if at is None]:
        raise InputError(
            f"{source} has no column {join_first(missing, _NAMES_SHOWN)}, which the model takes.",
            f"Use the names that the model was fitted on: {join_first(columns, _NAMES_SHOWN)}.",
        )
    return [position for position in positions if position is not None]


def stored_seeds(contents: CorpusState, device: torch.device) -> tuple[Ball, Seeds]:
    """Return a corpus's ball, and its seeds with the scores that its model gave them."""
    header, table = contents.header, contents.table
    labels, scores = (torch.tensor(array, device=device) for array in (table.labels, table.scores))
    targets = None if table.targets is None else torch.tensor(table.targets, device=device)
    compact = torch.from_numpy(contents.seeds).to(device)
    space = space_from_json(header.space, device)
    ball = Ball(space, header.settings["norm"], header.settings["radius"])
    seeds = Seeds(compact, labels, scores, header.labelled, targets)
    return ball, with_history(seeds, contents)


def with_history(seeds: Seeds, contents: CorpusState) -> Seeds:
    """Return a corpus's seeds with their names, and which were dropped and which came first."""
    table, is_dropped = contents.table, contents.table.dropped
    if contents.header.task.has_gallery:  # No other model could answer a seed that is lost.
        is_dropped = is_dropped | ~table.has_input
    dropped = torch.from_numpy(is_dropped).to(seeds.compact.device) if is_dropped.any() else None
    return replace(seeds, dropped=dropped, _first=contents.header.first_seeds, _name_of=table.name)


def unscored(contents: CorpusState, task: Task, ids: NDArray[Any] | None = None) -> LoadedSeeds:
    """Return a corpus's seeds, or only `ids`, without scores, so that a model can run them anew.

    The labels are kept only if the user gave them.
    """
    header, table = contents.header, contents.table
    rows, names = (slice(None), table.names) if ids is None else (ids, None)
    space = space_from_json(header.space, torch.device("cpu"))
    return LoadedSeeds(
        PreparedInputs(space, contents.seeds[rows], table.rows[rows], names),
        task,
        labels=table.given_labels[rows].copy() if header.labelled else None,
        targets=None if table.targets is None else table.targets[rows],
        least_outputs=header.outputs,
        groups=table.groups if ids is None else groups_at(table.groups, ids),
    )


def require_exact(inputs: PreparedInputs, module: nn.Module, is_shifted: bool, role: str) -> None:
    """Refuse a column that float32 has rounded, unless this model would round it in the same way.

    `is_shifted` says that a mean is subtracted first. Such a model would keep small differences
    between large values.
    """
    for rounded in inputs.rounded:
        if not takes_float32(module) or (is_shifted and rounded.hides_differences):
            raise rounded.refusal(role)
