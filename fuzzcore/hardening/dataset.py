"""What there is to learn from and to test on, split so that no seed is on both sides."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import TaskInfo
from fuzzcore.corpus.state import CorpusState
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.seeds import Seeds, expand

_HELD_OUT_OF = 5
#: Seeds with findings, to learn from and to test on.
_FEWEST_TO_LEARN, _FEWEST_TO_TEST = 10, 3


@dataclass(frozen=True)
class Examples:
    #: In their stored form.
    compact: Tensor
    labels: Tensor
    #: For findings, each one's seed.
    seed_ids: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: NDArray[Any]) -> "Examples":
        chosen = torch.from_numpy(rows).to(self.labels.device)
        return Examples(self.compact[chosen], self.labels[chosen], self.seed_ids[chosen])

    def inputs(self, rows: Tensor | slice) -> Tensor:
        return expand(self.compact[rows])

    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        return torch.randint(len(self), (count,), generator=rng).to(self.labels.device)


class Side(NamedTuple):
    clean: Examples
    findings: Examples


class Splits(NamedTuple):
    seeds: Seeds
    training: Side
    held_out: Side
    #: The ids of the campaign's seeds that are held out.
    held_seeds: NDArray[np.int64]


def are_held_out(compact: NDArray[Any]) -> NDArray[np.bool_]:
    """By content, so that an input is on one side wherever it turns up, and stays there."""
    digests = (hashlib.sha256(np.ascontiguousarray(row).data).digest() for row in compact)
    return np.array([int.from_bytes(digest[:4]) % _HELD_OUT_OF == 0 for digest in digests])


def teaching(contents: CorpusState, only_additive: bool) -> list[FindingRecord]:
    """The findings that have a right answer to learn, if there are enough."""
    header, all_of = contents.header, [e for e in contents.entries if e not in contents.dismissals]
    entries = [entry for entry in all_of if _is_wrong_answer(entry, header.task)]
    if only_additive:
        scopes, others = header.components.mutators, len(entries)
        names = sorted({entry.mutator for entry in entries if not scopes[entry.mutator].additive})
        entries = [entry for entry in entries if entry.mutator not in names]
        if names:
            what = (
                f"{others - len(entries):,} of the {others:,} findings come from "
                f"{', '.join(names[:4])}, which a denoiser cannot undo: it removes added noise"
            )
            if not _are_enough(entries, contents):
                raise InputError(f"{what}.", "Pass --method finetune.")
            log.warning(f"{what}.\nThey are left out. --method finetune learns from them too.")
    if not _are_enough(entries, contents):
        seeds = len({entry.seed for entry in entries})
        raise InputError(
            f"the corpus has too few findings to learn from: {len(entries):,} with a wrong answer, "
            f"on {seeds:,} seeds.",
            f"It takes {_FEWEST_TO_LEARN} broken seeds to train on, and {_FEWEST_TO_TEST} in the "
            "fifth that is held out; hundreds are better. Resume the campaign, or use more seeds.",
        )
    return entries


def _is_wrong_answer(entry: FindingRecord, task: TaskInfo) -> bool:
    if task.has_classes:
        return bool(0 <= entry.predicted != entry.label)
    return not any(isinstance(value, str) for value in entry.predicted)


def _are_enough(entries: Sequence[FindingRecord], contents: CorpusState) -> bool:
    held = are_held_out(contents.seeds[sorted({entry.seed for entry in entries})])
    return bool(held.sum() >= _FEWEST_TO_TEST and len(held) - held.sum() >= _FEWEST_TO_LEARN)


def material_of(
    contents: CorpusState,
    seeds: Seeds,
    entries: Sequence[FindingRecord],
    examples: Sequence[NDArray[Any]],
    more: Seeds | None,
) -> Splits:
    device, whole = seeds.labels.device, np.flatnonzero(contents.table.whole)
    is_held = are_held_out(contents.seeds)
    ids = np.array([entry.seed for entry in entries])
    findings = Examples(
        torch.from_numpy(np.stack(examples)).to(device),
        torch.tensor([entry.label for entry in entries], dtype=seeds.labels.dtype, device=device),
        torch.from_numpy(ids).to(device),
    )
    sets = [(seeds.compact[whole], seeds.labels[whole])]
    sets += [(more.compact, more.labels)] if more else []
    compact, labels = (torch.cat(column) for column in zip(*sets, strict=True))
    clean, arrays = (
        Examples(compact, labels, torch.zeros(len(labels), device=device)),
        compact.cpu().numpy(),
    )
    once = {hashlib.sha256(np.ascontiguousarray(x).data).digest(): n for n, x in enumerate(arrays)}
    rows = np.array(sorted(once.values()))
    is_clean_held = are_held_out(arrays)[rows]
    return Splits(
        seeds,
        Side(clean.take(rows[~is_clean_held]), findings.take(~is_held[ids])),
        Side(clean.take(rows[is_clean_held]), findings.take(is_held[ids])),
        whole[is_held[whole]],
    )
