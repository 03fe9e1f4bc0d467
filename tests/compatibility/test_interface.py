"""What is promised, and what the manual says of it."""

import hashlib
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fuzzcore

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), ROOT / "examples/README.md"]
#: The SHA-256 of each release's list of promises. A list never changes once it is released.
RELEASES = {
    "interface-0.1.0.txt": "36194879d7089bbe2f93a909cb9377b78224892b88d96b1269ef927d2e82a1f4"
}
#: Release 0.1.0 offered these too, but its list left them out.
UNLISTED_PROMISES = {
    "python": ["fuzzcore.Parents.rounds", "fuzzcore.Loader.form", "fuzzcore.Reader.form"],
    "loader": ["other", "module", "python", "onnx", "nnet", "torch", "hf", "timm"],
    "reader": ["npz", "npy", "idx", "csv", "folder"],
}


@pytest.fixture
def public_api(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module("public_api")


@pytest.fixture
def make_reference(public_api):
    return importlib.import_module("make_reference")


def takes_the_same_calls(signature, released):
    """Return whether `signature` is the released one, but for new parameters that are optional."""
    released_names = re.findall(r"\w+", released)
    kept, is_shifted = [], False
    for parameter in signature.parameters.values():
        is_positional = parameter.kind == parameter.POSITIONAL_OR_KEYWORD
        if parameter.name in released_names:
            if is_positional and is_shifted:
                return False
            kept.append(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        elif parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD:
            return False
        elif is_positional:
            is_shifted = True
    return str(inspect.Signature(kept)) == released


def broken_promises(released_lines, promises):
    """Return the lines of a released list that today's code does not keep."""
    broken = []
    for line in released_lines:
        name, parameters = re.fullmatch(r"([^(]+)(.*)", line).groups()
        if name not in promises or (
            parameters and not (promises[name] and takes_the_same_calls(promises[name], parameters))
        ):
            broken.append(line)
    return broken


def test_the_released_lists_are_as_they_were_released():
    files = (ROOT / "tests").glob("interface*.txt")
    assert {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files} == RELEASES


def test_no_released_promise_is_broken(public_api):
    lines = [f"{kind} {name}" for kind, names in UNLISTED_PROMISES.items() for name in names]
    for name in RELEASES:
        lines += (ROOT / "tests" / name).read_text("utf-8").splitlines()
    promises = public_api.promises()
    # The list of 0.1.0 has this internal member by mistake. It stays, but is not in the reference.
    if hasattr(fuzzcore.Trial, "mutant_rows"):
        promises["python fuzzcore.Trial.mutant_rows"] = None
    assert broken_promises(lines, promises) == []


@pytest.mark.parametrize(
    ("function", "is_kept"),
    [
        (lambda a, b, *, c: 0, True),
        (lambda a, b, new=1, *, c, newer=2, **more: 0, True),
        (lambda a, new=1, b=2, *, c: 0, False),
        (lambda a, b, *, c, required: 0, False),
        (lambda b, a, *, c: 0, False),
        (lambda a, renamed, *, c: 0, False),
        (lambda a, *, b, c: 0, False),
        (lambda a, b: 0, False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(function, is_kept):
    promises = {"python f": inspect.signature(function)}
    broken = broken_promises(["python f(a, b, *, c)", "python gone"], promises)
    assert broken == (["python gone"] if is_kept else ["python f(a, b, *, c)", "python gone"])


def test_every_public_name_can_be_imported_and_has_a_docstring(public_api):
    names = public_api.python_names()
    for name in fuzzcore.__all__:
        assert getattr(fuzzcore, name) is names[f"fuzzcore.{name}"].value
    assert [name for name, definition in names.items() if not definition.description] == []


def test_an_automatic_or_inherited_docstring_does_not_count(public_api, monkeypatch, tmp_path):
    source = """
from dataclasses import dataclass

@dataclass
class Automatic:
    value: int

class Written:
    "Somebody wrote this."

class Inherited(Written):
    pass
"""
    (tmp_path / "docstring_samples.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("docstring_samples")
    names = "Automatic", "Written", "Inherited"
    assert all(inspect.getdoc(getattr(module, name)) for name in names)
    descriptions = [public_api.define(name, module).description for name in names]
    assert descriptions == ["", "Somebody wrote this.", ""]


def test_the_reference_is_up_to_date(make_reference):
    is_current = make_reference.REFERENCE.read_text("utf-8") == make_reference.page()
    assert is_current, "run tools/make_reference.py"


def test_the_reference_keeps_every_section_of_a_docstring(make_reference):
    docstring = """Run a model.

    Args:
        inputs: `[rows, features]`, on
            the model's device.
        **settings: Any flag.

    Returns:
        The scores: one for each class.

    Raises:
        InputError: If there are no rows.

    A last remark.
    """
    blocks = make_reference.docstring_blocks(inspect.cleandoc(docstring))
    assert [block for block in blocks if block] == [
        "Run a model.",
        "**Args:**",
        "- `inputs`: `[rows, features]`, on the model's device.\n- `**settings`: Any flag.",
        "**Returns:** The scores: one for each class.",
        "**Raises:**",
        "- `InputError`: If there are no rows.",
        "A last remark.",
    ]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fuzzcore", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "pydantic", "lmdb"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_of_the_manual_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.S)
    for file, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", prose)):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
