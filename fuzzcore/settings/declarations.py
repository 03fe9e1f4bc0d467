"""The one declaration of each setting, from which the flags and every list of settings are derived.

Each field of `Settings` is a flag, a key of a campaign file and a keyword in Python, and its traits
say what else happens to it. CONTRIBUTING.md has the steps for adding one.

`fuzzcore --help` imports this module, so it must import nothing that is slow to load.
"""

# ruff: noqa: RUF009 (`setting` returns a dataclass field)

import copy
import enum
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fuzzcore.util.parsing import (
    as_criteria,
    as_divisors,
    as_globs,
    as_label,
    as_list,
    as_models,
    as_number_or_numbers,
    as_numbers,
    as_path,
    as_sides,
    as_size,
    in_lower_case,
    parse_count,
    parse_number,
    parse_rate,
    parse_seconds,
    parse_share,
)


class Trait(enum.Flag):
    """What fuzzcore does with a setting, besides parsing it."""

    #: The corpus stores it as JSON, a preset may set it, and the report's command repeats it.
    #: It must not name code, since a corpus may come from anyone.
    STORED = enum.auto()
    #: `resume` takes it. That value holds for the one run, and does not replace a stored value.
    RESUMABLE = enum.auto()
    #: `resume` takes it, and changes the stored campaign for good.
    CHANGEABLE = enum.auto()
    #: Campaigns that differ in it cannot be merged, since their findings mean different things.
    #: It must be STORED, and not RESUMABLE.
    SAME_IN_MERGE = enum.auto()
    #: Campaigns that differ in it cannot be compared fairly.
    SAME_IN_COMPARISON = enum.auto()
    #: It holds paths, which a campaign file gives relative to its own folder.
    PATH = enum.auto()
    #: It is a path if a file of that name exists, and otherwise the value itself.
    MAYBE_PATH = enum.auto()
    #: It is remembered for this user and machine, so that `resume` need not repeat it.
    REMEMBERED = enum.auto()
    #: The corpus keeps it only as it would be typed, for the report's command.
    AS_TYPED = enum.auto()
    #: The report's command leaves it out while it has its default.
    OMITTED_IF_DEFAULT = enum.auto()
    #: It may hold a data set, which only the start-up reads. It is not sent to workers.
    DATA = enum.auto()


class Flag(NamedTuple):
    """How a setting appears on the command line."""

    #: The placeholder for its value, or "" for a switch.
    metavar: str
    #: The title of its section in --help.
    panel: str
    help: str
    is_repeatable: bool = False
    #: Its spellings, if it has more than the one that `flag_name` gives.
    names: tuple[str, ...] = ()


class Setting(NamedTuple):
    """All that is declared about a setting, apart from the name and the type of its field."""

    #: None if the setting is an argument, and has no flag.
    flag: Flag | None
    #: Turns what the user gave into the field's type. Without it, the value must have that type.
    parse: Callable[[Any], Any] | None
    traits: Trait
    #: The commands that take it. `run` takes every setting, and `resume` the RESUMABLE ones.
    commands: Collection[str]
    default: Any
    #: The kind of component that its specs name, or None.
    kind: str | None
    #: Bounds on the parsed value, as keywords of `pydantic.Field`.
    bounds: dict[str, Any]


def setting(
    flag: Flag | None,
    parse: Callable[[Any], Any] | None = None,
    traits: Trait = Trait(0),  # noqa: B008
    commands: Collection[str] = (),
    *,
    default: Any = None,
    kind: str | None = None,
    **bounds: float,
) -> Any:
    """Return a field of `Settings`. `Setting` describes the arguments."""
    declared = Setting(flag, parse, traits, commands, default, kind, bounds)
    return field(default_factory=lambda: copy.copy(default), metadata={"setting": declared})


_GENERAL, _MODEL, _SEARCH, _COVERAGE = "Options", "Model and seeds", "Search", "Coverage"
_LIMITS, _MACHINE, _LONG = "Limits", "Machine", "Long campaigns"

# Groups of commands, by what they do. "vnnlib" stands for `verify --vnnlib`.
_PROVE = ("sweep", "verify")
_READ_SEEDS = (*_PROVE, "conditions", "coverage", "rank", "adequacy")
_READ_OUTPUTS = (*_READ_SEEDS, "replay")
_RUN_MODEL = (*_READ_OUTPUTS, "minimize", "harden", "prune", "add")
_LOAD_MODEL = (*_RUN_MODEL, "merge", "vnnlib")

