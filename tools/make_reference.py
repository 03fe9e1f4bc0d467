"""Write docs/reference.md from the code, and name the members that it has no description for."""

import ast
import copy
import dataclasses
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import public_api
from fuzzcore.registry.hooks import Hooks
from public_api import Definition

REFERENCE = Path(__file__).resolve().parent.parent / "docs/reference.md"
_WIDTH = 100
_INTRODUCTION = """\
# Reference

This page lists every [command](#commands) with its flags, every built-in [component](#components) \
with its options, and every public [Python name](#python) with its signature.
`python tools/make_reference.py` writes it from the code, so change the code, and not this page."""


# Markdown. Each generator in this file yields blocks, which blank lines then separate.


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    for row in rows:
        cells = (" ".join(cell.split()).replace("|", "\\|") for cell in row)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def code(text: str) -> str:
    return f"```python\n{text}\n```"


def docstring_blocks(docstring: str) -> Iterator[str]:
    """Convert a Google-style docstring. A section's entries become a list."""
    # Splitting gives prose, and then a title, its indented body and more prose for each section.
    prose, *rest = re.split(r"^([A-Z][\w ]*):\n((?: +.*\n|\n)+)", docstring + "\n", flags=re.M)
    yield prose.strip("\n")
    for title, indented, prose in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        body = textwrap.dedent(indented).strip("\n")
        if title.startswith("Example"):
            yield from (f"**{title}:**", code(body))
        elif title in ("Returns", "Yields") or not re.match(r"[*\w, .]+:\s", body):
            yield f"**{title}:** {' '.join(body.split())}"
        else:
            entries = [" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", body)]
            items = [re.sub(r"^([*\w, .]+):", r"`\1`:", entry) for entry in entries]
            yield from (f"**{title}:**", "\n".join(f"- {item}" for item in items))
        yield prose.strip("\n")


# Commands and components


def flag_row(option: Any) -> tuple[str, str]:
    flags = ", ".join(option.opts)
    if not option.is_flag:
        flags += f" {option.metavar or 'VALUE'}"
    return f"`{flags}`", option.help or ""


def command_blocks() -> Iterator[str]:
    """Yield a section for each command. Flags that are the same as for `run` are only named."""
    commands = public_api.commands()
    rows_of_run = {flag_row(option) for option in public_api.parameters(commands["run"], "option")}
    yield "## Commands"
    for name, command in commands.items():
        usage = ["fuzzcore", name]
        for argument in public_api.parameters(command, "argument"):
            usage.append(argument.metavar if argument.required else f"[{argument.metavar}]")
        yield from (f"### `{' '.join(usage)}`", " ".join(command.help.split()))
        rows, shared = [], []
        for option in public_api.parameters(command, "option"):
            if option.hidden:
                continue
            if name != "run" and flag_row(option) in rows_of_run:
                shared.append(f"`{option.opts[0]}`")
            else:
                rows.append(flag_row(option))
        if rows:
            yield table(["Flag", "Meaning"], rows)
        if shared:
            yield f"As for `run`: {', '.join(shared)}."


def component_cells(entry: dict[str, Any]) -> dict[str, str]:
    """Return a component's row, by the title of each column."""
    cells = {"Name": f"`{entry['name']}`", "Description": entry["description"]}
    if "form" in entry:
        cells["Form"] = f"`{entry['form']}`" if entry["form"] else ""
    if "options" in entry:
        options = (f"`{option['name']}={option['default'] or '?'}`" for option in entry["options"])
        cells["Options, with their defaults"] = ", ".join(options)
    return cells


def component_blocks() -> Iterator[str]:
    yield "## Components"
    yield "`fuzzcore plugins NAME` shows the same. An option with `?` has no default."
    for kind, entries in public_api.components().items():
        if rows := [component_cells(entry) for entry in entries]:
            yield f"### {kind.capitalize()}"
            yield table(list(rows[0]), [list(row.values()) for row in rows])


# Python


