"""A finding as it is stored and as the user gets it."""

import hashlib
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from operator import attrgetter
from typing import Annotated, Any, Literal, NewType, Self, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray
from pydantic import Field, StrictFloat, StrictInt

from fuzzcore.corpus.schema.explanations import Explanation
from fuzzcore.corpus.schema.header import (
    EXAMPLE,
    EXCEPTION,
    FINDING,
    RETIRED,
    UNCOUNTED,
    Count,
    Header,
    Region,
    TaskInfo,
    digest,
)
from fuzzcore.corpus.schema.seeds import SeedTable, checked_inputs
from fuzzcore.corpus.storage.records import (
    PARSE_ERRORS,
    CorruptRecord,
    Record,
    Snapshot,
    by_key,
    expect,
    from_json,
    stored_as,
    stored_dataclass,
    verified_json,
)
from fuzzcore.corpus.storage.structs import struct_like, without_garbage_collection

#: Every outcome is at least 0, and below this number.
OUTCOMES = 2**31
#: The outcomes of a sample that no oracle failed, but that the model, or a model of --against,
#: answered with NaN or infinity.
NONFINITE, NONFINITE_AGAINST = OUTCOMES - 1, OUTCOMES - 2
#: The number of characters in a finding's id.
ID_LENGTH = 13
#: Why a finding does not count, as it is stored and in words.
Uncounted = Literal["dropped", "skipped", "radius", "oracle", "unconfirmed"]
UNCOUNTED_BECAUSE = {
    "dropped": "the seed is dropped",
    "skipped": "the seed now fails without any change",
    "radius": "the example lies outside the ball",
    "oracle": "the oracle is removed",
    "unconfirmed": "the oracle has not failed the example since the campaign changed",
}
#: The type of a list of stored answers, by `TaskInfo.answer_kind`.
_ANSWERS: dict[str, Any] = {
    "class": list[StrictInt],
    "values": list[list[StrictFloat | Literal["nan", "inf", "-inf"]]],
    "other": list[Any],
}


@stored_dataclass(frozen=True, slots=True)
class Relabelling:
    """How a mutator changed the right answer for an example, so that a replay needs no mutator."""

    #: What the mutator's `expect` gives: for each class, for the seed's scores if the task predicts
    #: values, and otherwise for the seed's flattened label. None if it changes nothing.
    answers: list[float] | None = stored_as("answers")
    #: For values: `(i, j, slope)` for each expected value `i` that depends on the score `j`. None
    #: unless `expect` is known to be affine.
    slopes: list[tuple[Count, Count, float]] | None = stored_as("slopes")
    #: The flattened matrices by which the task then moved the label, in their order.
    matrices: list[Annotated[list[float], Field(min_length=6, max_length=6)]] = stored_as(
        "matrices"
    )
    #: What the task's `loosen` and `cover` were given after that.
    displacement: float | None = stored_as("displacement", default=None)
    covers: list[Annotated[list[float], Field(min_length=5, max_length=5)]] = stored_as(
        "covers", default_factory=list
    )

    def check(self, header: Header, table: SeedTable) -> None:
        """Raise ValueError unless this fits the campaign."""
        is_other = header.task.answer_kind == "other"
        size = table.labels[0].size if is_other else header.outputs
        expect(self.answers is None or len(self.answers) == size)
        expect(all(max(i, j) < size for i, j, _ in self.slopes or ()))
        if header.task.has_classes:
            expect(all(0 <= each < size for each in self.answers or ()))


