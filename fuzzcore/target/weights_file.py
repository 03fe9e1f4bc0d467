"""Reading a safetensors file or a torch file without running any code that it names."""

import _compat_pickle
import pickletools
import re
import warnings
import zipfile
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from fuzzcore.errors import InputError, existing_file
from fuzzcore.inputs.limits import check_expansion

SAVE_HINT = "Save the weights alone: torch.save(model.state_dict(), FILE), or use safetensors."
#: A file in torch's old format begins with three small pickles, and the checkpoint is the fourth.
_OLD_FORMAT_PICKLES = 4
#: A pickle is read slowly, so it may exceed the size of its whole archive only by this many bytes.
_PICKLE_ALLOWANCE = 2**20
#: torch's default, and the only pickle protocol that its safe unpickler reads in full.
_PROTOCOL = 2
_MOST_NUMBERS = 2**20


class Placeholder:
    """Stands in for any class or function that a checkpoint names beside its tensors."""

    #: What the checkpoint gives to the class, and then to the instance. Both are plain data.
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: object, **keywords: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


def numbers_in(value: Any) -> NDArray[np.float64] | None:
    """Return the values of a number, a list, a tensor or a pickled NumPy array, or else None."""
    with suppress(AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        if isinstance(value, Placeholder):
            # An array has its type and its bytes in its state, and a scalar in its arguments.
            dtype, data = value.state[2::2] if value.state else value.arguments
            if not re.fullmatch(r"[fiu]\d", dtype.arguments[0]):
                return None
            value = np.frombuffer(data, dtype.state[1] + dtype.arguments[0])
        elif isinstance(value, torch.Tensor) and value.numel() <= _MOST_NUMBERS:
            value = value.detach().double().numpy()
        elif isinstance(value, list | tuple):
            items: Any = (None if isinstance(v, list | tuple) else numbers_in(v) for v in value)
            value = [item.item() for item in items]
        elif type(value) not in (int, float):
            return None
        return np.ravel(value).astype(np.float64) if np.size(value) else None
    return None


class _DictPlaceholder:
    """Stands in for a class that holds keys. torch's safe unpickler fills only plain dicts."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


class _ListPlaceholder:
    """Stands in for a class that holds items, such as a deque."""

    def __new__(cls, *arguments: object) -> Any:
        return []


#: The placeholder for a class whose instances are filled by each of these pickle instructions.
_FILLED_BY = {
    "SETITEM": _DictPlaceholder,
    "SETITEMS": _DictPlaceholder,
    "APPEND": _ListPlaceholder,
    "APPENDS": _ListPlaceholder,
}


def read_file(path: Path) -> object:
    """Return what a file holds, with a `Placeholder` for all but tensors and plain containers.

    A checkpoint, such as Lightning's, also holds settings and callbacks, whose code must not run.
    """
    existing_file(path, "weights file")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        classes = _placeholders(path)
        # A pickle fetches a class that is nested in another with `getattr`.
        nested = classes.pop("builtins.getattr", Placeholder)
        placeholders: Any = [(kind, name) for name, kind in classes.items()]
        placeholders += [nested, (lambda *arguments: nested, "builtins.getattr")]
        with torch.serialization.safe_globals(placeholders), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(path, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except Exception as error:  # torch's message is left out: it advises unsafe loading.
        if (protocol := _protocol(path)) != _PROTOCOL:
            raise InputError(
                f"{path} was saved with pickle protocol {protocol}, which torch cannot read "
                "without the risk of running code.",
                f"Save it again with torch.save(..., pickle_protocol={_PROTOCOL}), which is the "
                "default, or use safetensors.",
            ) from error
        raise InputError(
            f"{path} is damaged, or holds more than plain tensors ({type(error).__name__}).",
            SAVE_HINT,
        ) from error


def _protocol(path: Path) -> int:
    """Return the pickle protocol of a torch file, or the default if the file does not show one."""
    with suppress(Exception), path.open("rb") as file:
        if (start := file.read(2)) == b"PK":
            with zipfile.ZipFile(file) as archive:
                name = next(each for each in archive.namelist() if each.endswith("/data.pkl"))
                with archive.open(name) as stream:
                    start = stream.read(2)
            if start[:1] in (b"}", b"c"):  # The protocols before 2 do not declare themselves.
                return 1
        if start[0] == 0x80 and _PROTOCOL <= start[1] <= 5:
            return start[1]
    return _PROTOCOL


def _placeholders(path: Path) -> dict[str, type]:
    """Return a placeholder for each class that a torch file names. Refuse a file that expands."""
    with path.open("rb") as file:
        if file.peek(2)[:2] != b"PK":
            return [_classes_in(file) for _ in range(_OLD_FORMAT_PICKLES)][-1]
        with zipfile.ZipFile(file) as archive:
            records = archive.infolist()
            check_expansion(sum(record.file_size for record in records), path, SAVE_HINT)
            pickle = next(each for each in records if each.filename.endswith("/data.pkl"))
            is_readable = pickle.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            if not is_readable or pickle.file_size > path.stat().st_size + _PICKLE_ALLOWANCE:
                raise InputError(
                    f"{path} is compressed beyond the limit for a torch file.", SAVE_HINT
                )
            with archive.open(pickle) as stream:
                return _classes_in(stream)


def _classes_in(pickle: Any) -> dict[str, type]:
    """Return a placeholder for each class or function that the next pickle in a stream names.

    Only the way in which a pickle fills an object shows whether it is like a dict or like a list.
    So this follows the pickle's stack without running it, and marks each object with its class.
    """
    classes: dict[str, type] = {}
    stack: list[str | None] = []
    marks: list[int] = []
    memo: dict[object, str | None] = {}
    for instruction, argument, _ in pickletools.genops(pickle):
        taken = instruction.stack_before
        if instruction.name == "GLOBAL":
            stack.append(_modern_name(str(argument)))
            classes.setdefault(_modern_name(str(argument)), Placeholder)
        elif instruction.name.startswith(("BININT", "LONG1")):
            stack.append("int")
        elif instruction.name == "REDUCE" and stack[-2:] == ["builtins.bytearray", "int"]:
            raise OverflowError  # torch would allocate that many bytes. No real array is saved so.
        elif instruction.name == "MARK":
            marks.append(len(stack))
        elif instruction.name.endswith("PUT"):
            memo[argument] = stack[-1]
        elif instruction.name.endswith("GET"):
            stack.append(memo.get(argument))
        else:
            start = len(stack) - len(taken)
            if pickletools.markobject in taken:
                start = marks.pop() - taken.index(pickletools.markobject)
            # An instruction that builds or fills an object takes its class, or the object, first.
            first = stack[start] if start < len(stack) else None
            stack[start:] = [first] * len(instruction.stack_after)
            if first and instruction.name in _FILLED_BY:
                classes[first] = _FILLED_BY[instruction.name]
    return classes


def _modern_name(pickled: str) -> str:
    """Return the dotted name under which torch looks up a class that has its Python 2 name."""
    module, _, name = pickled.partition(" ")
    if (module, name) in _compat_pickle.NAME_MAPPING:
        return ".".join(_compat_pickle.NAME_MAPPING[module, name])
    return f"{_compat_pickle.IMPORT_MAPPING.get(module, module)}.{name}"
