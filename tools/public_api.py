"""Find everything that fuzzcore promises: commands, flags, components, Python names and JSON keys.

Run as a script, it prints one line for each promise. A release keeps those lines in
tests/interface-VERSION.txt, and the tests hold all later code to them.
"""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import typer

import fuzzcore
from fuzzcore import testing
from fuzzcore.cli.main import app
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.hooks import PROJECT, Hooks
from fuzzcore.registry.options import catalogue
from fuzzcore.util.result import Result

#: Members of public classes that only the engine uses, although they have no underscore.
INTERNAL_MEMBERS = {
    "Cells": {"take"},
    "Summary": {"from_record", "gated", "record"},
    "Proofs": {"gated"},
}
#: Descriptions of public objects that another library makes, and that so have no docstring of ours.
_DESCRIPTIONS = {
    "hookimpl": "A decorator that marks a plugin's function as one of the hooks.",
    "log": "The logger whose `info` and `warning` reach the user as notes and warnings.",
}


@dataclass(frozen=True)
class Definition:
    """A public name, or a member of a public class."""

    name: str
    #: The object itself. An attribute that only instances have is None.
    value: Any
    #: The statement that defines it, and the module that holds that statement.
    node: ast.stmt
    module: ModuleType
    #: The docstring or `#:` comment that somebody wrote for it, or else "".
    description: str
    #: False for a member that exists, but that the reference leaves out.
    is_listed: bool = True


# The command line and the components


def commands() -> dict[str, Any]:
    """Return the click command behind each name of `fuzzcore NAME`."""
    group: Any = typer.main.get_command(app)
    return dict(group.commands)


def parameters(command: Any, kind: str) -> list[Any]:
    """Return a command's parameters of one kind, which is "option" or "argument"."""
    return [parameter for parameter in command.params if parameter.param_type_name == kind]


def components() -> dict[str, list[dict[str, Any]]]:
    """Return the built-in entries of `fuzzcore plugins`, by the plural of their kind."""
    kinds = catalogue(Registry())
    del kinds["broken"]
    return {
        kind: [entry for entry in entries if entry["package"] == PROJECT]
        for kind, entries in kinds.items()
    }


# Python names. The source is read too, since only it has the comments and the types as written.


@cache
def source_of(module: ModuleType) -> tuple[list[str], ast.Module]:
    """Return the lines of a module's source, and its syntax tree."""
    source = inspect.getsource(module)
    return source.splitlines(), ast.parse(source)


def _targets(node: ast.AST) -> list[ast.expr]:
    """Return what a statement assigns to, with tuples unpacked."""
    if isinstance(node, ast.AnnAssign):
        return [node.target]
    if isinstance(node, ast.Assign):
        return [part for target in node.targets for part in getattr(target, "elts", [target])]
    return []


def _names(node: ast.stmt) -> list[str]:
    """Return the names that a statement defines."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    return [target.id for target in _targets(node) if isinstance(target, ast.Name)]


def statement_defining(name: str, module: ModuleType) -> ast.stmt | None:
    """Return the last top-level statement that defines `name`. Earlier ones are overloads."""
    statements = reversed(source_of(module)[1].body)
    return next((node for node in statements if name in _names(node)), None)


def _description(value: Any, node: ast.stmt, module: ModuleType) -> str:
    """Return the docstring of a definition, or the `#:` comment above an assignment."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        # A dataclass or NamedTuple makes up a `__doc__`, so the source must have one too.
        if not ast.get_docstring(node):
            return ""
        return inspect.getdoc(value) or ""
    comment: list[str] = []
    for line in reversed(source_of(module)[0][: node.lineno - 1]):
        if not line.lstrip().startswith("#:"):
            break
        comment.insert(0, line.lstrip().removeprefix("#:").strip())
    return " ".join(comment)


def define(name: str, module: ModuleType) -> Definition:
    """Return the definition of a top-level name, which `module` may have imported."""
    value = getattr(module, name)
    node = statement_defining(name, module)
    if node is None:
        return define(value.__name__, importlib.import_module(value.__module__))
    description = _description(value, node, module) or _DESCRIPTIONS.get(name, "")
    return Definition(name, value, node, module, description)


def define_class(cls: type) -> Definition:
    """Return the definition of a top-level class."""
    return define(cls.__name__, importlib.import_module(cls.__module__))


def python_names() -> dict[str, Definition]:
    """Return what `fuzzcore/__init__.pyi` and `fuzzcore.testing` export, by full name."""
    stub = ast.parse(Path(fuzzcore.__file__).with_suffix(".pyi").read_text("utf-8"))
    names = {}
    for node in stub.body:
        if isinstance(node, ast.ImportFrom):
            module = importlib.import_module(f"fuzzcore.{node.module}")
            for alias in node.names:
                names[f"fuzzcore.{alias.asname or alias.name}"] = define(alias.name, module)
    for name in testing.__all__:
        names[f"fuzzcore.testing.{name}"] = define(name, testing)
    return dict(sorted(names.items()))