@stored_dataclass(frozen=True, slots=True)
class FindingRecord:
    """A stored finding. Its example is a separate record, so that listing findings is cheap."""

    oracle: str = stored_as("oracle")
    region: Region = stored_as("region")
    #: The seed's id, which is its place in the seed table.
    seed: int = stored_as("seed")
    outcome: int = stored_as("outcome")
    symptom: str = stored_as("symptom")
    #: Answers as JSON. A class is an integer, and values are a list from `answer_to_json`. Any
    #: other task chooses its own form, and has None where the model raised.
    label: Any = stored_as("label")
    predicted: Any = stored_as("predicted")
    against: list[Any] = stored_as("against")
    confidence: float | None = stored_as("confidence")
    distance: float = stored_as("distance")
    mutator: str = stored_as("mutator")
    steps: str = stored_as("steps")
    #: The mutator's notes on the example, such as a transformation's parameters.
    notes: list[float] = stored_as("notes")
    #: The example's checksum, by which a salvage pairs this record with the right example.
    checksum: int = stored_as("checksum")
    #: The `Header.model_id` of the model that failed.
    model: str = stored_as("model")
    #: Why the finding is retired, or None if it is not. "fixed" means that the current model gets
    #: the example right. "moot" means that the example is neither a finding nor shown to be fixed,
    #: such as one that fails by too little or whose seed is skipped.
    retired_as: Literal["fixed", "moot"] | None = stored_as("fate", default=None)
    #: Whether `minimize` has finished with this example.
    minimized: bool = stored_as("minimized", default=False)
    #: Whether the mutator changed or moved the seed's label. Format 1 does not record it.
    relabelled: bool = stored_as("relabelled", default=False)
    #: The neuron that the failure depends on and no seed switches on, or "".
    trigger: str = stored_as("trigger", default="")
    #: What `label` does not say of how the mutator changed the right answer. Format 1 lacks it.
    relabelling: Relabelling | None = stored_as("relabelling", default=None)
    #: Why the finding does not count, or None if it does. `corpus/changes/counting.py` decides.
    uncounted: Uncounted | None = stored_as("uncounted", default=None)
    #: Whether the example has yet to fail the oracle as that is now, or did not when it was tried.
    unconfirmed: bool = stored_as("unconfirmed", default=False)
    #: How strong the example's transformation is, by `Transformation.extent`. It is None if the
    #: mutator has no amount, and in a finding of format 1 until its mutator is next loaded.
    extent: float | None = stored_as("extent", default=None)
    #: Whether the id depends on the mutator. It does outside the ball, unless it is of format 1.
    has_own_id: bool = stored_as("own_id", default=False)
    #: The finding's kind and its overlays, if the task gives any.
    explanation: Explanation | None = stored_as("explanation", default=None)

    @property
    def key(self) -> str:
        """The finding's identity, which is the same for any example.

        Outside the ball it ends in a digest of the mutator, so that each has findings of its own.
        """
        if self.region == "ball":
            return self.shared_key
        return f"{self.shared_key}/by-{_name_digest(self.mutator)}"

    @property
    def shared_key(self) -> str:
        """The part of `key` that is the same for every mutator: ORACLE/REGION/SEED/OUTCOME.

        A trigger adds its digest, since a layer's name may be longer than a key can be.
        """
        key = f"{self.oracle}/{self.region}/{self.seed}/{self.outcome}"
        return f"{key}/{digest(self.trigger)}" if self.trigger else key

    @property
    def stored_key(self) -> str:
        """The key under which the finding is stored, and from which its id is made."""
        return self.key if self.has_own_id else self.shared_key

    @property
    def group(self) -> tuple[int, str, str]:
        """What the findings have in common that together are limited by --findings-per-seed.

        That is the seed, the mutator or "" in the ball, and the trigger.
        """
        return self.seed, "" if self.region == "ball" else self.mutator, self.trigger

    @property
    def id(self) -> str:
        """The id that users see. Its letter keeps a spreadsheet from taking it for a number."""
        return id_of(self.stored_key.encode())

    @property
    def keys(self) -> tuple[str, str]:
        """The keys of the finding's record and of its example's record."""
        prefix, key = RETIRED if self.retired_as else "", self.stored_key
        prefix += UNCOUNTED if self.uncounted else ""
        return prefix + FINDING + key, prefix + EXAMPLE + key

    @property
    def kind(self) -> str:
        """The way in which the model fails, or "" if the task names none."""
        return self.explanation.kind if self.explanation else ""

    @property
    def rank(self) -> tuple[float, float]:
        """The extent and the distance. An extent that is None counts as infinite."""
        return math.inf if self.extent is None else self.extent, self.distance

    @property
    def sort_key(self) -> tuple[object, ...]:
        """A key that sorts one mutator's examples from the mildest to the strongest.

        Examples without an extent come last. `distance_key` breaks ties.
        """
        return self.rank[0], *self.distance_key

    @property
    def distance_key(self) -> tuple[object, ...]:
        """A key that is lower for the closer example, and then for a minimised one."""
        return self.distance, not self.minimized, self.checksum, self.mutator

    def described_like(self, old: Self) -> Self:
        """Return this finding with what an `old` finding of the same example says of its making."""
        names = "mutator", "steps", "notes", "distance", "extent", "relabelling"
        return replace(self, **{name: getattr(old, name) for name in names})

    def records(self, example: NDArray[Any] | None) -> dict[str, Record]:
        """Return the records to write, by key. Without an `example`, the stored one is kept."""
        finding_key, example_key = self.keys
        fields = by_key(self)
        for rare in ("relabelling", "explanation"):
            if fields[rare] is None:
                del fields[rare]
        if self.region == "ball":
            del fields["extent"], fields["own_id"]
        records = {finding_key: Record(fields)}
        if example is not None:
            records[example_key] = Record(arrays={"x": example})
        return records

    def example(self, records: Snapshot, header: Header) -> NDArray[Any]:
        """Read the finding's example, in its stored form."""
        return records.read(self.keys[1], self.example_from, header)

    def has_sound_masks(self, header: Header) -> bool:
        """Return whether all masks can be read. Listing findings skips this, as it is slow."""
        return self.explanation is None or self.explanation.fits(header.space["shape"])

    def example_from(self, record: Record, header: Header) -> NDArray[Any]:
        """Return the input in `record`. Raise ValueError unless it is this finding's example."""
        expect(checksum_of(record.arrays["x"]) == self.checksum)
        return checked_inputs(record.arrays["x"], header)

    @classmethod
    def from_record(cls, record: Record, key: str, header: Header, table: SeedTable) -> Self:
        """Parse the finding that is stored under `key`, and check that it fits the campaign."""
        finding = from_json(cls, record.meta)
        _check([finding], [key], header, table)
        return finding


