"""A campaign's settings: from a preset, overridden by a TOML file, overridden by flags."""

import os
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fuzzcore.campaign.flag_groups import OTHERS
from fuzzcore.errors import InputError, existing_file, suggest
from fuzzcore.inputs.text import read_text
from fuzzcore.util.parsing import parse_count, parse_number, parse_rate, parse_seconds, parse_share

DEFAULT_PRESET = "guided"
#: The settings that name components, and the kind that each names.
KINDS = {"mutator": "mutator", "oracle": "oracle", "coverage": "tracker", "scheduler": "scheduler"}
#: With the components, what a corpus stores and a preset may set. None of it names code.
DEFINING = (
    *("radius", "norm", "mean", "std", "rng", "findings_per_seed", "batch_size", "max_seeds"),
    *("black_box", "layers", "queue_size", "output", "threshold", "rate"),
)


def _as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_criteria(value: object) -> list[object]:
    specs = _as_list(value)
    if "none" in specs and len(specs) > 1:
        raise ValueError("none cannot stand beside a criterion")
    return [spec for spec in specs if spec != "none"]


def _as_globs(value: object) -> list[str]:
    parts = (part.strip() for item in _as_list(value) for part in str(item).split(","))
    return list(filter(None, parts))


def _as_numbers(value: Any) -> list[float]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    parts = re.split(r"\s*[,:]\s*|\s+", value.strip(" []()")) if isinstance(value, str) else value
    return [parse_number(part) for part in _as_list(parts)]


def _as_divisors(value: object) -> list[float]:
    if min(numbers := _as_numbers(value), default=0) <= 0:
        raise ValueError("every value must be above 0")
    return numbers


def _as_path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("write a path")
    return Path(value).expanduser()


def _as_size(value: object) -> int:
    if (size := parse_count(value)) < 1:
        raise ValueError("a size must be at least 1")
    return size


def _as_sides(value: object) -> tuple[int, int]:
    sides = re.split(r"\s*[x,:]\s*", value.strip().lower()) if isinstance(value, str) else value
    if len(sizes := list(map(_as_size, _as_list(sides)))) not in (1, 2):
        raise ValueError("write one size, such as 224, or height and width, such as 240x320")
    return sizes[0], sizes[-1]


def _in_lower_case(value: object) -> str:
    return str(value).strip().lower()


def _as_label(value: object) -> str:
    return ",".join(map(str, _as_list(value)))


_MODEL_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "weights": _as_path,
    "mean": _as_numbers,
    "std": _as_divisors,
    "size": _as_size,
    "output": str,
    "threshold": parse_number,
}


def _as_model(value: object) -> dict[str, Any]:
    """`MODEL,key=value,...`, a module, or a table with the key `model`."""
    given = dict(value) if isinstance(value, Mapping) else {"model": value}
    if isinstance(value, str):
        given["model"], *options = re.split(r",\s*(?=\w+\s*=)", value)
        given |= {key.strip(): text.strip() for key, _, text in (o.partition("=") for o in options)}
    if "model" not in given or given.keys() - {"model", *_MODEL_OPTIONS}:
        raise ValueError(
            "write MODEL[,weights=FILE][,mean=a:b:c][,std=a:b:c][,size=N]"
            "[,output=KEY][,threshold=T]"
        )
    return given | {key: _MODEL_OPTIONS[key](given[key]) for key in given.keys() - {"model"}}


def _as_models(value: object) -> list[dict[str, Any]]:
    return [_as_model(item) for item in _as_list(value)]


def _parsed(parse: Callable[[Any], Any]) -> BeforeValidator:
    return BeforeValidator(lambda value: parse(value))


Count = Annotated[int, _parsed(parse_count), Field(gt=0, lt=2**63)]
Seconds = Annotated[float, _parsed(parse_seconds), Field(gt=0)]
Specs = Annotated[list[str], _parsed(_as_list), Field(min_length=1)]
FilePath = Annotated[Path, _parsed(_as_path)]


