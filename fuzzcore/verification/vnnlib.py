"""`verify --vnnlib`: deciding a property in VNN-LIB 1.0, the format of the VNN-COMP competition.

A file declares the inputs X_0, X_1, ... and the outputs Y_0, Y_1, ..., and asserts what is unsafe:

    (declare-const X_0 Real)
    (declare-const Y_0 Real)
    (assert (and (>= X_0 0) (<= X_0 1)))
    (assert (or (<= Y_0 -3) (>= Y_0 3)))

`VnnlibParser` reads the text into S-expressions, and puts the assertions into disjunctive normal
form: a list of cases, each of which is a list of linear inequalities. The cases that have the same
bounds on the inputs become the clauses of one `Property`. `verify_file` loads the model, checks
that it fits the file, and gives those properties to the solver.
"""

import math
import re
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fuzzcore.campaign.harness import open_executor
from fuzzcore.campaign.loading import load_model, load_models
from fuzzcore.errors import InputError, ModelError, log
from fuzzcore.inputs.space import UnitSpace
from fuzzcore.inputs.text import read_text
from fuzzcore.registry.discovery import Registry
from fuzzcore.settings.declarations import Settings
from fuzzcore.target.model import Model
from fuzzcore.target.outputs import Decoded, Output, Threshold
from fuzzcore.target.torch_state import choose_device
from fuzzcore.util.parsing import shape_text
from fuzzcore.util.result import Progress
from fuzzcore.verification.context import Verification
from fuzzcore.verification.solver.problem import Property, index_constraints
from fuzzcore.verification.solver.solver import Solver

_NAME = re.compile(r"[XY]_(0|[1-9]\d{0,8})")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_IGNORED = ("check-sat", "get-model", "set-logic", "set-info", "set-option", "exit")
_MAX_CASES, _MAX_DEPTH = 20_000, 100
_HINT = "Fix it. VNN-LIB 1.0 declares X_0, X_1, ... and Y_0, Y_1, ..., and asserts what is unsafe."


def verify_file(
    path: Path, given: Mapping[str, Any], seconds: float, bounds: str, progress: Progress
) -> Verification:
    """Decide the property in a file within `seconds`. `given` are the settings for the model."""
    settings = Settings(**given)
    inputs, outputs, properties = VnnlibParser(path).parse()
    registry, device = Registry(settings.plugin), choose_device(settings.device)
    is_normalised = bool(settings.mean or settings.std)
    model = load_model(registry, settings.model, settings.weights, (), is_normalised)
    shape = _input_shape(model, inputs, path)
    if not properties:
        raise InputError(
            f"no input lies within the bounds of {path}, so there is nothing to prove.",
            "Check that each input's lower bound is at most its upper bound.",
        )
    model = _in_units_of(properties, model, registry, settings)
    # The file numbers the inputs in the model's own order. Dropping `input_shape` keeps the
    # executor from rearranging their axes.
    models = load_models(registry, settings, target=replace(model, input_shape=None))
    space = UnitSpace(shape, None, "signal")
    with open_executor(settings, models, _PlainOutputs(), space, device) as target:
        started = time.monotonic()

        def outputs_at(point: torch.Tensor) -> list[float]:
            return target.run(point.to(device, torch.float32).view(1, *shape)).scores[0].tolist()

        try:
            actual = len(outputs_at(properties[0].lower))
        except ModelError as error:
            hint = f"It was given the {inputs:,} inputs that {path} declares."
            raise InputError(error.cause, hint) from error
        if actual != outputs:
            raise _mismatch(path, outputs, "outputs", str(actual))
        solver = Solver.of(target, shape, properties, bounds)
        solver.tick = lambda: progress("Seconds", int(time.monotonic() - started), int(seconds))
        decision = solver.decide(properties, seconds - (time.monotonic() - started))
        example = None if decision.example is None else decision.example.tolist()
        answer = None if decision.example is None else outputs_at(decision.example)
    elapsed = time.monotonic() - started
    return Verification(decision.verdict, example, answer, solver.regions, elapsed)


