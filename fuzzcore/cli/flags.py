"""The commands' arguments and flags.

A flag is taken as text, and is parsed with the settings, so that it agrees with TOML and Python.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from fuzzcore.settings.declarations import SETTINGS, Flag, flag_name, settings_of

Text = str | None
Texts = list[str] | None
Command = Callable[..., None]

MODELS = "net.onnx, net.pt2, hf:org/name, timm:name, file.py:name, package.module:name"
SEEDS = "An .npz, .npy, IDX or CSV file, or a folder of images."

TheModel = Annotated[str, typer.Argument(metavar="MODEL", help=f"{MODELS}.")]
TheSeeds = Annotated[str, typer.Argument(metavar="SEEDS", help=SEEDS)]
Corpus = Annotated[Path, typer.Argument(metavar="CORPUS", help="The campaign's folder, or a pack.")]
Folder = Annotated[Path, typer.Argument(metavar="CORPUS", help="The campaign's folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]

#: The flags with which `findings` and `export` select findings.
FILTERS = {
    "label": Flag("CLASS", "Filters", "Of this true class. Repeatable.", is_repeatable=True),
    "predicted": Flag("CLASS", "Filters", "Taken for this class. Repeatable.", is_repeatable=True),
    "mutator": Flag("NAME", "Filters", "Made by this mutator. Repeatable.", is_repeatable=True),
    "oracle": Flag("NAME", "Filters", "Failed by this oracle. Repeatable.", is_repeatable=True),
    "region": Flag("NAME", "Filters", "ball or transform."),
    "max_distance": Flag("D", "Filters", "No farther than this from their seeds."),
    "closest": Flag("N", "Filters", "Of those, only the closest N."),
    "dismissed": Flag("", "Filters", "Dismissed ones too."),
}


def with_settings(command: Command) -> Command:
    """Give a command a flag for each setting whose `commands` include the function's name."""
    flags = {name: flag for name in settings_of(command.__name__) if (flag := SETTINGS[name].flag)}
    return with_flags(command, flags)


def with_flags(command: Command, flags: Mapping[str, Flag]) -> Command:
    """Add flags after a command's parameters. Its `**keywords` get those that the user has set.

    A parameter that the command declares itself takes the place of a flag with the same name.
    """
    *declared, _ = inspect.signature(command).parameters.values()
    parameters = {parameter.name: parameter for parameter in declared}
    for name, flag in flags.items():
        parameters.setdefault(name, _parameter(name, flag))

    @functools.wraps(command)
    def call(**values: Any) -> None:
        command(**{name: value for name, value in values.items() if value not in (None, [])})

    call.__signature__ = inspect.Signature([*parameters.values()])  # type: ignore[attr-defined]
    call.__annotations__ = {name: each.annotation for name, each in parameters.items()}
    return call


def _parameter(name: str, flag: Flag) -> inspect.Parameter:
    """Return the parameter from which typer makes this flag."""
    option = typer.Option(
        *(flag.names or [flag_name(name)]),
        metavar=flag.metavar,
        help=flag.help,
        rich_help_panel=flag.panel,
        show_default=False,
    )
    text = Texts if flag.is_repeatable else Text
    annotation = Annotated[text if flag.metavar else bool | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