class PublicSpelling(ast.NodeTransformer):
    """Rewrites an expression for readers who cannot see the module that it stands in."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def visit_Name(self, node: ast.Name) -> ast.AST:
        """Replace a private constant or type alias with its value."""
        statement = public_api.statement_defining(node.id, self._module)
        if node.id.startswith("_") and isinstance(statement, ast.Assign):
            value: ast.AST = self.visit(copy.deepcopy(statement.value))
            return value
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        """Drop the name of a private module from before a class."""
        name = ast.unparse(node.value)
        owner = sys.modules.get(name) or getattr(self._module, name, None)
        if inspect.ismodule(owner) and owner.__name__.startswith("fuzzcore."):
            return ast.Name(node.attr)
        return node


def expression(node: ast.expr, module: ModuleType) -> str:
    return ast.unparse(PublicSpelling(module).visit(copy.deepcopy(node)))


def annotation(node: ast.expr, module: ModuleType) -> str:
    """Return a type as text, without the quotes of a forward reference."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        node = ast.parse(node.value, mode="eval").body
    return expression(node, module)


def call(name: str, parameters: Sequence[str], result: str = "") -> str:
    """Return a signature on one line or, if that is too long, with a line for each parameter."""
    line = f"{name}({', '.join(parameters)}){result}"
    if len(line) <= _WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), f"){result}"])


