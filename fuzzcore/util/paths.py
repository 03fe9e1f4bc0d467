"""Keeping the paths of the user's machine out of what is stored and shared.

In text for people, a path is cut down to its last name. A value that a component needs again, such
as an option, is stored as a *reference*: `<KEY.CONTENT>name`. KEY is a digest of the value, under
which the value is saved in the user's state folder. CONTENT is a digest of the file that the value
names, by which another machine can find the same file.

A *spec* is a component with its options, as the user types it: `NAME:key=value,...`.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from fuzzcore.errors import RunError
from fuzzcore.util.files import state_folder, write_state

#: The start of an absolute path, or of a path from a home folder or a parent folder.
_ROOT = r"""
    (?<![\w/\\.~)\]*%$]) (?:
        # A URL of a local file
        (?: file:/+ | \w+:///+ ) (?:[A-Za-z]:/)?
        # A drive, a home folder or an environment variable
      | (?: [A-Za-z]: | ~(?:[A-Za-z_][\w.-]*)? | \$\w+ | \$\{\w+\} | %\w+% ) (?!//) [/\\]+
        # Parent folders
      | (?: \.\.[/\\]+ )+
        # A network share, with backslashes or with slashes
      | \\{2,} (?: \?\\+ (?:[A-Za-z]:\\+)? )? (?=[\w.-]+\\)
      | (?<!:) // (?=[\w.-]+/)
        # The root folder, but not a class of Open Images, such as /m/01g317
      | / (?= [^\s/]+/ | [^\W\d][^/\n]*/ ) (?! [mgt]/\w+(?![\w/]) )
    )
"""
#: A name without spaces. Punctuation counts only inside it, as in O'Neil, run=3 or 10:00.
_WORD = r"""(?: [^\s/\\'"<>|:;,=] | (?<=\w) [',=] (?=\w) | (?<=\d) : (?=\d) )+"""
# A folder's name may have spaces, so words belong to the path if a separator follows them soon.
# The slash of a fraction, such as 8/255, is no separator.
_MORE_WORDS = rf"""
    (?: ,?[ ]{{1,3}} (?![~$%]|\.\.) {_WORD} ){{1,7}}
    (?! (?<=\d) /\d+ (?:[\s.,]\s|\s|$) )
"""
_FOLDER = rf"{_WORD} (?:{_MORE_WORDS})? [/\\]+"
_PATH = re.compile(
    rf"(?P<root>{_ROOT}) (?P<folders>(?:{_FOLDER})*) (?P<name>(?:{_WORD})?)", re.VERBOSE
)
_ROOTED = re.compile(rf"{_ROOT} | /", re.VERBOSE)
_HOMES = ("home", "Users")
_REFERENCE = re.compile(r"<([0-9a-f]{16})\.([0-9a-f]{16})>([^,:]*)")
_OPTION_VALUE = re.compile(r"(?<==)[^,]+")
#: A colon between the items of a list, and not one after a drive's letter or a URL's scheme.
_LIST_COLON = re.compile(r"(?<!\b[A-Za-z]):(?!//)|:(?![/\\])")
#: The CONTENT of a reference to something that is neither a file nor a folder.
_NO_CONTENT = "0" * 16
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')

#: The value of each KEY that this process has stored, in case the state folder cannot be written.
_saved_values: dict[str, str] = {}


def without_folders(text: str) -> str:
    """Return `text` with each absolute or home-relative path cut down to its last name."""
    if "/" not in text and "\\" not in text:
        return text
    # The home folder is known exactly, so even a user name with odd characters is removed.
    home = os.path.expanduser("~").rstrip("/\\")  # noqa: PTH111 (Path's version may raise)
    if home.count(os.sep) > 1:
        text = re.sub(rf"(?<![\w/\\]){re.escape(home)}(?![\w-])", "~", text)
    return _PATH.sub(_last_name, text)


def _last_name(path: re.Match[str]) -> str:
    """Return the last name in a path, or "~" if that would be the name of a user."""
    parts = [part for part in re.split(r"[/\\]+", path["folders"] + path["name"]) if part]
    if path["root"] == "/" and not path["folders"]:
        return path[0]
    is_home = len(parts) == 2 and parts[0] in _HOMES
    return "~" if is_home or not parts else parts[-1]


def short_names(names: Sequence[str]) -> list[str]:
    """Return the seeds' names without the folders of the user's machine.

    A path keeps its file's name. It also keeps its last folder if the seeds are in several folders.
    """
    paths = {name: re.split(r"[/\\]+", name) for name in names if _ROOTED.match(name)}
    parent_folders = {tuple(parts[-2:-1]) for parts in paths.values()}
    kept = 2 if len(parent_folders) > 1 else 1
    return [
        "/".join(paths[name][1:][-kept:]) if name in paths else without_folders(name)
        for name in names
    ]


def stored_spec(spec: str) -> str:
    """Return a spec with a reference in place of each path, and save the paths on this machine."""

    def stored(option: re.Match[str]) -> str:
        value = option[0].strip()
        is_single_path = os.path.exists(value)  # noqa: PTH110 (Path's version may raise)
        items = [value] if is_single_path else _LIST_COLON.split(value)
        references = [_reference(item, Path(item)) or item for item in items]
        return option[0] if references == items else ":".join(references)

    return _OPTION_VALUE.sub(stored, spec)


def portable_spec(spec: str) -> str:
    """Return a spec without its plugin's package, which changes when a file becomes a package.

    A built-in component keeps its package, so that it never equals a plugin's of the same name.
    """
    name, colon, options = spec.partition(":")
    return spec if name.startswith("fuzzcore/") else name.rpartition("/")[2] + colon + options


def shown_spec(spec: str) -> str:
    """Return a stored spec as it would be typed if its files were in the current folder."""
    return _REFERENCE.sub(r"\3", spec)


def restore_spec(spec: str, candidates: Callable[[], Iterable[Path]] = tuple) -> str:
    """Return a stored spec with its paths restored.

    A file whose path is not saved on this machine is looked for among `candidates()`. If it is not
    found, its reference stays in the spec.
    """
    return _REFERENCE.sub(lambda found: _resolve(found, candidates) or found[0], spec)


def missing_files(spec: str) -> list[str]:
    """Return the file names of the references that `restore_spec` has left in this spec."""
    return [found[3] for found in _REFERENCE.finditer(spec)]


def stored_json(text: str) -> str:
    """Return JSON with a reference in place of each string that holds a path, which is saved."""
    if "/" not in text and "\\" not in text:
        return text
    return _replace_strings(text, _reference)


def restore_json(text: str) -> str:
    """Return stored JSON with its paths restored. An unknown path becomes its last name."""

    def path(value: str) -> str | None:
        found = _REFERENCE.fullmatch(value)
        return _resolve(found) if found else None

    return _replace_strings(text, path) if '"<' in text else text


def _replace_strings(text: str, change: Callable[[str], str | None]) -> str:
    """Apply `change` to each string in JSON. A string stays if `change` returns None."""

    def changed(string: re.Match[str]) -> str:
        value = change(json.loads(string[0]))
        return string[0] if value is None else json.dumps(value)

    return _JSON_STRING.sub(changed, text)


@cache
def _is_top_folder(name: str) -> bool:
    """Return whether `name` is a folder in the root of this machine, or holds home folders."""
    return name in _HOMES or os.path.isdir(f"/{name}")  # noqa: PTH112 (Path's version may raise)


def _is_file_path(path: re.Match[str]) -> bool:
    """Return whether a match is a file's path, and not an ONNX layer such as /features/0/Conv."""
    return path["root"] != "/" or (bool(path["folders"]) and _is_top_folder(path[0].split("/")[1]))


def _reference(value: str, file: Path | None = None) -> str | None:
    """Save `value` and return its reference, or return None if `value` holds no path.

    `file` is the file that `value` names, if another machine should be able to find it.
    """
    if not any(map(_is_file_path, _PATH.finditer(value))):
        return None
    key = _digest(os.fsencode(value))
    content = _content_digest(file) if file else _NO_CONTENT
    name = file.name if file and content != _NO_CONTENT else without_folders(value)
    _save_value(key, value)
    return f"<{key}.{content}>{re.sub('[,:]', '_', name)}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _content_digest(path: Path) -> str:
    """Return a digest of a file's bytes or of a folder's list of names, or `_NO_CONTENT`."""
    with suppress(OSError, ValueError, RuntimeError):
        path = path.expanduser()
        if path.is_dir():
            return _digest(b"/".join(sorted(os.fsencode(item.name) for item in path.iterdir())))
        if path.is_file():
            status = path.stat()
            return _file_digest(path.absolute(), status.st_mtime_ns, status.st_size)
    return _NO_CONTENT


@cache
def _file_digest(path: Path, modified: int, size: int) -> str:
    """Return a digest of a file. `modified` and `size` make the cache notice a change."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _save_value(key: str, value: str) -> None:
    """Save the value of a reference in this process and, if possible, in the state folder."""
    _saved_values[key] = value
    record = state_folder() / "paths" / key
    if not os.path.exists(record):  # noqa: PTH110 (Path's version may raise)
        with suppress(RunError):
            write_state(record, os.fsencode(value))


def _resolve(
    reference: re.Match[str], candidates: Callable[[], Iterable[Path]] = tuple
) -> str | None:
    """Return the saved path or, if that is gone, a candidate with the same name and content.

    Without such a candidate, return the saved path anyway, or None if there is none.
    """
    key, content, name = reference.groups()
    saved = _saved_values.get(key)
    with suppress(OSError):
        saved = os.fsdecode((state_folder() / "paths" / key).read_bytes())
    if content == _NO_CONTENT:  # It may be a file that the component has yet to write.
        return saved or name
    if saved and _content_digest(Path(saved)) != _NO_CONTENT:
        return saved
    # A path with a comma cannot stand in a spec.
    same_name = (path for path in candidates() if path.name == name and "," not in str(path))
    return next((str(path) for path in same_name if _content_digest(path) == content), saved)
