"""Keeping the paths of the user's machine out of what is stored and shared.

Text for people loses its folders for good. A value that a component needs again, such as an option,
is stored as a reference, `<DIGESTS>name`, and its path is noted in the user's state folder.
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
from fuzzcore.util.files import atomic_write, state_folder

_ROOT = r"""
    (?<![\w/\\.~)\]*%$]) (?:
        (?: file:/+ | \w+:///+ ) (?:[A-Za-z]:/)?
      | (?: [A-Za-z]: | ~(?:[A-Za-z_][\w.-]*)? | \$\w+ | \$\{\w+\} | %\w+% ) (?!//) [/\\]+
      | (?: \.\.[/\\]+ )+
      | \\{2,} (?: \?\\+ (?:[A-Za-z]:\\+)? )? (?=[\w.-]+\\)
      | (?<!:) // (?=[\w.-]+/)
      | / (?= [^\s/]+/ | [^\W\d][^/\n]*/ ) (?! [mgt]/\w+(?![\w/]) )  # not the class /m/01g317
    )
"""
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
#: Between the items of an option's list, and not after a drive's letter or a URL's scheme.
_LIST_COLON = re.compile(r"(?<!\b[A-Za-z]):(?!//)|:(?![/\\])")
_NO_CONTENT = "0" * 16
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')

#: By the first digest of a reference, in case the state folder cannot be written.
_noted: dict[str, str] = {}


def without_folders(text: str) -> str:
    """`text` with each absolute or home-relative path cut down to its last name."""
    if "/" not in text and "\\" not in text:
        return text
    # The home folder is known exactly, so a user name with spaces or odd characters goes too.
    if (home := os.path.expanduser("~").rstrip("/\\")).count(os.sep) > 1:  # noqa: PTH111
        text = re.sub(rf"(?<![\w/\\]){re.escape(home)}(?![\w-])", "~", text)
    return _PATH.sub(_last_name, text)


def _last_name(path: re.Match[str]) -> str:
    parts = [part for part in re.split(r"[/\\]+", path["folders"] + path["name"]) if part]
    if path["root"] == "/" and not path["folders"]:
        return path[0]
    is_home = len(parts) == 2 and parts[0] in _HOMES
    return "~" if is_home or not parts else parts[-1]


def short_names(names: Sequence[str]) -> list[str]:
    """Seeds' names. A path keeps its file's name, and its folder if that tells seeds apart."""
    paths = {n: re.split(r"[/\\]+", name) for n, name in enumerate(names) if _ROOTED.match(name)}
    kept = 2 if len({tuple(parts[-2:-1]) for parts in paths.values()}) > 1 else 1
    return [
        "/".join(paths[n][1:][-kept:]) if n in paths else without_folders(name)
        for n, name in enumerate(names)
    ]


def stored_spec(spec: str) -> str:
    """`NAME:key=value,...` with a reference for each value that holds a path."""

    def stored(option: re.Match[str]) -> str:
        value = option[0].strip()
        is_one = os.path.exists(value)  # noqa: PTH110 (it never raises)
        items = [value] if is_one else _LIST_COLON.split(value)
        references = [_reference(item, Path(item)) or item for item in items]
        return option[0] if references == items else ":".join(references)

    return _OPTION_VALUE.sub(stored, spec)


def shown_spec(spec: str) -> str:
    """A stored spec as it would be typed with its files in the current folder."""
    return _REFERENCE.sub(r"\3", spec)


def usable_spec(spec: str, candidates: Callable[[], Iterable[Path]] = tuple) -> str:
    """A stored spec with its paths. One that is not noted here is looked for in `candidates`."""
    return _REFERENCE.sub(lambda found: _resolved(found, candidates) or found[0], spec)


def missing_in(spec: str) -> list[str]:
    """The names of the files that `usable_spec` did not find."""
    return [found[3] for found in _REFERENCE.finditer(spec)]


def stored_json(text: str) -> str:
    """JSON with a reference for each string that holds a path."""
    if "/" not in text and "\\" not in text:
        return text
    return _each_string(text, _reference)


def usable_json(text: str) -> str:
    """Stored JSON with its paths. One that is not noted here becomes a bare name."""

    def path(value: str) -> str | None:
        found = _REFERENCE.fullmatch(value)
        return found and _resolved(found, tuple)

    return _each_string(text, path) if '"<' in text else text


def _each_string(text: str, change: Callable[[str], str | None]) -> str:
    def changed(string: re.Match[str]) -> str:
        value = change(json.loads(string[0]))
        return string[0] if value is None else json.dumps(value)

    return _JSON_STRING.sub(changed, text)


@cache
def _is_top_folder(name: str) -> bool:
    return name in _HOMES or os.path.isdir(f"/{name}")  # noqa: PTH112 (it never raises)


def _reference(value: str, file: Path | None = None) -> str | None:
    """None if `value` holds no path. An ONNX layer's name, such as /features/0/Conv, is none.

    With `file`, another machine can find the same content.
    """
    if not any(
        found["root"] != "/" or (found["folders"] and _is_top_folder(found[0].split("/")[1]))
        for found in _PATH.finditer(value)
    ):
        return None
    key, content = _digest(os.fsencode(value)), _content_digest(file) if file else _NO_CONTENT
    name = file.name if file and content != _NO_CONTENT else without_folders(value)
    _note(key, value)
    return f"<{key}.{content}>{re.sub('[,:]', '_', name)}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _content_digest(path: Path) -> str:
    """Of a file's bytes or a folder's list of names, by which another machine can find it."""
    with suppress(OSError, ValueError, RuntimeError):
        path = path.expanduser()
        if path.is_dir():
            return _digest(b"/".join(sorted(os.fsencode(item.name) for item in path.iterdir())))
        if path.is_file():
            status = path.stat()
            return _file_digest(path.absolute(), status.st_mtime_ns, status.st_size)
    return _NO_CONTENT


@cache
def _file_digest(path: Path, changed: int, size: int) -> str:
    """`changed` and `size` keep the cache true."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _note(key: str, value: str) -> None:
    _noted[key] = value
    if not os.path.exists(note := state_folder() / "paths" / key):  # noqa: PTH110
        with suppress(RunError), atomic_write(note) as file:
            file.write(os.fsencode(value))


def _resolved(reference: re.Match[str], candidates: Callable[[], Iterable[Path]]) -> str | None:
    """The noted path or, if that is gone, a file with the same name and content."""
    key, content, name = reference.groups()
    noted = _noted.get(key)
    with suppress(OSError):
        noted = os.fsdecode((state_folder() / "paths" / key).read_bytes())
    if content == _NO_CONTENT:  # such as a file that the component writes
        return noted or name
    if noted and _content_digest(Path(noted)) != _NO_CONTENT:
        return noted
    alike = (path for path in candidates() if path.name == name and "," not in str(path))
    return next((str(path) for path in alike if _content_digest(path) == content), noted)