#: A finding that is quicker to read. It has all the attributes of a `FindingRecord`, but it is no
#: dataclass, so it cannot be changed or stored.
ListedFinding = NewType("ListedFinding", FindingRecord)
FINDING_STRUCT: Any = struct_like(FindingRecord)
_parse_listed = msgspec.json.Decoder(FINDING_STRUCT).decode


@cache
def _name_digest(mutator: str) -> str:
    """Return a short digest of a mutator's name, since the length of a key is limited."""
    return digest(mutator)[:16]


def id_of(key: bytes) -> str:
    """Return the id of the finding with this `FindingRecord.stored_key`."""
    return "f" + hashlib.sha256(key).hexdigest()[: ID_LENGTH - 1]


def _check(
    findings: Sequence[FindingRecord], keys: list[str], header: Header, table: SeedTable
) -> None:
    """Raise one of `PARSE_ERRORS` unless findings fit the campaign, and belong under `keys`."""
    expect([finding.keys[0] for finding in findings] == keys)
    answers = [
        answer for each in findings for answer in (each.label, each.predicted, *each.against)
    ]
    from_json(_ANSWERS[header.task.answer_kind], answers)
    parts, seeds = header.components, len(table)
    for mutator, region in {(each.mutator, each.region) for each in findings}:
        # With another radius, a mutator's mutants may lie in another region.
        expect(parts.mutators[mutator].region == region or header.edits)
    expect(
        all(
            0 <= each.outcome < OUTCOMES
            and 0 <= each.seed < seeds
            and 0 <= each.distance < math.inf
            and (each.extent is None or math.isfinite(each.extent))
            for each in findings
        )
    )
    for relabelling in filter(None, (each.relabelling for each in findings)):
        relabelling.check(header, table)
    for explanation in filter(None, (each.explanation for each in findings)):
        explanation.check()
    current = [finding for finding in findings if not (finding.retired_as or finding.uncounted)]
    for oracle, model, unconfirmed in {(e.oracle, e.model, e.unconfirmed) for e in current}:
        expect(
            oracle in (*parts.oracles, EXCEPTION) and model == header.model_id and not unconfirmed
        )
    expect(table.usable[[finding.seed for finding in current]].all())


