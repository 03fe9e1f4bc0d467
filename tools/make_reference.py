"""Write docs/reference.md and tests/interface.txt from the code. Tests hold both up to date."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import fuzzcore
from fuzzcore import testing
from fuzzcore.cli.main import app
from fuzzcore.hardening import harden  # noqa: F401 (its result is among the subclasses)
from fuzzcore.registry.catalogue import catalogue
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT, Hooks
from fuzzcore.util.result import Result

ROOT = Path(__file__).resolve().parent.parent
REFERENCE, INTERFACE = ROOT / "docs/reference.md", ROOT / "tests/interface.txt"
_KINDS = ("mutators", "oracles", "trackers", "schedulers")
_ENGINES_OWN = (
    *("Cells.take", "Parents.as_samples", "Parents.bear", "Samples.copy", "Samples.expecting"),
    *("Samples.first", "Samples.joined", "Samples.mutant_rows", "Samples.scored", "Setup.peers"),
    *("Summary.from_record", "Summary.gated", "Summary.record"),
)


def _commands() -> dict[str, Any]:
    group: Any = typer.main.get_command(app)
    return dict(group.commands)


def _options(command: Any) -> list[Any]:
    return [each for each in command.params if each.param_type_name == "option"]


def _built_in(kind: str) -> list[dict[str, Any]]:
    return [entry for entry in catalogue(Registry())[kind] if entry["package"] == PROJECT]


def _public() -> dict[str, Any]:
    names = {f"fuzzcore.{name}": getattr(fuzzcore, name) for name in dir(fuzzcore)}
    return names | {f"fuzzcore.testing.{name}": getattr(testing, name) for name in testing.__all__}


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def _flag_row(option: Any) -> str:
    flag = ", ".join(option.opts) + ("" if option.is_flag else f" {option.metavar or 'VALUE'}")
    return f"| `{_cell(flag)}` | {_cell(option.help or '')} |"


def _reference() -> Iterator[str]:
    yield "# Reference\n\n`tools/make_reference.py` writes this page from the code.\n\n## Commands"
    shared = {_flag_row(option) for option in _options(_commands()["run"])}
    for name, command in _commands().items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        usage = (each.metavar if each.required else f"[{each.metavar}]" for each in arguments)
        yield f"\n### `{' '.join(['fuzzcore', name, *usage])}`\n\n{_cell(command.help)}"
        options = [option for option in _options(command) if not option.hidden]
        own = [option for option in options if name == "run" or _flag_row(option) not in shared]
        if own:
            yield "\n".join(["\n| Flag | Meaning |\n|---|---|", *map(_flag_row, own)])
        if rest := [f"`{option.opts[0]}`" for option in options if option not in own]:
            yield f"\nAs for `run`: {', '.join(rest)}."
    for kind in _KINDS:
        yield f"\n## {kind.capitalize()}\n"
        yield "| Name | Does | Options, with their defaults |\n|---|---|---|"
        for entry in _built_in(kind):
            options = [f"`{o['name']}={o['default'] or '?'}`" for o in entry["options"]]
            yield f"| `{entry['name']}` | {_cell(entry['description'])} | {', '.join(options)} |"
    yield "\n## Python\n\nNo other name is public. Nor are these members, which are the engine's:"
    yield ", ".join(f"`{name}`" for name in _ENGINES_OWN) + ".\n\n| Name | Is |\n|---|---|"
    for name, value in _public().items():
        summary = re.split(r"\n\s*\n", inspect.getdoc(value) or "")[0]
        yield f"| `{name}` | {'Marks a hook.' if name.endswith('hookimpl') else _cell(summary)} |"


def _signature(function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    plain = (p.replace(annotation=p.empty, default=p.empty) for p in parameters)
    return str(inspect.Signature([p for p in plain if not p.name.startswith("_")]))


def _members(kind: type) -> Iterator[str]:
    """Those that fuzzcore defines."""
    for base in (each for each in kind.__mro__ if each.__module__.startswith(PROJECT)):
        fields = (
            [field.name for field in dataclasses.fields(base)]
            if dataclasses.is_dataclass(base)
            else []
        )
        for name in (*fields, *vars(base)):
            value = vars(base).get(name)
            if (
                not name.startswith(("_", "model_"))
                and f"{base.__name__}.{name}" not in _ENGINES_OWN
            ):
                yield name + (_signature(value) if inspect.isfunction(value) else "")


def _interface() -> Iterator[str]:
    for name, command in _commands().items():
        yield f"command {name}"
        yield from (f"flag {name} {flag}" for each in _options(command) for flag in each.opts)
    for kind in (*_KINDS, "presets"):
        for entry in _built_in(kind):
            yield f"{kind[:-1]} {entry['name']}"
            yield from (
                f"{kind[:-1]} {entry['name']}:{o['name']}" for o in entry.get("options", ())
            )
    for name, value in _public().items():
        yield f"python {name}{_signature(value) if inspect.isfunction(value) else ''}"
        yield from (
            f"python {name}.{m}" for m in (_members(value) if inspect.isclass(value) else ())
        )
    yield from (f"hook {member}" for member in _members(Hooks))
    for result in Result.__subclasses__():
        yield from (f"json {result.__name__}.{name}" for name in inspect.get_annotations(result))


def texts() -> dict[Path, str]:
    return {
        REFERENCE: "\n".join(_reference()) + "\n",
        INTERFACE: "\n".join(sorted(set(_interface()))) + "\n",
    }


if __name__ == "__main__":
    for path, text in texts().items():
        path.write_text(text, encoding="utf-8")
