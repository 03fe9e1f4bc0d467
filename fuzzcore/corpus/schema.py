"""Which records a corpus has, and its header."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, TypeAdapter

from fuzzcore.corpus.records import Record, expect
from fuzzcore.paths import stored_spec, without_folders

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
class Scope:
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

    mutators: Annotated[dict[str, Scope], Field(min_length=1)]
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
class Header:
    """What the campaign is. It names no path, and no code to load."""

    id: str
    #: Counts the times that it was rewritten, for a new model or in a merge.
    revision: Count
    #: The settings that define the campaign, with every default filled in.
    settings: dict[str, Any]
    components: Components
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
    #: What the start learnt about the model: see `Target.habits`.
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

    task: Literal["classification", "regression"]
    radius: float
    norm: str
    rng: int
    findings_per_seed: Count
    shape: list[Count]
    against: list[OtherModel]
    surrogate: list[OtherModel]