def checksum_of(example: NDArray[Any]) -> int:
    """Return a checksum of an example that is the same on machines of either byte order."""
    return zlib.crc32(example.astype(example.dtype.newbyteorder("<"), copy=False).tobytes())


def read_findings(
    records: Snapshot, header: Header, table: SeedTable, expected: int, kind: str = ""
) -> list[FindingRecord]:
    """Read the findings that count, or those of the `kind` RETIRED or UNCOUNTED, sorted by seed.

    Raise CorruptRecord unless there are exactly `expected` of them.
    """
    with without_garbage_collection():
        listed = list_findings(records, header, table, expected, kind)
        return msgspec.convert(listed, list[FindingRecord], from_attributes=True)


def list_findings(
    records: Snapshot, header: Header, table: SeedTable, expected: int | None, prefix: str = ""
) -> list[ListedFinding]:
    """Read and check the findings whose keys start with `prefix`, such as RETIRED, sorted by seed.

    Raise CorruptRecord if one is damaged, or if their number is not the `expected` one.
    """
    findings: list[Any] = []
    with without_garbage_collection():
        for batch in records.batches(prefix + FINDING):
            try:
                parsed = list(map(_parse_listed, verified_json(batch)))
                _check(parsed, list(map(bytes.decode, batch)), header, table)
            except (*PARSE_ERRORS, msgspec.MsgspecError):
                # This names the damaged record. It also reads what only msgspec refuses, such as
                # a file's name that is not Unicode.
                keys = [key.decode(errors="replace") for key in batch]
                parsed = [
                    records.read(k, FindingRecord.from_record, k, header, table) for k in keys
                ]
            findings += parsed
        if expected not in (None, len(findings)):
            what = prefix.replace("/", " ") + "findings"
            raise CorruptRecord(f"it has {len(findings):,} of its {expected:,} {what}")
        findings.sort(key=attrgetter("seed", "oracle", "region", "outcome", "trigger", "mutator"))
    return findings


def answer_to_json(answer: NDArray[Any]) -> Any:
    """Return classes or values as JSON. NaN and infinity become text, since JSON lacks them."""
    if answer.dtype.kind == "f" and not np.isfinite(answer).all():
        answer = np.where(np.isfinite(answer), answer.astype(object), answer.astype(str))
    return answer.tolist()


