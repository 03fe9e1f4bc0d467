"""What sweeps and verifications have settled: for each claim, a verdict on every seed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import reduce
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import CLAIMS, Header, typed
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.corpus.storage.records import Record, expect
from fuzzcore.corpus.storage.snapshot import Snapshot


class ProofStatus(IntEnum):
    """Of two for one seed, the greater holds: an example outweighs a proof."""

    OPEN = 0
    #: Tried, without an answer.
    UNDECIDED = 1
    PROVED = 2
    #: Refuted, but only off the grid or by less than a finding must fail.
    OFF_GRID = 3
    BROKEN = 4


#: What is kept for each seed.
_SEED = np.dtype(
    [
        ("standing", np.int8),
        # Whether a sweep has ended, how far it has come in its list, and that list's checksum.
        ("done", np.bool_),
        ("cursor", np.int64),
        ("checksum", np.int64),
        ("cases", np.int64),
        # The time in which a verification did not decide it.
        ("seconds", np.float64),
        # The mildest that fail in a sweep.
        ("parameters", np.float64, 3),
    ]
)
_COLUMNS = _SEED.names or ()


@dataclass
class ProofSpec:
    text: str
    #: The model's `definition_digest`: equal weights in other code are another model.
    definition: str
    #: Of a verification: the L-infinity radius, and its --time and --bounds. A sweep has none.
    radius: float | None = None
    time: float | None = None
    bounds: str | None = None
    #: A digest of the model's answers for the seeds, if those have drifted from the stored ones.
    answers: str | None = None
    #: A digest of what else the proofs rest on: the traced network, or the models of --against.
    basis: str | None = None

    @property
    def subject(self) -> tuple[str, str, str]:
        """Proofs with equal subjects are about the same model."""
        return self.definition, self.answers or "", self.basis or ""


@dataclass
class Claim:
    terms: ProofSpec
    #: `[seeds]` of `_SEED`.
    seeds: NDArray[Any]

    @classmethod
    def new(cls, terms: ProofSpec, seeds: int) -> Self:
        return cls(terms, np.zeros(seeds, _SEED))

    def united(self, other: Self) -> Self:
        """For each seed, the further of the two."""
        both = np.stack([self.seeds, other.seeds])
        return replace(self, seeds=np.sort(both, axis=0, order=_COLUMNS[:-1])[1])

    def renew(self, **subject: str | None) -> bool:
        """Set these parts of its subject. If that changes it, every seed is open again.

        Returns whether any work was lost.
        """
        before, self.terms = self.terms.subject, replace(self.terms, **subject)  # type: ignore[arg-type]
        return self.terms.subject != before and self.reopen()

    @property
    def has_work(self) -> bool:
        return bool(self.seeds["standing"].any() or self.seeds["cursor"].any())

    def reopen(self) -> bool:
        had_work = self.has_work
        self.seeds[:] = 0
        return had_work


@dataclass
class Claims:
    #: By the mutator that names the claim's region.
    all: dict[str, Claim] = field(default_factory=dict)
    #: As `ProofSpec.answers`, for the model that is loaded. It is not stored.
    answers: str | None = None

    @classmethod
    def union(cls, parts: Iterable[Self], definitions: Iterable[str] = ()) -> Self:
        """`definitions` are those of other versions of the model's code that are merged in.

        Nothing tells which version is the current one, so a proof must hold for each.
        """
        groups: dict[str, dict[tuple[str, ...], list[Claim]]] = {}
        for name, claim in (item for part in parts for item in part.all.items()):
            groups.setdefault(name, {}).setdefault(claim.terms.subject, []).append(claim)
        every = {*definitions, *(subject[0] for own in groups.values() for subject in own)}
        united = {}
        for name, own in sorted(groups.items()):
            versions = [reduce(Claim.united, own[subject]) for subject in sorted(own)]
            united[name] = claim = reduce(Claim.united, versions)
            is_covered = every == {subject[0] for subject in own}
            if len(versions) > 1 or not is_covered:
                are_proved = [each.seeds["standing"] == ProofStatus.PROVED for each in versions]
                is_kept = np.all(are_proved, 0) & is_covered
                united[name] = claim = replace(claim, seeds=claim.seeds.copy())
                claim.seeds[~is_kept & (claim.seeds["standing"] != ProofStatus.BROKEN)] = 0
        return cls(united)

    @classmethod
    def merged(cls, parts: Sequence[tuple[Header, Self]]) -> Self:
        """Of several campaigns. One without claims may still have tested other code."""
        known = {header.definition_digest for header, claims in parts if claims.all}
        others = {header.definition_digest for header, _ in parts} - known
        return cls.union((claims for _, claims in parts), others)

    def reopened(self) -> Self:
        """For another model."""
        return type(self)({n: Claim.new(c.terms, len(c.seeds)) for n, c in self.all.items()})

    def shown_by(self, entries: Sequence[FindingRecord]) -> Self:
        """After a salvage, a broken seed that has lost its findings is open again."""
        for claim in self.all.values():
            is_shown = np.isin(np.arange(len(claim.seeds)), [entry.seed for entry in entries])
            claim.seeds[(claim.seeds["standing"] == ProofStatus.BROKEN) & ~is_shown] = 0
        return self

    def totals(
        self,
        header: Header,
        table: SeedTable,
        entries: Sequence[FindingRecord],
        with_rows: bool = False,
    ) -> list[dict[str, Any]]:
        totals = []
        for name, claim in self.all.items():
            standings, radius = claim.seeds["standing"].copy(), claim.terms.radius
            if radius and header.settings["norm"] != "l0":
                # A campaign may have found it since. No other distance is below L-infinity's.
                near = [e.seed for e in entries if e.distance <= radius * (1 + 1e-6)]
                standings[near] = ProofStatus.BROKEN
            kinds = {
                "broken": standings == ProofStatus.BROKEN,
                "proved": standings == ProofStatus.PROVED,
            }
            kinds["open"] = ~(kinds["broken"] | kinds["proved"])
            kinds["off_grid"] = standings == ProofStatus.OFF_GRID
            rows = {kind: table.rows[chosen & table.usable] for kind, chosen in kinds.items()}
            totals.append(
                {"mutator": name, "claim": claim.terms.text}
                | {kind: len(own) for kind, own in rows.items()}
                | ({"seeds": {k: own.tolist() for k, own in rows.items()}} if with_rows else {})
            )
        return totals

    def record(self, header: Header) -> Record:
        terms = {name: vars(claim.terms) for name, claim in self.all.items()}
        arrays = {f"{n}/{key}": c.seeds[key] for n, c in self.all.items() for key in _COLUMNS}
        return Record({"model": header.model_id, "claims": terms}, arrays)

    @classmethod
    def from_record(cls, record: Record, header: Header, table: SeedTable) -> Self:
        claims = cls()
        for name, terms in typed(dict[str, ProofSpec], record.facts["claims"]).items():
            expect(name in header.components.mutators)
            claim = claims.all[name] = Claim.new(terms, len(table))
            for key in _COLUMNS:
                stored, column = record.arrays[f"{name}/{key}"], claim.seeds[key]
                expect(stored.shape == column.shape and stored.dtype == column.dtype)
                column[:] = stored
            expect(np.isin(claim.seeds["standing"], list(ProofStatus)).all())
            expect(claim.seeds["cursor"].min() >= 0)
        return claims if record.facts["model"] == header.model_id else claims.reopened()

    @classmethod
    def read(cls, records: Snapshot, header: Header, table: SeedTable) -> Self:
        return records.read(CLAIMS, lambda record: cls.from_record(record, header, table))
