"""Which records a corpus has, and its header."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

from pydantic import Field, TypeAdapter

from fuzzcore.corpus.storage.records import Record, expect
from fuzzcore.util.paths import stored_spec, without_folders

FORMAT = 2

HEADER = "header"
SEED_TABLE = "seeds"
SEED_BLOCK = "seeds/"
#: Before a key: a second copy of a record without which no other could be read.
SPARE = "spare/"
CLASS_NAMES = "classes"
SUMMARY = "summary"
PROGRESS = "progress"
HISTORY = "history"
ORIGIN = "origin/"
MARKS = "marks"
DISMISSALS = "dismissals"
CLAIMS = "claims"
COMPONENT = "component/"
QUEUE = "queue/"
FINDING = "finding/"
EXAMPLE = "example/"
#: Before those two: a finding of an earlier model that is none of the present one.
RETIRED = "retired/"

#: The oracle that findings name where the model raised.
EXCEPTION = "exception"

#: What a mutant may be: inside the ball around its seed, or a transformation of that seed.
Region = Literal["ball", "transform"]
#: The form of a task's labels and predictions: one class number, one value for each of the
#: model's outputs, or any other array.
AnswerKind = Literal["class", "values", "other"]
Count = Annotated[int, Field(ge=0, lt=2**63)]

T = TypeVar("T")
_adapter: Any = cache(TypeAdapter)


def typed(kind: type[T], facts: object) -> T:
    """A dataclass from JSON that anyone may have written. Raises ValueError."""
    checked: T = _adapter(kind).validate_python(facts)
    return checked


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Fingerprint:
    """Of a model's file, by which another machine can find it."""

    sha256: str
    size: int

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(hashlib.file_digest(file, "sha256").hexdigest(), path.stat().st_size)


@dataclass(frozen=True)
class MutatorInfo:
    region: Region
    #: What a transformation may do, in words.
    limits: str
    #: Whether its changes are noise, which a denoiser can learn to remove.
    additive: bool = False
    #: Whether it only names the region of a sweep or a verification, and so never has a turn.
    idle: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "limits", without_folders(self.limits))


@dataclass(frozen=True)
class Declaration:
    """What a mutator or an oracle meant when the campaign began."""

    #: The value of each option, also where it was left at its default.
    options: dict[str, Any]
    #: A plugin oracle's claim. A built-in one may be reworded, so only its options count.
    claim: str | None = None
    #: The regions and the models of --against for which that claim was worded.
    context: list[str] = field(default_factory=list)
    #: Whether a mutator has its own `admits`.
    admits: bool = False


@dataclass(frozen=True)
class Components:
    """Their names, in the order of the settings' lists, and what a summary says of them."""

    mutators: Annotated[dict[str, MutatorInfo], Field(min_length=1)]
    oracles: list[str]
    trackers: list[str]
    #: In words: the ball, and what the oracles hold of a sample.
    ball: str
    claim: str
    #: By "mutator/NAME" and "oracle/NAME". Headers of format 1 have none.
    declared: dict[str, Declaration] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "claim", without_folders(self.claim))

    @property
    def searching(self) -> int:
        """How many mutators have turns. They come first."""
        return sum(not scope.idle for scope in self.mutators.values())


@dataclass(frozen=True)
class OtherModel:
    """One of --against or --surrogate."""

    name: str
    weights: str | None
    digest: str
    fingerprint: Fingerprint | None
    options: dict[str, Any]


@dataclass(frozen=True)
class TaskInfo:
    """What a reader must know of the campaign's task, whose plugin it does not load."""

    name: str
    #: The plugin with its package and options, such as "fuzzcore/classification".
    spec: str
    answer_kind: AnswerKind
    #: The task's `state_dict()`.
    state: dict[str, Any]

    @property
    def has_classes(self) -> bool:
        """Whether each label and each prediction is one class number."""
        return self.answer_kind == "class"

    @property
    def has_values(self) -> bool:
        """Whether each label and each prediction is a row of numbers, in the scores' units."""
        return self.answer_kind == "values"