class _Explained:
    """A finding that may know its explanation. That is kept in a slot, so `vars` leaves it out."""

    __slots__ = ("_explained",)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the slot out of a copy, since a frozen class could not restore it."""
        return vars(self)


@dataclass(frozen=True, eq=False)
class Finding(_Explained):
    """One distinct way in which a seed breaks, with the best example that was found.

    In the ball, that is the closest example. Outside it, each mutator has findings of its own, and
    a transformation's example is the one with the mildest amount.

    `Corpus.findings` yields these, and the `fuzzcore_findings` hook receives them.

    The form of an answer (`label`, `predicted` and each of `against`) depends on the task. A class
    is an int, and -1 stands for NaN or infinity. The value of a model with one output is a float,
    and the values of several outputs are a tuple of floats. Any other task gives its own JSON, and
    None where the model raised.

    Attributes:
        id: The id that `dismiss` takes. It stays the same when a better example is found.
        input: The example, as a float32 array with the shape of one input, before `mean` and
            `std`. An image is `[channels, height, width]`, in 0..1.
        seed: The example's seed, in the same form.
        seed_index: The seed's row among the seeds that the campaign was given.
        seed_name: The seed's name, or its row as text if it has no name.
        label: The right answer for the example.
        predicted: The model's answer.
        confidence: The probability of `predicted` for a classifier with scores, and else None.
        against: The answer of each model of `against`.
        outcome: The number by which the oracle tells findings apart, such as the wrong class.
        symptom: The outcome in words.
        distance: The example's distance from the seed, in the campaign's norm.
        mutator: The name of the mutator that made the example.
        steps: What was done to the seed, in words.
        oracle: The name of the oracle that failed the example, or "exception" if the model raised.
        region: "ball" or "transform".
        dismissed: Whether a person has dismissed the finding.
        trigger: The neuron that the example switches on and no seed does, as `LAYER[INDEX]`, if
            the failure depends on it. Otherwise "".
        uncounted: "" for a finding that counts. Otherwise why it does not: its seed is "dropped"
            or "skipped", it lies outside the "radius", its "oracle" was removed, or it is
            "unconfirmed" since the campaign changed.
        kind: The way in which the model fails, such as "vanished", if the task names one.
        box: For a detector: where the object should be, or where the false one is, in the example.
            It is x1, y1, x2, y2 in pixels. Otherwise None.
    """

    id: str
    input: NDArray[np.float32] = field(repr=False)
    seed: NDArray[np.float32] = field(repr=False)
    seed_index: int
    seed_name: str
    label: Any
    predicted: Any
    confidence: float | None
    against: tuple[Any, ...]
    outcome: int
    symptom: str
    distance: float
    mutator: str
    steps: str
    oracle: str
    region: str
    dismissed: bool
    trigger: str = ""
    uncounted: str = ""
    kind: str = ""
    box: tuple[float, ...] | None = None

    def _repr_html_(self) -> str:
        from fuzzcore.corpus.display import finding_html  # Only a notebook needs it.

        return finding_html(self, *getattr(self, "_explained", ()))


F = TypeVar("F", bound=Finding)


def with_explanation(finding: F, explanation: Explanation | None, class_names: Sequence[str]) -> F:
    """Give a finding what a notebook needs to draw its overlays, and return the finding."""
    object.__setattr__(finding, "_explained", (explanation, class_names))
    return finding


def make_finding(
    finding: FindingRecord,
    example: NDArray[Any],
    seed: NDArray[Any],
    table: SeedTable,
    task: TaskInfo,
    dismissed: bool,
) -> Finding:
    """Return a stored finding as the user gets it. `example` and `seed` are in stored form."""
    explanation = finding.explanation or Explanation()
    return Finding(
        id=finding.id,
        input=_as_float32(example),
        seed=_as_float32(seed),
        seed_index=int(table.rows[finding.seed]),
        seed_name=table.name(finding.seed),
        label=_public_answer(finding.label, task),
        predicted=_public_answer(finding.predicted, task),
        confidence=finding.confidence,
        against=tuple(_public_answer(answer, task) for answer in finding.against),
        outcome=finding.outcome,
        symptom=finding.symptom,
        distance=finding.distance,
        mutator=finding.mutator,
        steps=finding.steps,
        oracle=finding.oracle,
        region=finding.region,
        dismissed=dismissed,
        trigger=finding.trigger,
        uncounted=finding.uncounted or "",
        kind=explanation.kind,
        box=tuple(explanation.box) if explanation.box else None,
    )


def _public_answer(stored: Any, task: TaskInfo) -> Any:
    """Return a stored answer in the form that `Finding` describes."""
    if not task.has_values:
        return stored
    return float(stored[0]) if len(stored) == 1 else tuple(map(float, stored))


def _as_float32(stored: NDArray[Any]) -> NDArray[np.float32]:
    """Return a stored input as float32. One that is stored as uint8 is scaled to 0..1."""
    values = stored.astype(np.float32)
    return values / np.float32(255) if stored.dtype == np.uint8 else values
