"""What sweeps and verifications have settled: for each claim, a status for every seed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import reduce
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import PROOFS, Header
from fuzzcore.corpus.schema.seeds import SeedTable
from fuzzcore.corpus.storage.records import (
    Record,
    Snapshot,
    by_key,
    expect,
    from_json,
    stored_as,
    stored_dataclass,
)


class ProofStatus(IntEnum):
    """A seed's status under one claim. A merge keeps the greater, so a refutation beats a proof."""

    OPEN = 0
    #: The seed was tried, but neither proved nor refuted.
    UNDECIDED = 1
    PROVED = 2
    #: The claim is refuted, but only off the grid, or by too little to store a finding.
    OFF_GRID = 3
    BROKEN = 4


#: What is kept for each seed. The names of the columns are stored keys.
_SEED_ROW = np.dtype(
    [
        # A ProofStatus.
        ("standing", np.int8),
        # Whether a sweep has ended, how far it has come in its list of cases, the checksum of that
        # list, and how many cases were run.
        ("done", np.bool_),
        ("cursor", np.int64),
        ("checksum", np.int64),
        ("cases", np.int64),
        # The time that a verification spent without deciding the seed.
        ("seconds", np.float64),
        # The mildest parameters that fail in a sweep.
        ("parameters", np.float64, 3),
    ]
)
_COLUMNS = _SEED_ROW.names or ()


@stored_dataclass()
class ProofSpec:
    """What a sweep or a verification claims, and about which model."""

    #: The claim in words.
    text: str = stored_as("text")
    #: The model's `definition_digest`. A proof does not hold for the same weights in other code.
    definition: str = stored_as("definition")
    #: A verification's L-infinity radius, --time and --bounds. They are None for a sweep.
    radius: float | None = stored_as("radius", default=None)
    time: float | None = stored_as("time", default=None)
    bounds: str | None = stored_as("bounds", default=None)
    #: A digest of the model's answers for the seeds, if those differ from the stored answers.
    answers: str | None = stored_as("answers", default=None)
    #: A digest of what else the proofs rest on: the traced network, or the models of --against.
    basis: str | None = stored_as("basis", default=None)

    @property
    def model_identity(self) -> tuple[str, str, str]:
        """The digests that are equal for two proofs about the same model."""
        return self.definition, self.answers or "", self.basis or ""


@dataclass
class StoredProof:
    """One sweep or verification, with its results."""

    proof_spec: ProofSpec
    #: `[seeds]` rows of `_SEED_ROW`.
    seeds: NDArray[Any]

    @classmethod
    def new(cls, proof_spec: ProofSpec, seeds: int) -> Self:
        """Return an attempt at a proof in which each of this many `seeds` is open."""
        return cls(proof_spec, np.zeros(seeds, _SEED_ROW))

    def merged_with(self, other: Self) -> Self:
        """Return a copy with each seed's better row: the higher status, and then more progress."""
        both = np.stack([self.seeds, other.seeds])
        return replace(self, seeds=np.sort(both, axis=0, order=_COLUMNS[:-1])[1])

    def set_model(self, **digests: Any) -> bool:
        """Set `definition`, `answers` or `basis`, and reopen every seed if one of them changed.

        Return whether any work was lost.
        """
        before = self.proof_spec.model_identity
        self.proof_spec = replace(self.proof_spec, **digests)
        return self.proof_spec.model_identity != before and self.reopen()

    def statuses(self, header: Header, findings: Iterable[FindingRecord]) -> NDArray[np.int8]:
        """Return each seed's status. It is BROKEN if a search has refuted a verification since."""
        statuses, radius = self.seeds["standing"].copy(), self.proof_spec.radius
        if radius and header.settings["norm"] != "l0":
            # A finding within the radius in L1 or L2 is within it in L-infinity too.
            refuted = [e.seed for e in findings if e.distance <= radius * (1 + 1e-6)]
            statuses[refuted] = ProofStatus.BROKEN
        return np.asarray(statuses)

    @property
    def has_work(self) -> bool:
        """Whether any seed has been worked on."""
        return bool(self.seeds["standing"].any() or self.seeds["cursor"].any())

    def reopen(self) -> bool:
        """Make every seed open again, and return whether any work was lost."""
        had_work = self.has_work
        self.seeds[:] = 0
        return had_work