def _input_shape(model: Model, inputs: int, path: Path) -> tuple[int, ...]:
    """Return the shape in which the model takes `inputs` values, with equal sizes on free axes.

    If no such shape fits, return `(inputs,)`, or raise `InputError` if the model declares a shape.
    """
    declared = model.input_shape or model.likely_shape() or (None,)
    known, free = math.prod(filter(None, declared)), max(1, declared.count(None))
    shape = tuple(size or round((inputs / known) ** (1 / free)) for size in declared)
    if math.prod(shape) == inputs:
        return shape
    if model.input_shape is None:
        return (inputs,)
    raise _mismatch(path, inputs, "inputs", shape_text(declared))


def _mismatch(path: Path, declared: int, what: str, actual: str) -> InputError:
    return InputError(
        f"{path} declares {declared:,} {what}, and the model has {actual}.",
        "Pass the model that the property was written for.",
    )


def _in_units_of(
    properties: list[Property], model: Model, registry: Registry, settings: Settings
) -> Model:
    """Return the model, reloaded to take normalised inputs if the properties seem to use those.

    A .nnet file takes raw units, but published properties are in normalised units. That shows when
    some input's range lies wholly outside the model's own bounds. The model is then reloaded if it
    is a .nnet file and all ranges lie in -1..1. Otherwise there is only a warning.
    """
    lower = torch.stack([prop.lower for prop in properties])
    upper = torch.stack([prop.upper for prop in properties])
    features = model.features or ()
    is_outside = len(features) == lower.shape[1] and any(
        (feature.low is not None and (upper[:, column] < feature.low).all())
        or (feature.high is not None and (lower[:, column] > feature.high).all())
        for column, feature in enumerate(features)
    )
    if not is_outside:
        return model
    if str(settings.model).lower().endswith(".nnet") and max(-lower.min(), upper.max()) <= 1:
        log.info("the property is in normalised units, so the model is read as FILE:normalised.")
        return load_model(registry, f"{settings.model}:normalised", settings.weights)
    log.warning("the property lies outside the model's own bounds.\nCheck that its units agree.")
    return model


class _PlainOutputs:
    """A stand-in for a task that leaves the model's outputs unchanged, as a property file needs."""

    threshold: Threshold | None = None
    has_classes = False

    def decode(self, output: Output) -> Decoded:
        return Decoded(output.scores())

    def predict(self, decoded: Decoded) -> torch.Tensor:
        return decoded.scores


@dataclass
class _Expression:
    """An S-expression: either a word, or a list of items in brackets."""

    line: int
    word: str = ""
    items: list["_Expression"] = field(default_factory=list)

    @property
    def head(self) -> str:
        """The first word of a list, which is its operator."""
        return self.items[0].word if self.items else ""


class _Inequality(NamedTuple):
    """`sum(factor * variable) + constant <= 0`, or `< 0` if it is strict."""

    #: Pairs of a variable's name and its factor.
    terms: tuple[tuple[str, float], ...]
    constant: float
    strict: bool

    @property
    def is_on_input(self) -> bool:
        """Whether it bounds an input. Such an inequality has only one term."""
        name, _ = self.terms[0]
        return name.startswith("X")


#: A linear expression: each variable's factor by its name, and the constant under "".
_Linear = dict[str, float]
#: A formula in disjunctive normal form. It holds if all the inequalities of some case hold.
_Cases = list[list[_Inequality]]