@dataclass(frozen=True)
class Header:
    """What the campaign is. It names no path, and no code to load."""

    id: str
    #: Counts the times that it was rewritten, for a new model or in a merge.
    revision: Count
    #: The settings that define the campaign, with every default filled in.
    settings: dict[str, Any]
    components: Components
    task: TaskInfo
    space: dict[str, Any]
    outputs: Annotated[int, Field(ge=1)]
    #: Whether the seeds came with labels, and whether --profile was given.
    labelled: bool
    profiled: bool
    #: For people: the names of the files, without their folders.
    model: str
    weights: str | None
    plugins: list[str]
    #: Likewise SEEDS, under `seeds`, and the flags with which they were read.
    intake: dict[str, str]
    #: Findings and counters carry it, so that none is ever taken for another model's.
    model_id: str
    weights_digest: str
    definition_digest: str
    fingerprint: Fingerprint | None
    #: Under `against` and `surrogate`.
    others: dict[str, list[OtherModel]]
    #: What the start learnt about the model: see `Executor.habits`.
    habits: dict[str, Any]
    #: The model's layers and outputs, if a component needed to know them.
    anatomy: dict[str, Any] | None
    #: The releases of fuzzcore and torch that started it.
    versions: dict[str, str]

    def __post_init__(self) -> None:
        """An option's path is stored as a reference, which `stored_settings` resolves."""
        kinds = filter(self.settings.get, ("mutator", "oracle", "coverage", "scheduler"))
        specs = {kind: list(map(stored_spec, self.settings[kind])) for kind in kinds}
        object.__setattr__(self, "settings", self.settings | specs)

    @property
    def input_kind(self) -> str:
        """Whether an input is an "image", a "table" (one row of it) or a "signal"."""
        return str(self.space["input"])

    def records(self) -> dict[str, Record]:
        return dict.fromkeys((HEADER, SPARE + HEADER), Record({"format": FORMAT} | asdict(self)))

    @classmethod
    def from_record(cls, record: Record) -> Self:
        header = typed(cls, record.facts)
        typed(_Needed, header.settings | header.others | {"shape": header.space["shape"]})
        parts, settings = header.components, header.settings
        names = {"mutator": parts.mutators, "oracle": parts.oracles, "coverage": parts.trackers}
        expect(all(len(set(names[kind])) == len(settings[kind]) for kind in names))
        return header


@dataclass(frozen=True)
class _Needed:
    """What readers take from the header's free-form parts."""

    radius: float
    norm: str
    rng: int
    findings_per_seed: Count
    shape: list[Count]
    against: list[OtherModel]
    surrogate: list[OtherModel]


class Change(NamedTuple):
    #: Such as "the limits of the mutator 'lift'".
    what: str
    old: str
    new: str

    def __str__(self) -> str:
        return f"they differ in {self.what}: {self.old} against {self.new}"


def changes(old: Header, new: Header) -> Iterator[Change]:
    """Of the mutators and the oracles that both headers name."""
    yield from limit_changes(old, new)
    yield from claim_changes(old, new)


def limit_changes(old: Header, new: Header) -> Iterator[Change]:
    """All changes but those of the oracles' words."""
    for name, before in old.components.mutators.items():
        after = new.components.mutators.get(name, before)
        if (before.region, before.limits) != (after.region, after.limits):
            yield Change(f"the limits of the mutator '{name}'", _reach(before), _reach(after))
        elif before.region != "ball":  # in the ball, no option changes what is claimed
            yield from _option_changes(old, new, "mutator", name)
    for name in old.components.oracles:
        yield from _option_changes(old, new, "oracle", name)


def claim_changes(old: Header, new: Header) -> Iterator[Change]:
    for name in (name for name in old.components.oracles if name in new.components.oracles):
        if not (_says_the_same(old, new, name) and _says_the_same(new, old, name)):
            claims = (f'"{_claim_of(h, name) or h.components.claim}"' for h in (old, new))
            yield Change(f"the claim of the oracle '{name}'", *claims)


def _context_of(header: Header) -> list[str]:
    """What an oracle's words may depend on, although the oracle has not changed."""
    regions: list[str] = sorted({scope.region for scope in header.components.mutators.values()})
    return regions + [model.name for model in header.others["against"]]


def _says_the_same(one: Header, other: Header, oracle: str) -> bool:
    ours, theirs = (header.components.declared.get(f"oracle/{oracle}") for header in (one, other))
    if ours is None and theirs is None:
        return _have_the_same_words(one, other, oracle)
    if ours is None or ours.claim is None:
        return True
    if theirs is not None:
        return ours.context != theirs.context or ours.claim == theirs.claim
    # A header from before declarations were stored has only all the claims in one text.
    is_among = f", and {ours.claim}, and " in f", and {other.components.claim}, and "
    return is_among or ours.context != _context_of(other)


def _have_the_same_words(one: Header, other: Header, oracle: str) -> bool:
    """For two headers of format 1, whose built-in oracles word their claims alike."""
    spec = one.settings["oracle"][one.components.oracles.index(oracle)]
    ours, theirs = (sorted(header.components.claim.split(", and ")) for header in (one, other))
    return ours == theirs or spec.startswith("fuzzcore/") or _context_of(one) != _context_of(other)


def _claim_of(header: Header, oracle: str) -> str | None:
    declared = header.components.declared.get(f"oracle/{oracle}")
    return declared.claim if declared else None


def _option_changes(old: Header, new: Header, kind: str, name: str) -> Iterator[Change]:
    before, after = (header.components.declared.get(f"{kind}/{name}") for header in (old, new))
    if before is None or after is None:
        return
    for key in sorted(before.options.keys() & after.options.keys()):
        if before.options[key] != after.options[key]:
            values = str(before.options[key]), str(after.options[key])
            yield Change(f"the option '{key}' of the {kind} '{name}'", *values)


def _reach(scope: MutatorInfo) -> str:
    limits = f'"{scope.limits}"' if scope.limits else "no stated limits"
    return f"{limits} {'in' if scope.region == 'ball' else 'outside'} the ball"