@dataclass
class StoredProofs:
    """All the sweeps and verifications of a corpus."""

    #: By the name of the mutator that gives the claim's region.
    all: dict[str, StoredProof] = field(default_factory=dict)
    #: `ProofSpec.answers` for the model that is loaded. It is not stored.
    answers: str | None = None

    @classmethod
    def union(cls, parts: Iterable[Self], definitions: Iterable[str] = ()) -> Self:
        """Merge claims that may be about several versions of the model.

        `definitions` are the digests of further versions of the model's code. Nothing tells which
        version is the current one, so a proof is kept only if it holds for every version.
        """
        groups: dict[str, dict[tuple[str, ...], list[StoredProof]]] = {}
        for name, proof in (item for part in parts for item in part.all.items()):
            identity = proof.proof_spec.model_identity
            groups.setdefault(name, {}).setdefault(identity, []).append(proof)
        all_code = {*definitions, *(model[0] for group in groups.values() for model in group)}
        merged = {}
        for name, by_model in sorted(groups.items()):
            versions = [
                reduce(StoredProof.merged_with, by_model[model]) for model in sorted(by_model)
            ]
            proof = reduce(StoredProof.merged_with, versions)
            covers_all_code = all_code == {model[0] for model in by_model}
            if len(versions) > 1 or not covers_all_code:
                are_proved = [each.seeds["standing"] == ProofStatus.PROVED for each in versions]
                is_kept = np.all(are_proved, 0) & covers_all_code
                proof = replace(proof, seeds=proof.seeds.copy())
                proof.seeds[~is_kept & (proof.seeds["standing"] != ProofStatus.BROKEN)] = 0
            merged[name] = proof
        return cls(merged)

    @classmethod
    def merged(cls, parts: Sequence[tuple[Header, Self]]) -> Self:
        """Merge the proofs of several campaigns, as `union` does.

        If a campaign without proofs has tested code that no proof covers, no seed stays proved.
        """
        with_proofs = {header.definition_digest for header, proofs in parts if proofs.all}
        without_proofs = {header.definition_digest for header, _ in parts} - with_proofs
        return cls.union((proofs for _, proofs in parts), without_proofs)

    def reopened(self) -> Self:
        """Return the same claims with every seed open, as a new model needs them."""
        return type(self)(
            {n: StoredProof.new(c.proof_spec, len(c.seeds)) for n, c in self.all.items()}
        )

    def placed(self, places: NDArray[np.int64], seeds: int) -> Self:
        """Return a copy for `seeds` seeds, in which seed `i` becomes `places[i]`.

        The other seeds are open.
        """
        proofs = {n: StoredProof.new(replace(c.proof_spec), seeds) for n, c in self.all.items()}
        for name, proof in proofs.items():
            proof.seeds[places] = self.all[name].seeds
        return type(self)(proofs)

    def reopen_seeds_without(self, findings: Sequence[FindingRecord]) -> None:
        """Reopen each broken seed that has no finding among `findings`, as after a salvage."""
        for proof in self.all.values():
            has_finding = np.isin(np.arange(len(proof.seeds)), [each.seed for each in findings])
            proof.seeds[(proof.seeds["standing"] == ProofStatus.BROKEN) & ~has_finding] = 0

    def totals(
        self,
        header: Header,
        table: SeedTable,
        findings: Sequence[FindingRecord],
        with_rows: bool = False,
    ) -> list[dict[str, Any]]:
        """Count the usable seeds that each sweep or verification has broken, proved or left open.

        `off_grid` counts those of the open seeds that are refuted without a finding. Unless the
        norm is L0, one of `findings` within a verification's radius makes its seed broken.
        `with_rows` adds `seeds`, which lists the seeds of each count by their rows in the user's
        data.
        """
        totals = []
        for name, proof in self.all.items():
            statuses = proof.statuses(header, findings)
            masks = {
                "broken": statuses == ProofStatus.BROKEN,
                "proved": statuses == ProofStatus.PROVED,
                "open": ~np.isin(statuses, (ProofStatus.BROKEN, ProofStatus.PROVED)),
                "off_grid": statuses == ProofStatus.OFF_GRID,
            }
            rows = {key: table.rows[mask & table.usable] for key, mask in masks.items()}
            counts = {key: len(each) for key, each in rows.items()}
            totals.append({"mutator": name, "claim": proof.proof_spec.text, **counts})
            if with_rows:
                totals[-1]["seeds"] = {key: each.tolist() for key, each in rows.items()}
        return totals

    def record(self, header: Header) -> Record:
        specs = {name: by_key(proof.proof_spec) for name, proof in self.all.items()}
        arrays = {f"{n}/{key}": c.seeds[key] for n, c in self.all.items() for key in _COLUMNS}
        return Record({"model": header.model_id, "claims": specs}, arrays)

    @classmethod
    def from_record(cls, record: Record, header: Header, table: SeedTable) -> Self:
        """Parse stored proofs. If they are about an earlier model, every seed is reopened."""
        proofs = cls()
        for name, spec in from_json(dict[str, ProofSpec], record.meta["claims"]).items():
            expect(name in header.components.mutators)
            proof = proofs.all[name] = StoredProof.new(spec, len(table))
            for key in _COLUMNS:
                stored, column = record.arrays[f"{name}/{key}"], proof.seeds[key]
                expect(stored.shape == column.shape and stored.dtype == column.dtype)
                column[:] = stored
            expect(np.isin(proof.seeds["standing"], list(ProofStatus)).all())
            expect(proof.seeds["cursor"].min() >= 0)
        return proofs if record.meta["model"] == header.model_id else proofs.reopened()

    @classmethod
    def read(cls, records: Snapshot, header: Header, table: SeedTable) -> Self:
        return records.read(PROOFS, cls.from_record, header, table)