def _instance_attributes(constructor: ast.stmt, module: ModuleType) -> Iterator[Definition]:
    """Yield what `__init__` sets on `self`. Only an attribute with a `#:` comment is listed."""
    for node in ast.walk(constructor):
        for target in _targets(node):
            if isinstance(target, ast.Attribute) and ast.unparse(target.value) == "self":
                assert isinstance(node, ast.stmt)
                comment = _description(None, node, module)
                yield Definition(target.attr, None, node, module, comment, bool(comment))


def declared_members(cls: type) -> dict[str, Definition]:
    """Return `__init__` and the members without an underscore that the class itself declares."""
    definition = define_class(cls)
    assert isinstance(definition.node, ast.ClassDef)
    module, found = definition.module, dict[str, Definition]()
    for node in definition.node.body:
        for name in _names(node):
            value = getattr(cls, name, None)
            is_listed = name not in INTERNAL_MEMBERS.get(cls.__name__, ())
            description = _description(value, node, module)
            # A property's setter has the name of its getter, which comes first.
            found.setdefault(name, Definition(name, value, node, module, description, is_listed))
    if "__init__" in found:
        for attribute in _instance_attributes(found["__init__"].node, module):
            # The class's docstring may describe the attribute, in its section `Attributes:`.
            in_docstring = describes(definition.description, "Attributes", attribute.name)
            is_listed = attribute.is_listed or in_docstring
            found.setdefault(attribute.name, dataclasses.replace(attribute, is_listed=is_listed))
    return {name: found[name] for name in found if name == "__init__" or name[0] != "_"}


def describes(docstring: str, section: str, name: str) -> bool:
    """Return whether a section of a Google-style docstring has an entry for `name`."""
    _, _, entries = docstring.partition(f"{section}:\n")
    return bool(re.search(rf"^ +(\w+, )*\**{name}\b[\w, ]*:", entries, re.MULTILINE))


def project_bases(cls: type) -> list[type]:
    """Return the class, and those of its bases that belong to fuzzcore, nearest first."""
    return [base for base in cls.__mro__ if base.__module__.startswith(f"{PROJECT}.")]


@cache
def result_classes() -> list[type]:
    """Return the classes whose fields are the keys of a command's JSON output."""
    for module in pkgutil.walk_packages(fuzzcore.__path__, "fuzzcore."):
        if module.name != "fuzzcore.__main__":
            importlib.import_module(module.name)  # a subclass is known only once it is imported
    return sorted(Result.__subclasses__(), key=lambda cls: cls.__name__)


# The list of promises


def promises() -> dict[str, inspect.Signature | None]:
    """Return every promise that the code makes, with its signature if it is a function."""
    lines = []
    for name, command in commands().items():
        lines.append(f"command {name}")
        for option in parameters(command, "option"):
            lines += [f"flag {name} {flag}" for flag in option.opts]
    for kind, entries in components().items():
        for entry in entries:
            line = f"{kind.removesuffix('s')} {entry['name']}"
            lines += [line, *(f"{line}:{option['name']}" for option in entry.get("options", ()))]
    for cls in result_classes():
        lines += [f"json {cls.__name__}.{field.name}" for field in dataclasses.fields(cls)]

    values: dict[str, Any] = dict.fromkeys(lines)
    values |= {f"hook {name}": hook.value for name, hook in declared_members(Hooks).items()}
    for name, definition in python_names().items():
        values[f"python {name}"] = definition.value
        if inspect.isclass(definition.value):
            for member in _promised_members(definition.value):
                value = inspect.getattr_static(definition.value, member, None)
                values[f"python {name}.{member}"] = value
    return {
        line: inspect.signature(value) if inspect.isfunction(value) else None
        for line, value in values.items()
    }


def _promised_members(cls: type) -> set[str]:
    """Return the names of a class's listed members, with those that it inherits."""
    members = [member for base in project_bases(cls) for member in declared_members(base).values()]
    return {member.name for member in members if member.is_listed} - {"__init__"}


def plain(signature: inspect.Signature) -> str:
    """Return a signature as the list has it: without types, defaults and private parameters."""
    public = [
        parameter.replace(annotation=parameter.empty, default=parameter.empty)
        for parameter in signature.parameters.values()
        if not parameter.name.startswith("_")
    ]
    return str(inspect.Signature(public))


if __name__ == "__main__":
    for promise, signature in sorted(promises().items()):
        print(promise + (plain(signature) if signature else ""))
