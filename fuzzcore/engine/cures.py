"""Hints for the usual mistakes in a new component. Each says what to write instead."""

import inspect
import re
import traceback
from contextlib import suppress
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from fuzzcore.contracts.batches import Samples
from fuzzcore.contracts.mutation import Parents, Queue, Step
from fuzzcore.contracts.setup import Setup
from fuzzcore.contracts.task import Task
from fuzzcore.contracts.transformation import Transformation
from fuzzcore.errors import suggest
from fuzzcore.target.layers import Reading

#: What each method's author may not expect of its result, by what messages call that result.
_SHAPES = {
    "mutants": "Return one mutant for each parent, each in the shape of `parents.inputs[0]`, with "
    "any channels first. For another number, return fuzzcore.Mutants(inputs, parents=rows).",
    "notes": "Set note_size in the class to the number of notes for each mutant, and return "
    "fuzzcore.Mutants(inputs, notes=notes) with [rows, note_size] floats.",
}
_ONE_FOR_EACH_ROW = (
    "Give one value for each row of the batch. Reduce the other axes, as with .amax(1) or .any(1), "
    "and drop an axis of size 1 with .squeeze(1)."
)
VERDICT = "Return fuzzcore.Verdict(failed), where `failed` is a [rows] bool tensor."
NOT_FINITE = "Look for a division by 0, or for a root or a logarithm of a negative number."
USE_STEP_RNG = "Use torch with the campaign's generator: torch.rand(size, generator=step.rng)."
SEED_FROM_PARAMETERS = (
    "`apply` must depend only on its arguments. For a random pattern, give each row a generator: "
    "torch.Generator().manual_seed(int(parameters[row, 1] * 2**24))."
)
CALL_SUPER = "Call super().__init__(setup, low, high) in its constructor."


def for_type(value: object, role: str) -> str:
    """Return the cure for a result that is no tensor. `role` is what messages call the result."""
    if value is None:
        return _SHAPES[role] if role == "notes" else "End the method with a `return`."
    if isinstance(value, np.ndarray):
        return "Convert it with torch.from_numpy(array)."
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        return "Return one tensor. Join a tensor for each row with torch.stack(rows)."
    return "Each call handles a whole batch, so return a tensor with an entry for each row."


def for_dtype(expected: torch.dtype, role: str) -> str:
    """Return the cure for a result of another kind of dtype."""
    if expected == torch.bool:
        return "Return the result of a comparison, such as `value > limit`."
    if role == "mutants":
        return "Convert them with .float(). An image's values run from 0 to 1, and not to 255."
    return f"Convert it with .{'float' if expected.is_floating_point else 'long'}()."


def for_shape(role: str, expected: tuple[int, ...], component: object) -> str:
    """Return the cure for a result that does not have the `expected` shape, or ""."""
    if role == "mutants" and isinstance(component, Transformation):
        return "Have `apply` return the shape of its images, [rows, channels, height, width]."
    is_for_rows = len(expected) == 1 and (role.startswith("'") or role in ("gains", "rows to keep"))
    return _ONE_FOR_EACH_ROW if is_for_rows else _SHAPES.get(role, "")


def for_missing_methods(factory: object) -> str:
    """Return the cure for a class that lacks some required methods, or ""."""
    names = sorted(getattr(getattr(factory, "func", factory), "__abstractmethods__", ()))
    calls = (_call_of(getattr(factory, "func", factory), name) for name in names)
    return f"Define {' and '.join(calls)} in its class." if names else ""


def for_error(error: BaseException, component: object = None) -> str:
    """Return where a plugin's own code raised and, for a usual mistake, the cure."""
    return " ".join(filter(None, [_place_of(error), _cure_for(error, component)]))


def for_unread_layers(component: object) -> str:
    """Return the cure if a component's code uses a reading that it has not asked for, or ""."""
    if hasattr(component, "reads"):
        with suppress(OSError, TypeError):  # The class may have no source.
            used = re.findall(r"\btrial\.(\w+)", inspect.getsource(type(component)))
            for name in sorted(set(used) & set(get_args(Reading)) - set(component.reads)):
                return f'trial.{name} is empty unless its class has reads = ("{name}",).'
    return ""


def _cure_for(error: BaseException, component: object) -> str:
    text = str(error)
    if isinstance(error, AttributeError):
        return _for_attribute(error.obj, error.name or "", component)
    if isinstance(error, TypeError):
        if re.match(r"(Transformation\.__init__|object\.__init__|Component\.__init__)\(", text):
            return (
                "A Transformation calls super().__init__(setup, low, high). "
                "Any other component need not call it."
            )
        called = re.match(r"[\w.<>]*?(\w+)\(\) (takes|missing) .*positional", text)
        if called and component is not None and (call := _call_of(type(component), called[1])):
            return f"Define it as {call}."
        if re.search(r"\b(Parents|Trial)\b", text):
            return "Its tensors are its attributes, such as parents.inputs or trial.scores."
    if "Boolean value of Tensor" in text or "converted to Scalar" in text or "one element" in text:
        return (
            "Each call handles a whole batch. Use &, | and torch.where in place of `and`, `or` and "
            "`if`, or loop over the rows."
        )
    if "must match the size of tensor" in text:
        return (
            "To combine [rows] values with a batch, give them its number of axes, "
            "as in values[:, None, None, None] for images."
        )
    return ""


def _for_attribute(owner: object, name: str, component: object) -> str:
    """Return the cure for reading an attribute that `owner` lacks, or ""."""
    if isinstance(owner, torch.Generator):
        return "It is torch's generator. Pass it on, as in torch.rand(size, generator=step.rng)."
    if isinstance(owner, Parents) and hasattr(Tensor, name):
        return "The batch to mutate is the tensor parents.inputs."
    if isinstance(owner, Parents | Queue | Samples | Setup | Step):
        return suggest(name, (each for each in dir(owner) if not each.startswith("_")))
    if isinstance(owner, Transformation) and name in ("setup", "low", "high"):
        return CALL_SUPER
    if isinstance(owner, Task) and name == "setup":
        return "A task has its setup only from `judge` on, once the seeds are read."
    if owner is component and name == "setup":
        return "Keep it in the constructor: `def __init__(self, setup): self.setup = setup`."
    return ""


def _call_of(kind: object, method: str) -> str:
    """Return a method as its contract has it, such as `mutate(self, parents, step)`, or ""."""
    for base in reversed(getattr(kind, "__mro__", ())):
        if base.__module__.startswith("fuzzcore.") and inspect.isfunction(vars(base).get(method)):
            return f"`{method}({', '.join(inspect.signature(vars(base)[method]).parameters)})`"
    return ""


def _place_of(error: BaseException) -> str:
    """Return the last line that ran in the first file outside the core, which is the plugin's."""
    core = Path(__file__).parents[1]
    frames = traceback.extract_tb(error.__traceback__)
    outside = [
        frame
        for frame in frames
        if not Path(frame.filename).is_relative_to(core)
        and Path(frame.filename).name != "contextlib.py"
    ]
    if not outside:
        return ""
    last = [frame for frame in outside if frame.filename == outside[0].filename][-1]
    line = f": `{last.line}`" if last.line else ""
    return f"It raised in line {last.lineno} of {Path(last.filename).name}{line}."
