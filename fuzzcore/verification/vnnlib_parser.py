"""Reading VNN-LIB 1.0: bounds on the inputs, and linear conditions on the outputs."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from fuzzcore.errors import InputError
from fuzzcore.inputs.text import read_text
from fuzzcore.verification.solver.problem import Property

_NAME = re.compile(r"[XY]_(0|[1-9]\d{0,8})")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_IGNORED = ("check-sat", "get-model", "set-logic", "set-info", "set-option", "exit")
_MOST_CASES, _MOST_DEPTH = 20_000, 100
_CURE = "Mend it. VNN-LIB 1.0 declares X_0, X_1, ... and Y_0, Y_1, ..., and asserts what is unsafe."
#: Coefficients by a variable's name, and the constant under "".
_Sum = dict[str, float]


@dataclass
class _Form:
    """A word, or a list in brackets."""

    line: int
    word: str = ""
    items: list["_Form"] = field(default_factory=list)

    @property
    def head(self) -> str:
        return self.items[0].word if self.items else ""


class _Condition(NamedTuple):
    """The sum is at most 0, or below it."""

    terms: tuple[tuple[str, float], ...]
    constant: float
    strict: bool


#: Any of these holds, each with all of its conditions.
_Cases = list[list[_Condition]]


class Specification(NamedTuple):
    inputs: int
    outputs: int
    #: One for each box. There is none if no input satisfies the file.
    properties: list[Property]


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        #: The line on which each variable is declared.
        self._declared: dict[str, int] = {}

    def fault(self, line: int, what: str, hint: str = _CURE) -> InputError:
        return InputError(f"line {line} of {self._path} {what}.", hint)

    def read(self) -> Specification:
        always: list[_Condition] = []
        cases: _Cases = [[]]
        forms = self._forms(read_text(self._path, "property file"))
        for form in forms:
            if form.head == "declare-const":
                self._declare(form)
            elif form.head == "assert" and len(form.items) == 2:
                if len(own := self._cases(form.items[1])) == 1:
                    always += own[0]
                else:
                    cases = self._all_of(form, [cases, own])
            elif form.head.startswith(("declare-network", "vnnlib-version")):
                raise self.fault(form.line, "is VNN-LIB 2.0", "Write it in VNN-LIB 1.0.")
            elif form.head not in _IGNORED:
                raise self.fault(form.line, "should be (declare-const NAME Real) or (assert ONE)")
        last = forms[-1].line if forms else 1
        inputs, outputs = (self._count(letter, last) for letter in "XY")
        by_box: defaultdict[object, _Cases] = defaultdict(list)
        for case in cases:
            by_box[frozenset(c for c in case if _is_on_input(c))].append(case)
        properties = (self._property(always, own, inputs, outputs, last) for own in by_box.values())
        return Specification(inputs, outputs, [each for each in properties if each])

    def _forms(self, text: str) -> list[_Form]:
        stack = [_Form(0)]
        for line, content in enumerate(text.split("\n"), 1):
            for word in re.findall(r"[()]|[^\s()]+", content.partition(";")[0]):
                if word == ")":
                    if len(stack) == 1:
                        raise self.fault(line, "closes a bracket that was never opened")
                    stack.pop()
                    continue
                if word in ("assert", "declare-const") and len(stack) > 2:
                    raise self.fault(stack[1].line, "opens a bracket that is never closed")
                stack[-1].items.append(form := _Form(line, "" if word == "(" else word))
                if word == "(":
                    stack.append(form)
                if len(stack) > _MOST_DEPTH:
                    raise self.fault(line, f"is nested more than {_MOST_DEPTH} brackets deep")
        if len(stack) > 1:
            raise self.fault(stack[1].line, "opens a bracket that is never closed")
        return stack[0].items

    def _declare(self, form: _Form) -> None:
        words = [item.word for item in form.items]
        if len(words) != 3 or words[2] != "Real" or not _NAME.fullmatch(words[1]):
            raise self.fault(form.line, "should declare X_n or Y_n as Real")
        if words[1] in self._declared:
            raise self.fault(form.line, f"declares {words[1]} a second time")
        self._declared[words[1]] = form.line

    def _count(self, letter: str, last: int) -> int:
        numbers = sorted(int(name[2:]) for name in self._declared if name[0] == letter)
        if not numbers:
            raise self.fault(last, f"is the last, and no {letter}_0 was declared")
        for expected, number in enumerate(numbers):
            if number != expected:
                line = self._declared[f"{letter}_{number}"]
                raise self.fault(line, f"declares {letter}_{number} without {letter}_{expected}")
        return len(numbers)

    def _cases(self, form: _Form) -> _Cases:
        parts = form.items[1:]
        if form.head in ("and", "or") and parts:
            each = [self._cases(part) for part in parts]
            is_or = form.head == "or"
            return [case for own in each for case in own] if is_or else self._all_of(form, each)
        if form.head not in ("<=", ">=", "<", ">", "="):
            found = form.head or form.word or "()"
            raise self.fault(form.line, f"has '{found}' in the place of and, or, <=, >=, <, > or =")
        if len(parts) != 2:
            raise self.fault(form.line, f"gives {form.head} {len(parts)} sides, and not 2")
        difference = _added([self._sum(parts[0]), _times(self._sum(parts[1]), -1)])
        names = [name for name, factor in difference.items() if name and factor]
        if not names or not all(map(math.isfinite, difference.values())):
            raise self.fault(form.line, "compares no variable, or overflows")
        if len(names) > 1 and any(name[0] == "X" for name in names):
            raise self.fault(
                form.line,
                "relates an input to another variable",
                "Bound each input by numbers alone: only boxes can be verified.",
            )
        signs = {"<": [1], ">": [-1], "=": [1, -1]}[form.head[0]]
        strict, constant = form.head in ("<", ">"), difference.get("", 0.0)
        return [
            [
                _Condition(tuple((n, s * difference[n]) for n in names), s * constant, strict)
                for s in signs
            ]
        ]

    def _all_of(self, form: _Form, each: list[_Cases]) -> _Cases:
        if math.prod(map(len, each)) > _MOST_CASES:
            hint = "Split the property into several files."
            raise self.fault(form.line, f"makes over {_MOST_CASES:,} cases", hint)
        return [[condition for case in chosen for condition in case] for chosen in product(*each)]

    def _sum(self, form: _Form) -> _Sum:
        if form.word in self._declared:
            return {form.word: 1.0}
        if _NUMBER.fullmatch(form.word):
            return {"": float(form.word)}
        if form.word:
            raise self.fault(form.line, f"has '{form.word}', which is no number and not declared")
        if form.head not in ("+", "-", "*") or len(form.items) < 2:
            raise self.fault(form.line, f"has '({form.head}' in the place of a value, +, - or *")
        first, *rest = map(self._sum, form.items[1:])
        if form.head == "+":
            return _added([first, *rest])
        if form.head == "-":
            return _added([first, _times(_added(rest), -1)]) if rest else _times(first, -1)
        first, *rest = sorted([first, *rest], key=lambda factor: factor.keys() <= {""})
        if any(factor.keys() - {""} for factor in rest):
            raise self.fault(form.line, "multiplies two variables")
        return _times(first, math.prod(factor[""] for factor in rest))

    def _property(
        self, always: list[_Condition], cases: _Cases, inputs: int, outputs: int, last: int
    ) -> Property | None:
        lower, upper = self._box([c for c in (*always, *cases[0]) if _is_on_input(c)], inputs)
        shared = [condition for condition in always if not _is_on_input(condition)]
        clauses = [shared + [c for c in case if not _is_on_input(c)] for case in cases]
        if not all(clauses):
            raise self.fault(last, "is the last, and some case has no condition on the outputs")
        rows = {row: n for n, row in enumerate(dict.fromkeys(c for own in clauses for c in own))}
        weights, width = torch.zeros((len(rows), outputs)).double(), max(map(len, clauses))
        for row, number in rows.items():
            for name, factor in row.terms:
                weights[number, int(name[2:])] = factor
        offsets = torch.tensor([row.constant for row in rows], dtype=torch.float64)
        numbers = torch.tensor([[rows[c] for c in (own * width)[:width]] for own in clauses])
        if (lower > upper).any():
            return None
        return Property(lower, upper, weights, offsets, numbers, any(row.strict for row in rows))

    def _box(self, conditions: list[_Condition], inputs: int) -> tuple[torch.Tensor, torch.Tensor]:
        lower, upper = [-math.inf] * inputs, [math.inf] * inputs
        for ((name, factor),), constant, strict in conditions:
            end, place = -constant / factor, int(name[2:])
            end = math.nextafter(end, -factor * math.inf) if strict else end
            if factor > 0:
                upper[place] = min(upper[place], end)
            else:
                lower[place] = max(lower[place], end)
        for place, ends in enumerate(zip(lower, upper, strict=True)):
            for side, end in zip(("lower", "upper"), ends, strict=True):
                if not abs(end) < 3e38:
                    line = self._declared[f"X_{place}"]
                    raise self.fault(line, f"declares X_{place}, which gets no {side} bound")
        return torch.tensor(lower, dtype=torch.float64), torch.tensor(upper, dtype=torch.float64)


def _is_on_input(condition: _Condition) -> bool:
    return condition.terms[0][0][0] == "X"


def _times(terms: _Sum, factor: float) -> _Sum:
    return {name: factor * value for name, value in terms.items()}


def _added(sums: list[_Sum]) -> _Sum:
    names = dict.fromkeys(name for terms in sums for name in terms)
    return {name: sum(terms.get(name, 0.0) for terms in sums) for name in names}


def read_vnnlib(path: Path) -> Specification:
    return _Reader(path).read()