class VnnlibParser:
    """Parses one property file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        #: The line on which each variable is declared.
        self._declared: dict[str, int] = {}
        #: The line of the last command. An error about something that is missing points there.
        self._last_line = 1

    def parse(self) -> tuple[int, int, list[Property]]:
        """Read the file.

        Returns:
            The number of declared inputs, the number of declared outputs, and a property for each
            box of inputs. There is no property if no input lies within the file's bounds.

        Raises:
            InputError: The file is not valid. The message names the line.
        """
        # An assertion without alternatives holds in every case, so it is stored once, in `common`.
        common: list[_Inequality] = []
        cases: _Cases = [[]]
        for command in self._expressions(read_text(self._path, "property file")):
            self._last_line = line = command.line
            if command.head == "declare-const":
                self._declare(command)
            elif command.head == "assert" and len(command.items) == 2:
                asserted = self._cases(command.items[1])
                if len(asserted) == 1:
                    common += asserted[0]
                else:
                    cases = self._conjunction(line, [cases, asserted])
            elif command.head.startswith(("declare-network", "vnnlib-version")):
                raise self._error(line, "is VNN-LIB 2.0", "Write it in VNN-LIB 1.0.")
            elif command.head not in _IGNORED:
                raise self._error(line, "should be (declare-const NAME Real) or (assert ONE)")
        inputs, outputs = self._count("X"), self._count("Y")
        by_box: defaultdict[frozenset[_Inequality], _Cases] = defaultdict(list)
        for case in cases:
            by_box[frozenset(each for each in case if each.is_on_input)].append(case)
        properties = [self._property(common, group, inputs, outputs) for group in by_box.values()]
        nonempty = [prop for prop in properties if (prop.lower <= prop.upper).all()]
        return inputs, outputs, nonempty

    def _error(self, line: int, what: str, hint: str = _HINT) -> InputError:
        return InputError(f"line {line} of {self._path} {what}.", hint)

    def _expressions(self, text: str) -> list[_Expression]:
        """Return the top-level S-expressions. A semicolon starts a comment."""
        stack = [_Expression(0)]  # The lists that are open. The first stands for the whole file.
        for line, content in enumerate(text.split("\n"), 1):
            for word in re.findall(r"[()]|[^\s()]+", content.partition(";")[0]):
                if word == ")":
                    if len(stack) == 1:
                        raise self._error(line, "closes a bracket that was never opened")
                    stack.pop()
                elif word == "(":
                    stack[-1].items.append(opened := _Expression(line))
                    stack.append(opened)
                    if len(stack) > _MAX_DEPTH:
                        raise self._error(line, f"is nested more than {_MAX_DEPTH} brackets deep")
                elif word in ("assert", "declare-const") and len(stack) > 2:
                    # A command inside another shows that the outer one lacks a bracket.
                    raise self._error(stack[1].line, "opens a bracket that is never closed")
                else:
                    stack[-1].items.append(_Expression(line, word))
        if len(stack) > 1:
            raise self._error(stack[1].line, "opens a bracket that is never closed")
        return stack[0].items

    def _declare(self, command: _Expression) -> None:
        words = [item.word for item in command.items]
        if len(words) != 3 or words[2] != "Real" or not _NAME.fullmatch(words[1]):
            raise self._error(command.line, "should declare X_n or Y_n as Real")
        if words[1] in self._declared:
            raise self._error(command.line, f"declares {words[1]} a second time")
        self._declared[words[1]] = command.line

    def _count(self, letter: str) -> int:
        """Return how many X or Y variables there are. Raise unless they are numbered 0, 1, ..."""
        numbers = sorted(int(name[2:]) for name in self._declared if name[0] == letter)
        if not numbers:
            raise self._error(self._last_line, f"is the last, and no {letter}_0 was declared")
        for expected, number in enumerate(numbers):
            if number != expected:
                line = self._declared[f"{letter}_{number}"]
                raise self._error(line, f"declares {letter}_{number} without {letter}_{expected}")
        return len(numbers)

    def _cases(self, formula: _Expression) -> _Cases:
        """Return a formula in disjunctive normal form."""
        operands = formula.items[1:]
        if formula.head == "or" and operands:
            return [case for operand in operands for case in self._cases(operand)]
        if formula.head == "and" and operands:
            return self._conjunction(formula.line, [self._cases(operand) for operand in operands])
        return [self._comparison(formula)]

    def _conjunction(self, line: int, formulas: list[_Cases]) -> _Cases:
        """Return the `and` of some formulas: a case for each way to pick one case from each."""
        if math.prod(map(len, formulas)) > _MAX_CASES:
            hint = "Split the property into several files."
            raise self._error(line, f"makes over {_MAX_CASES:,} cases", hint)
        return [list(chain.from_iterable(chosen)) for chosen in product(*formulas)]

    def _comparison(self, formula: _Expression) -> list[_Inequality]:
        """Return a comparison as one inequality, or as two if it is an equation."""
        line, operator, sides = formula.line, formula.head, formula.items[1:]
        if operator not in ("<=", ">=", "<", ">", "="):
            found = operator or formula.word or "()"
            raise self._error(line, f"has '{found}' in the place of and, or, <=, >=, <, > or =")
        if len(sides) != 2:
            raise self._error(line, f"gives {operator} {len(sides)} sides, and not 2")
        difference = _sum([self._linear(sides[0]), _scaled(self._linear(sides[1]), -1)])
        names = [name for name, factor in difference.items() if name and factor]
        if not names or not all(map(math.isfinite, difference.values())):
            raise self._error(line, "compares no variable, or overflows")
        if len(names) > 1 and any(name[0] == "X" for name in names):
            raise self._error(
                line,
                "relates an input to another variable",
                "Bound each input by numbers alone: only boxes can be verified.",
            )
        signs = {"<": [1], ">": [-1], "=": [1, -1]}[operator[0]]
        strict, constant = operator in ("<", ">"), difference.get("", 0.0)
        return [
            _Inequality(tuple((n, sign * difference[n]) for n in names), sign * constant, strict)
            for sign in signs
        ]

    def _linear(self, term: _Expression) -> _Linear:
        """Return the linear expression for a variable, a number, or +, - or * of such terms."""
        if term.word in self._declared:
            return {term.word: 1.0}
        if _NUMBER.fullmatch(term.word):
            return {"": float(term.word)}
        if term.word:
            raise self._error(term.line, f"has '{term.word}', which is no number and not declared")
        if term.head not in ("+", "-", "*") or len(term.items) < 2:
            raise self._error(term.line, f"has '({term.head}' in the place of a value, +, - or *")
        first, *rest = map(self._linear, term.items[1:])
        if term.head == "+":
            return _sum([first, *rest])
        if term.head == "-":
            return _sum([first, _scaled(_sum(rest), -1)]) if rest else _scaled(first, -1)
        first, *rest = sorted([first, *rest], key=_is_constant)  # A variable sorts first.
        if not all(map(_is_constant, rest)):
            raise self._error(term.line, "multiplies two variables")
        return _scaled(first, math.prod(factor[""] for factor in rest))

    def _property(
        self, common: list[_Inequality], cases: _Cases, inputs: int, outputs: int
    ) -> Property:
        """Return the property for cases that share one box. The box may be empty.

        `common` has the inequalities that hold in every case. Each case becomes one clause.
        """
        lower, upper = self._box([each for each in common + cases[0] if each.is_on_input], inputs)
        shared = [each for each in common if not each.is_on_input]
        clauses = [shared + [each for each in case if not each.is_on_input] for case in cases]
        if not all(clauses):
            what = "is the last, and some case has no condition on the outputs"
            raise self._error(self._last_line, what)
        rows, table = index_constraints(clauses)
        weights = torch.zeros((len(rows), outputs), dtype=torch.float64)
        for number, row in enumerate(rows):
            for name, factor in row.terms:
                weights[number, int(name[2:])] = factor
        offsets = torch.tensor([row.constant for row in rows], dtype=torch.float64)
        return Property(lower, upper, weights, offsets, table, any(row.strict for row in rows))

    def _box(self, bounds: list[_Inequality], inputs: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the `[inputs]` lower and upper bounds. Raise if one is missing or too large."""
        lower, upper = [-math.inf] * inputs, [math.inf] * inputs
        for bound in bounds:
            name, factor = bound.terms[0]
            end, index = -bound.constant / factor, int(name[2:])
            if bound.strict:  # The box then ends at the next float64 inside.
                end = math.nextafter(end, -factor * math.inf)
            if factor > 0:
                upper[index] = min(upper[index], end)
            else:
                lower[index] = max(lower[index], end)
        for index in range(inputs):
            for side, end in (("lower", lower[index]), ("upper", upper[index])):
                if not abs(end) < 3e38:
                    line = self._declared[f"X_{index}"]
                    raise self._error(line, f"declares X_{index}, which gets no {side} bound")
        return torch.tensor(lower, dtype=torch.float64), torch.tensor(upper, dtype=torch.float64)


def _is_constant(linear: _Linear) -> bool:
    return linear.keys() <= {""}


def _scaled(linear: _Linear, factor: float) -> _Linear:
    return {name: factor * value for name, value in linear.items()}


def _sum(parts: list[_Linear]) -> _Linear:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: sum(part.get(name, 0.0) for part in parts) for name in names}