def signature(name: str, function: Definition) -> str:
    """Return a function's signature with its types and defaults, and without `self`."""
    node, module = function.node, function.module
    assert isinstance(node, ast.FunctionDef)

    def parameter(argument: ast.arg, default: ast.expr | None = None) -> str:
        text = argument.arg
        if argument.annotation:
            text += f": {annotation(argument.annotation, module)}"
        return f"{text} = {expression(default, module)}" if default else text

    arguments = node.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + [*arguments.defaults]
    parts = list(map(parameter, positional, defaults))
    if arguments.vararg:
        parts.append(f"*{parameter(arguments.vararg)}")
    elif arguments.kwonlyargs:
        parts.append("*")
    parts += map(parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parts.append(f"**{parameter(arguments.kwarg)}")
    parts = [part for part in parts if part not in ("self", "cls") and not part.startswith("_")]
    if node.name == "__init__" or node.returns is None:
        return call(name, parts)
    return call(name, parts, f" -> {annotation(node.returns, module)}")


def is_method(member: Definition) -> bool:
    """Return whether a member is defined by `def`, and is no property."""
    return isinstance(member.node, ast.FunctionDef) and callable(member.value)


def declaration(attribute: Definition) -> str:
    """Return an attribute or property as `name: type = default`, as far as the source says."""
    node, module, text = attribute.node, attribute.module, attribute.name
    if isinstance(node, ast.FunctionDef) and node.returns:
        return f"{text}: {annotation(node.returns, module)}"
    if isinstance(node, ast.AnnAssign):
        text += f": {annotation(node.annotation, module)}"
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        # What `__init__` assigns is no default, and a call is plumbing such as `field(...)`.
        is_in_class_body = not ast.unparse(node).startswith("self.")
        if is_in_class_body and not isinstance(node.value, ast.Call):
            text += f" = {expression(node.value, module)}"
    return text


def listed_members(cls: type, public: Sequence[type]) -> list[Definition]:
    """Return the members to show under a class. Those of a public base are shown under that."""
    bases = public_api.project_bases(cls)
    inherited = {base for other in bases[1:] if other in public for base in other.__mro__}
    elsewhere = {
        name for base in bases if base in inherited for name in public_api.declared_members(base)
    }
    members: dict[str, Definition] = {}
    for base in bases:
        if base not in inherited:
            for name, member in public_api.declared_members(base).items():
                is_bare_override = name in elsewhere and not member.description
                if member.is_listed and (name == "__init__" or not is_bare_override):
                    members.setdefault(name, member)
    return list(members.values())


def constructor(name: str, definition: Definition, members: Sequence[Definition]) -> str | None:
    """Return how to make an instance, or None if only fuzzcore makes them."""
    cls = definition.value
    for member in members:
        if member.name == "__init__":
            is_documented = member.description or "\nArgs:" in definition.description
            if is_documented or issubclass(cls, Exception):
                return signature(name, member)
            return None
    if not (dataclasses.is_dataclass(cls) or issubclass(cls, tuple)):
        return None
    fields = inspect.signature(cls).parameters.values()
    if any(field.name.startswith("_") for field in fields):
        return None
    parts: list[str] = []
    for field in fields:
        if field.kind == field.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        parts.append(field.name if field.default is field.empty else f"{field.name}=...")
    return call(name, parts)


def class_blocks(name: str, definition: Definition, public: Sequence[type]) -> Iterator[str]:
    cls = definition.value
    members = listed_members(cls, public)
    if cls not in public_api.result_classes() and (usage := constructor(name, definition, members)):
        yield code(usage)
    yield from docstring_blocks(definition.description)
    for member in members:
        if member.name == "__init__":
            yield from docstring_blocks(member.description)
    if bases := [f"`{base.__name__}`" for base in cls.__mro__[1:] if base in public]:
        yield f"It is a subclass of {bases[0]}, and has its members too."
    attributes = [member for member in members if not is_method(member)]
    if attributes:
        rows = [(f"`{declaration(member)}`", member.description) for member in attributes]
        yield table(["Attribute", "Description"], rows)
    for member in members:
        if is_method(member) and member.name != "__init__":
            yield from function_blocks(f"{cls.__name__}.{member.name}", member, level=5)


def function_blocks(name: str, function: Definition, level: int = 4) -> Iterator[str]:
    yield from (f"{'#' * level} `{name}`", code(signature(name, function)))
    # A command's settings are its flags, which the section on commands has listed.
    yield from docstring_blocks(function.description.partition("\n\nSettings:\n")[0])


def documented_classes() -> dict[str, Definition]:
    """Return the public classes, and then the results that cannot be imported by name."""
    names = public_api.python_names()
    classes = {name: names[name] for name in names if inspect.isclass(names[name].value)}
    exported = [definition.value for definition in classes.values()]
    results = [cls for cls in public_api.result_classes() if cls not in exported]
    return classes | {cls.__name__: public_api.define_class(cls) for cls in results}


def python_blocks() -> Iterator[str]:
    names, classes = public_api.python_names(), documented_classes()
    public = [definition.value for definition in classes.values()]
    yield "## Python"
    yield (
        "These are all of the public names: [functions](#functions), [classes](#classes) and "
        "[hooks](#hooks). Any other module or member may change without notice."
    )
    yield "### Functions"
    for name, definition in names.items():
        if isinstance(definition.node, ast.FunctionDef):
            yield from function_blocks(name, definition)
        elif name not in classes:
            yield from (f"#### `{name}`", definition.description)
    yield "### Classes"
    yield (
        "A class without `fuzzcore.` before its name is what a function returns. "
        "Its attributes are public, but its name is not."
    )
    for name, definition in classes.items():
        yield f"#### `{name}`"
        yield from class_blocks(name, definition, public)
    yield "### Hooks"
    yield "A [plugin](plugins.md) defines any of these, and marks each with `@fuzzcore.hookimpl`."
    for name, hook in public_api.declared_members(Hooks).items():
        yield from function_blocks(name, hook)


def page() -> str:
    """Return the whole text of docs/reference.md."""
    blocks = [_INTRODUCTION, *command_blocks(), *component_blocks(), *python_blocks()]
    return "\n\n".join(block for block in blocks if block) + "\n"


def undescribed_members() -> Iterator[str]:
    """Yield the members of exported classes that have no docstring and no comment.

    Results are left out, since docs/results.md describes their attributes.
    """
    classes = documented_classes().values()
    public, results = [definition.value for definition in classes], public_api.result_classes()
    for definition in classes:
        if definition.value in results:
            continue
        for member in listed_members(definition.value, public):
            in_docstring = public_api.describes(definition.description, "Attributes", member.name)
            if not (member.description or in_docstring or member.name == "__init__"):
                yield f"{definition.name}.{member.name}"


if __name__ == "__main__":
    REFERENCE.write_text(page(), encoding="utf-8")
    if undescribed := list(undescribed_members()):
        print(f"These members have no description: {', '.join(undescribed)}")