#: Counts are stored as int64.
_TOO_MANY = 2**63


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The parsed settings of a campaign, in the order of their flags in --help.

    The constructor checks no value. Pass what a user gave through `parse_settings` first.
    """

    corpus: Path | None = setting(
        Flag("CORPUS", _GENERAL, "A new folder for the corpus.", names=("-o", "--corpus")),
        as_path,
        Trait.PATH,
        commands=(*_PROVE, "conditions", "demo"),
    )
    fail_above: float | None = setting(
        Flag(
            "SHARE",
            _GENERAL,
            "Exit 1 if over this share of seeds (0, 5%) is broken or skipped, or could be.",
        ),
        parse_share,
        Trait.RESUMABLE,
        commands=(*_PROVE, "demo", "status"),
    )
    plugin: list[Any] = setting(
        Flag("FILE.py", _GENERAL, "Load a plugin. Repeatable.", is_repeatable=True),
        as_list,
        Trait.RESUMABLE | Trait.PATH | Trait.REMEMBERED,
        commands=(*_LOAD_MODEL, "plugins"),
        default=[],
    )
    model: Any = setting(
        Flag("MODEL", _MODEL, "Where the model is now, or a new one."),
        traits=Trait.RESUMABLE | Trait.PATH | Trait.REMEMBERED,
        commands=_LOAD_MODEL,
    )
    seeds: Any = setting(
        flag=None, traits=Trait.PATH | Trait.AS_TYPED | Trait.DATA, commands=(*_READ_SEEDS, "add")
    )
    weights: Path | None = setting(
        Flag("FILE", _MODEL, "A state dict to load into the model."),
        as_path,
        Trait.RESUMABLE | Trait.PATH | Trait.REMEMBERED,
        commands=_LOAD_MODEL,
    )
    mean: list[float] | None = setting(
        Flag("A,B,C", _MODEL, "Subtracted from the 0..1 input, per channel."),
        as_numbers,
        Trait.STORED | Trait.SAME_IN_MERGE,
        commands=(*_READ_OUTPUTS, "vnnlib"),
    )
    std: list[float] | None = setting(
        Flag("A,B,C", _MODEL, "What the input is then divided by."),
        as_divisors,
        Trait.STORED | Trait.SAME_IN_MERGE,
        commands=(*_READ_OUTPUTS, "vnnlib"),
    )
    bgr: bool = setting(
        Flag(
            "",
            _MODEL,
            "The model takes blue first. --mean and --std are then in that order.",
            names=("--bgr/--no-bgr",),
        ),
        traits=Trait.STORED | Trait.SAME_IN_MERGE,
        commands=_READ_OUTPUTS,
        default=False,
    )
    head: str | None = setting(
        Flag("NAME", _MODEL, "Decode a raw output, and prepare images, as this family does."),
        str,
        Trait.STORED | Trait.SAME_IN_MERGE,
        commands=_READ_OUTPUTS,
        min_length=1,
    )
    task: str | None = setting(
        Flag(
            "TASK", _MODEL, "classification, regression or a plugin's task. Default: by the labels."
        ),
        str,
        Trait.AS_TYPED | Trait.SAME_IN_COMPARISON,
        commands=_READ_SEEDS,
        min_length=1,
    )
    against: list[dict[str, Any]] = setting(
        Flag(
            "MODEL",
            _MODEL,
            "A model to disagree with; add ,weights= ,mean= ,std= ,bgr= ,size= ,output= "
            ",threshold= to it. Repeatable.",
            is_repeatable=True,
        ),
        as_models,
        Trait.RESUMABLE | Trait.PATH | Trait.REMEMBERED,
        commands=("replay", "minimize", "harden", "prune", "sweep", "add"),
        default=[],
    )
    surrogate: list[dict[str, Any]] = setting(
        Flag(
            "MODEL",
            _MODEL,
            "A model to take gradients from, written as for --against. Repeatable.",
            is_repeatable=True,
        ),
        as_models,
        Trait.RESUMABLE | Trait.PATH | Trait.REMEMBERED,
        commands=("prune",),
        default=[],
    )
    generator: list[dict[str, Any]] = setting(
        Flag(
            "MODEL",
            _MODEL,
            "A decoder from codes to inputs, for a mutator to search; add ,weights= ,mean= ,std= "
            ",bgr= ,output= to it.",
            is_repeatable=True,
        ),
        as_models,
        Trait.RESUMABLE | Trait.PATH | Trait.REMEMBERED,
        commands=("prune",),
        default=[],
        max_length=1,
    )
    size: tuple[int, int] | None = setting(
        Flag("N|HxW", _MODEL, "Stretch images to this size."),
        as_sides,
        Trait.AS_TYPED,
        commands=(*_READ_SEEDS, "harden", "add"),
    )
    resize: int | None = setting(
        Flag("N", _MODEL, "Resize images so that their shorter side is N."),
        as_size,
        Trait.AS_TYPED,
        commands=(*_READ_SEEDS, "harden", "add"),
    )
    crop: tuple[int, int] | None = setting(
        Flag("N|HxW", _MODEL, "After resizing, crop images to their centre."),
        as_sides,
        Trait.AS_TYPED,
        commands=(*_READ_SEEDS, "harden", "add"),
    )
    classes: Any = setting(
        Flag("FILE|A,B", _MODEL, "The classes' names in the model's order, or a range: 1..10."),
        traits=Trait.MAYBE_PATH | Trait.AS_TYPED | Trait.DATA,
        commands=(*_READ_SEEDS, "add"),
    )
    features: Any = setting(
        Flag("FILE", _MODEL, "JSON: each feature's type, bounds, and if frozen."),
        traits=Trait.MAYBE_PATH | Trait.AS_TYPED | Trait.DATA,
        commands=_READ_SEEDS,
    )
    label: str | None = setting(
        Flag("COLUMN", _MODEL, "The labels' column, array, file or folder, or none."),
        as_label,
        Trait.MAYBE_PATH | Trait.AS_TYPED,
        commands=(*_READ_SEEDS, "harden", "add"),
    )
    ignore: int | None = setting(
        Flag("N", _MODEL, "The value in masks for pixels to leave out, or -1 for none."),
        parse_count,
        Trait.AS_TYPED,
        commands=(*_READ_SEEDS, "add"),
        ge=-1,
        lt=2**16,
    )
    output: str | None = setting(
        Flag("KEY", _MODEL, "Which of several outputs: a name, or a number from 0."),
        str,
        Trait.STORED | Trait.SAME_IN_MERGE,
        commands=(*_READ_OUTPUTS, "vnnlib"),
    )
    threshold: float | list[float] | None = setting(
        Flag("T", _MODEL, "The score that counts as a yes. For tags, also one for each: T,T,..."),
        as_number_or_numbers,
        Trait.STORED | Trait.SAME_IN_MERGE,
        commands=_READ_OUTPUTS,
    )
    force: bool = setting(
        Flag("", _MODEL, "Go on though the model seems wrongly wired."),
        traits=Trait.RESUMABLE | Trait.AS_TYPED,
        commands=(*_READ_SEEDS, "add"),
        default=False,
    )
    max_seeds: int | None = setting(
        Flag("N", _MODEL, "Use only N seeds, balanced across classes."),
        parse_count,
        Trait.STORED,
        commands=(*_READ_SEEDS, "add"),
        gt=0,
        lt=_TOO_MANY,
    )
    preset: str = setting(
        Flag(
            "NAME",
            _SEARCH,
            "guided (the default), conditions, mul2, deeptest, deephunter, deepxplore, tensorfuzz "
            "or taefuzz.",
        ),
        traits=Trait.OMITTED_IF_DEFAULT,
        default="guided",
    )
    radius: float | None = setting(
        Flag("R", _SEARCH, "How far a mutant may be from its seed: 2, 8/255."),
        parse_number,
        Trait.STORED | Trait.CHANGEABLE | Trait.SAME_IN_MERGE,
        commands=("verify", "coverage"),
        gt=0,
    )
    norm: Literal["l2", "linf", "l1", "l0"] = setting(
        Flag("NORM", _SEARCH, "l2 (the default), linf, l1 or l0."),
        in_lower_case,
        Trait.STORED | Trait.SAME_IN_MERGE | Trait.SAME_IN_COMPARISON,
        commands=("verify", "coverage"),
        default="l2",
    )
    mutator: list[str] = setting(
        Flag(
            "SPEC",
            _SEARCH,
            "NAME or NAME:key=value,... +SPEC adds one, and -NAME removes one. Repeatable.",
            is_repeatable=True,
        ),
        as_list,
        Trait.STORED | Trait.CHANGEABLE,
        commands=("sweep", "conditions"),
        default=["sphere"],
        kind="mutator",
        min_length=1,
    )
    oracle: list[str] = setting(
        Flag(
            "SPEC",
            _SEARCH,
            "What counts as a failure. Repeatable, and takes + and -.",
            is_repeatable=True,
        ),
        as_list,
        Trait.STORED | Trait.CHANGEABLE,
        commands=(*_PROVE, "conditions"),
        default=["label"],
        kind="oracle",
        min_length=1,
    )
    scheduler: list[str] = setting(
        Flag("SPEC", _SEARCH, "Which queue entries are mutated next.", is_repeatable=True),
        as_list,
        Trait.STORED,
        default=["uniform"],
        kind="scheduler",
        min_length=1,
        max_length=1,
    )
    queue_size: int | None = setting(
        Flag("N", _SEARCH, "The most entries in the queue, besides seeds."),
        parse_count,
        Trait.STORED,
        ge=0,
        lt=2**31,
    )
    black_box: bool = setting(
        Flag("", _SEARCH, "Use the outputs only: no gradients, no hooks."),
        traits=Trait.STORED | Trait.SAME_IN_MERGE | Trait.OMITTED_IF_DEFAULT,
        commands=("coverage", "minimize", "harden", "sweep", "conditions"),
        default=False,
    )
    findings_per_seed: int = setting(
        Flag("N", _SEARCH, "Keep a seed's best N. Default: 20."),
        parse_count,
        Trait.STORED | Trait.OMITTED_IF_DEFAULT,
        default=20,
        gt=0,
        lt=_TOO_MANY,
    )
    rng: int | None = setting(
        Flag("N", _SEARCH, "The random seed. By default drawn and printed."),
        parse_count,
        Trait.STORED,
        commands=("demo", "adequacy", "conditions"),
        ge=0,
    )
    coverage: list[str] = setting(
        Flag(
            "SPEC",
            _COVERAGE,
            "A criterion, such as nc, kmnc:k=10 or none. Repeatable, and takes + and -.",
            is_repeatable=True,
        ),
        as_criteria,
        Trait.STORED | Trait.CHANGEABLE,
        commands=("coverage",),
        default=[],
        kind="tracker",
    )
    layers: list[str] | None = setting(
        Flag(
            "GLOB,...", _COVERAGE, "Which layers count. Default: activations.", is_repeatable=True
        ),
        as_globs,
        Trait.STORED,
        commands=("coverage",),
        min_length=1,
    )
    profile: Any = setting(
        Flag("SEEDS", _COVERAGE, "Data that sets each neuron's usual range."),
        traits=Trait.PATH | Trait.AS_TYPED | Trait.DATA,
        commands=("coverage", "adequacy"),
    )
    time: float | None = setting(
        Flag("T", _LIMITS, "Stop after this long: 90s, 10m, 2h, 1d."),
        parse_seconds,
        Trait.RESUMABLE,
        commands=(*_PROVE, "conditions", "demo", "minimize", "harden"),
        gt=0,
    )
    samples: int | None = setting(
        Flag("N", _LIMITS, "Stop after this many mutants were judged."),
        parse_count,
        Trait.RESUMABLE,
        commands=("demo", "sweep", "conditions"),
        gt=0,
        lt=_TOO_MANY,
    )
    queries: int | None = setting(
        Flag("N", _LIMITS, "Stop after this many rows through the model."),
        parse_count,
        Trait.RESUMABLE,
        commands=("minimize", "sweep", "conditions"),
        gt=0,
        lt=_TOO_MANY,
    )
    plateau: float | None = setting(
        Flag("T", _LIMITS, "Stop after this long with nothing new."),
        parse_seconds,
        Trait.RESUMABLE,
        gt=0,
    )
    device: str = setting(
        Flag("NAME", _MACHINE, "A torch device, such as cuda. Default: cpu."),
        str,
        Trait.RESUMABLE | Trait.REMEMBERED,
        commands=(*_RUN_MODEL, "demo", "vnnlib"),
        default="cpu",
    )
    threads: int | None = setting(
        Flag("N", _MACHINE, "CPU threads. Default: the usable cores."),
        parse_count,
        Trait.RESUMABLE | Trait.REMEMBERED,
        commands=(*_RUN_MODEL, "demo", "vnnlib"),
        gt=0,
        le=1024,
    )
    bfloat16: bool = setting(
        Flag(
            "",
            _MACHINE,
            "Search in bfloat16; findings are confirmed in float32.",
            names=("--bfloat16/--no-bfloat16",),
        ),
        traits=Trait.RESUMABLE | Trait.REMEMBERED | Trait.AS_TYPED,
        default=False,
    )
    workers: int | None = setting(
        Flag("N", _MACHINE, "Search in N processes, each with --threads."),
        parse_count,
        Trait.RESUMABLE | Trait.REMEMBERED,
        gt=0,
        le=4096,
    )
    cluster: str | None = setting(
        Flag("ADDRESS", _MACHINE, "Search on the workers of a Dask scheduler, or of its file."),
        str,
        Trait.RESUMABLE,
        min_length=1,
    )
    checkpoint: Path | None = setting(
        Flag("FILE", _LONG, "Also write a pack there, regularly and on exit."),
        as_path,
        Trait.RESUMABLE | Trait.PATH,
    )
    log: Path | None = setting(
        Flag("FILE", _LONG, "Append the totals and new findings, as JSON lines."),
        as_path,
        Trait.RESUMABLE | Trait.PATH,
    )
    resume: bool = setting(
        Flag("", _LONG, "Go on if the corpus or checkpoint exists. Limits are totals."),
        default=False,
    )
    new_model: bool = setting(
        Flag("", _LONG, "Accept other weights: replay, and mark what is fixed."),
        traits=Trait.RESUMABLE,
        default=False,
    )
    rate: float | None = setting(
        Flag("N/s", _MACHINE, "The most queries a second, or N/m or N/h."),
        parse_rate,
        Trait.STORED | Trait.RESUMABLE,
        commands=_RUN_MODEL,
        gt=0,
    )
    batch_size: int | None = setting(
        Flag("N", _MACHINE, "The most rows in one call of the model."),
        parse_count,
        Trait.STORED | Trait.RESUMABLE,
        commands=_RUN_MODEL,
        gt=0,
        lt=_TOO_MANY,
    )


#: Every declaration, by the name of its setting.
SETTINGS: dict[str, Setting] = {each.name: each.metadata["setting"] for each in fields(Settings)}

#: The order of these keys in corpora and reports. Do not change it, since it is that of release
#: 0.1.0. Any other setting follows them, and needs no entry here.
_RELEASED_ORDER = (
    *("seeds", "size", "resize", "crop", "classes", "features", "label", "profile", "task"),
    *("radius", "norm", "mean", "std", "rng", "findings_per_seed", "batch_size", "max_seeds"),
    *("black_box", "layers", "queue_size", "output", "threshold", "rate"),
    *("mutator", "oracle", "coverage", "scheduler"),
)


def settings_with(traits: Trait) -> list[str]:
    """Return the names of the settings that have all of these traits, in their stored order."""
    names = dict.fromkeys([*_RELEASED_ORDER, *SETTINGS])
    return [name for name in names if traits in SETTINGS[name].traits]


def settings_of(command: str) -> list[str]:
    """Return the names of the settings that a command takes, in the order of their flags."""
    if command == "run":
        return list(SETTINGS)
    if command == "resume":  # Its `corpus` is a new folder in which the campaign goes on.
        taken = Trait.RESUMABLE | Trait.CHANGEABLE
        return ["corpus", *(name for name, each in SETTINGS.items() if taken & each.traits)]
    return [name for name, each in SETTINGS.items() if command in each.commands]


def flag_name(name: str) -> str:
    """Return a setting's flag, such as --max-seeds for `max_seeds`."""
    return f"--{name.replace('_', '-')}"


#: The settings that name components, and the kind that each names.
KINDS = {name: kind for name in settings_with(Trait.STORED) if (kind := SETTINGS[name].kind)}
#: The settings that name models besides the target.
EXTRA_MODELS = [name for name, each in SETTINGS.items() if each.parse is as_models]