class RunOptions(BaseModel):
    """The settings that may differ each time a campaign runs."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: Any = None
    weights: FilePath | None = None
    against: Annotated[list[dict[str, Any]], _parsed(_as_models)] = []
    surrogate: Annotated[list[dict[str, Any]], _parsed(_as_models)] = []
    plugin: Annotated[list[Any], _parsed(_as_list)] = []
    device: Annotated[str, _parsed(str)] = "cpu"
    threads: Annotated[Count, Field(le=1024)] | None = None
    workers: Annotated[Count, Field(le=4096)] | None = None
    cluster: Annotated[str, _parsed(str), Field(min_length=1)] | None = None
    checkpoint: FilePath | None = None
    log: FilePath | None = None
    new_model: bool = False
    force: bool = False
    bfloat16: bool = False
    batch_size: Count | None = None
    rate: Annotated[float, _parsed(parse_rate), Field(gt=0)] | None = None
    samples: Count | None = None
    queries: Count | None = None
    time: Seconds | None = None
    plateau: Seconds | None = None
    fail_above: Annotated[float, _parsed(parse_share)] | None = None


class Settings(RunOptions):
    """All settings of a new campaign. Each is a flag of `run`, with underscores."""

    seeds: Any = None
    corpus: FilePath | None = None
    task: Annotated[str, _parsed(str), Field(min_length=1)] | None = None
    size: Annotated[tuple[int, int], _parsed(_as_sides)] | None = None
    resize: Annotated[int, _parsed(_as_size)] | None = None
    crop: Annotated[tuple[int, int], _parsed(_as_sides)] | None = None
    classes: Any = None
    features: Any = None
    label: Annotated[str, _parsed(_as_label)] | None = None
    output: Annotated[str, _parsed(str)] | None = None
    threshold: Annotated[float, _parsed(parse_number)] | None = None
    resume: bool = False
    preset: str = DEFAULT_PRESET
    mutator: Specs = ["sphere"]
    oracle: Specs = ["label"]
    coverage: Annotated[list[str], _parsed(_as_criteria)] = []
    layers: Annotated[list[str], _parsed(_as_globs), Field(min_length=1)] | None = None
    profile: Any = None
    black_box: bool = False
    queue_size: Annotated[int, _parsed(parse_count), Field(ge=0, lt=2**31)] | None = None
    scheduler: Annotated[Specs, Field(max_length=1)] = ["uniform"]
    radius: Annotated[float, _parsed(parse_number), Field(gt=0)] | None = None
    norm: Annotated[Literal["l2", "linf", "l1", "l0"], _parsed(_in_lower_case)] = "l2"
    mean: Annotated[list[float], _parsed(_as_numbers)] | None = None
    std: Annotated[list[float], _parsed(_as_divisors)] | None = None
    max_seeds: Count | None = None
    findings_per_seed: Count = 20
    rng: Annotated[int, _parsed(parse_count), Field(ge=0)] | None = None


def parse_settings(
    kind: type[RunOptions], given: Mapping[str, Any], file: object = None
) -> dict[str, Any]:
    """The values that were given, parsed. Errors speak of flags, or of keys in `file`."""
    values = {key: value for key, value in given.items() if value is not None}
    place = f" in {file}" if file else ""
    for key in given:
        if key in Settings.model_fields and key not in kind.model_fields:
            raise InputError(
                f"'{key}' cannot change once a campaign has begun.", "Start a new one with `run`."
            )
        if key not in kind.model_fields:
            raise InputError(
                f"there is no setting '{key}'{place}.", suggest(key, kind.model_fields)
            )
    try:
        settings = kind(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        name = f"'{key}'{place}" if file else f"--{key.replace('_', '-')}"
        reason = re.sub(r"^(Input|Value|List)", "it", problem["msg"].removeprefix("Value error, "))
        reason = reason.partition(" after validation")[0]
        raise InputError(
            f"{name} cannot be {values[key]!r}.", f"{reason[0].upper()}{reason[1:]}."
        ) from None
    return {key: getattr(settings, key) for key in values}


def parse_for_command(
    command: str, keys: Collection[str], given: Mapping[str, Any]
) -> dict[str, Any]:
    """As `parse_settings`, for a command that takes only these keys."""
    for key in given.keys() - keys:
        raise InputError(f"{command} has no setting '{key}'.", suggest(key, keys))
    return parse_settings(Settings, given)


def read_toml(file: Traversable) -> dict[str, Any]:
    """Keys may be written as flags are, and in any letter case."""
    text = read_text(file, "file") if isinstance(file, Path) else file.read_text(encoding="utf-8")
    try:
        written = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{file} is not valid TOML: {error}.",
            'Write one `key = value` a line, with text in straight quotes: radius = "4/255". '
            "Put Windows paths in 'single quotes'.",
        ) from None
    values = {key.lower().replace("-", "_"): value for key, value in written.items()}
    if len(values) < len(written):
        raise InputError(f"{file} has one setting twice, in two spellings.", "Remove one of them.")
    return values


def parse_user_settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    """What the user said, parsed: flags, over the TOML file if MODEL names one."""
    flags = {
        key: value
        for key, value in flags.items()
        if value is not None or key not in Settings.model_fields
    }
    written: dict[str, Any] = {}
    values: dict[str, Any] = {}
    if isinstance(model := flags.get("model"), str | os.PathLike) and str(model).lower().endswith(
        ".toml"
    ):
        path = existing_file(Path(flags.pop("model")).expanduser(), "campaign file")
        written = read_toml(path)
        values = resolve_paths(parse_settings(Settings, written, path), path.parent)
    values |= parse_settings(Settings, flags)
    radius = str((written | flags).get("radius"))
    if re.search(r"/\s*255\b", radius) and not values.keys() & {"norm", "preset"}:
        raise InputError(
            f"a radius of {radius} is ambiguous: the default norm is l2, "
            "but such a fraction usually means linf.",
            "Add --norm linf for that change in every value, or --norm l2 for that much in all.",
        )
    return values


def resolve_paths(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """`values` with each relative path taken as relative to `folder`."""

    def anchor(value: object) -> object:
        if isinstance(value, list):
            return [anchor(item) for item in value]
        if isinstance(value, dict):
            return resolve_paths(value, folder)
        if isinstance(value, os.PathLike):
            return folder / Path(value).expanduser()
        if not isinstance(value, str):
            return value
        if "\\" in value and not os.path.exists(folder / value):  # noqa: PTH110 (from Windows)
            value = value.replace("\\", "/")
        file, colon, name = value.rpartition(":")
        if file.endswith((".py", ".nnet")):
            return f"{anchor(Path(file))}{colon}{name}"
        is_scheme = colon and not (folder / value).exists()  # as in hf:org/name
        return value if is_scheme else str(anchor(Path(value)))

    paths = values.keys() & {"model", "seeds", "corpus", "weights", "plugin", "profile", *OTHERS}
    paths |= values.keys() & {"checkpoint", "log"}
    # These may be paths, or the thing itself.
    either = {key: values.get(key) for key in ("classes", "features", "label")}
    paths |= {
        key
        for key, value in either.items()
        if isinstance(value, str | os.PathLike) and os.path.isfile(str(anchor(value)))  # noqa: PTH113
    }
    return dict(values) | {key: anchor(values[key]) for key in paths}
