"""The data that `harden` trains on, and the data that it holds out to measure the result.

There are two kinds. Findings are stored examples that the model gets wrong, with their right
answers. Clean inputs are the campaign's seeds and the inputs of --clean. A fifth of the clean
inputs is held out. A finding is held out if its seed is, so no seed serves training and testing.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.campaign.harness import Harness
from fuzzcore.campaign.seeds import SeedLoader
from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.state import CorpusState
from fuzzcore.errors import InputError, log
from fuzzcore.inputs.seeds import Seeds, expand
from fuzzcore.target.outputs import join_answers

#: One input in this many is held out.
_HELD_OUT_ONE_IN = 5
#: The fewest seeds with findings that are needed for training, and for testing.
_MIN_TRAINING_SEEDS, _MIN_HELD_OUT_SEEDS = 10, 3


@dataclass(frozen=True)
class Examples:
    """Inputs with their right answers."""

    #: `[rows, *shape]`: the inputs, in their stored form or as floats.
    compact: Tensor
    #: `[rows, ...]`.
    labels: Tensor
    #: `[rows]`: for a finding, its seed's id. For a transformed input, the clean input's row.
    origins: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Any) -> "Examples":
        """Return some rows. `rows` is a tensor or an array, of positions or of booleans."""
        return Examples(self.compact[rows], self.labels[rows], self.origins[rows])

    def inputs(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Return inputs as the model takes them."""
        return expand(self.compact[rows])

    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        """Return the positions of random rows, which may repeat."""
        return torch.randint(len(self), (count,), generator=rng).to(self.labels.device)


class Split(NamedTuple):
    """The data for training, or the data that is held out."""

    clean: Examples
    findings: Examples


class Splits(NamedTuple):
    """All data of one hardening."""

    training: Split
    held_out: Split
    #: The ids of the seeds that are held out.
    held_out_seeds: NDArray[np.int64]


def trainable_findings(contents: CorpusState, only_additive: bool) -> list[FindingRecord]:
    """Return the findings that are not dismissed and have a wrong answer. Raise if too few.

    With `only_additive`, keep only the findings that added noise to their seed, since a denoiser
    can undo nothing else, and warn about the others.
    """
    findings = [
        finding
        for finding in contents.findings
        if finding not in contents.dismissals and _has_wrong_answer(finding, contents)
    ]
    mutators = contents.header.components.mutators
    not_additive = sorted(
        {each.mutator for each in findings if not mutators[each.mutator].additive}
    )
    if only_additive and not_additive:
        additive = [finding for finding in findings if finding.mutator not in not_additive]
        problem = (
            f"{len(findings) - len(additive):,} of the {len(findings):,} findings come from "
            f"{', '.join(not_additive[:4])}, which a denoiser cannot undo: it removes added noise."
        )
        if not _are_enough(additive, contents):
            raise InputError(problem, "Pass --method finetune.")
        log.warning(f"{problem}\nThey are left out. --method finetune learns from them too.")
        return additive
    if not _are_enough(findings, contents):
        raise InputError(
            f"the corpus has too few findings to learn from: {len(findings):,} with a wrong "
            f"answer, on {len({finding.seed for finding in findings}):,} seeds.",
            f"It takes {_MIN_TRAINING_SEEDS} broken seeds to train on, and {_MIN_HELD_OUT_SEEDS} "
            "in the fifth that is held out; hundreds are better. Resume the campaign, or use more "
            "seeds.",
        )
    return findings


def _has_wrong_answer(finding: FindingRecord, contents: CorpusState) -> bool:
    """Return whether a finding's answer is a wrong class or finite values, and not a crash."""
    if contents.header.task.has_classes:
        return bool(finding.predicted >= 0 and finding.predicted != finding.label)
    return not any(isinstance(value, str) for value in finding.predicted)  # NaN is stored as text.


def _are_enough(findings: Sequence[FindingRecord], contents: CorpusState) -> bool:
    """Return whether the findings cover enough seeds, both for training and for holding out."""
    is_held = are_held_out(contents.seeds[sorted({finding.seed for finding in findings})])
    held = int(is_held.sum())
    return held >= _MIN_HELD_OUT_SEEDS and len(is_held) - held >= _MIN_TRAINING_SEEDS


def are_held_out(compact: NDArray[Any]) -> NDArray[np.bool_]:
    """Return, for each input in its stored form, whether it is held out.

    A hash of the input decides. So an input is in the same split wherever it occurs, in every run.
    """
    return np.array([int.from_bytes(each[:4]) % _HELD_OUT_ONE_IN == 0 for each in _hashes(compact)])


def _hashes(compact: NDArray[Any]) -> list[bytes]:
    return [hashlib.sha256(np.ascontiguousarray(row).data).digest() for row in compact]


def make_splits(
    harness: Harness,
    contents: CorpusState,
    findings: Sequence[FindingRecord],
    examples: Sequence[NDArray[Any]],
    clean_source: object,
) -> Splits:
    """Split the findings and the clean inputs into training data and held-out data.

    `examples` has each finding's stored input. The clean inputs are the seeds and, unless
    `clean_source` is None, the inputs of --clean.
    """
    seeds, device = harness.setup.seeds, harness.setup.device
    seed_ids = np.array([finding.seed for finding in findings])
    failures = Examples(
        torch.from_numpy(np.stack(examples)).to(device),
        torch.tensor([each.label for each in findings], dtype=seeds.labels.dtype, device=device),
        torch.from_numpy(seed_ids).to(device),
    )
    intact = np.flatnonzero(contents.table.has_input & ~contents.table.dropped)
    sets = [Seeds(seeds.compact[intact], seeds.labels[intact])]
    if clean_source is not None:
        sets.append(_load_clean(clean_source, harness, contents))
    labels = torch.cat([each.labels for each in sets])
    clean = Examples(
        torch.cat([each.compact for each in sets]), labels, torch.arange(len(labels), device=device)
    )
    # An input that occurs several times is kept once.
    last_rows = {digest: row for row, digest in enumerate(_hashes(clean.compact.cpu().numpy()))}
    clean = clean.take(np.array(sorted(last_rows.values())))
    is_clean_held = are_held_out(clean.compact.cpu().numpy())
    is_seed_held = are_held_out(contents.seeds)
    return Splits(
        training=Split(clean.take(~is_clean_held), failures.take(~is_seed_held[seed_ids])),
        held_out=Split(clean.take(is_clean_held), failures.take(is_seed_held[seed_ids])),
        held_out_seeds=intact[is_seed_held[intact]],
    )


def _load_clean(source: object, harness: Harness, contents: CorpusState) -> Seeds:
    """Read the inputs of --clean. If they have no labels, the model's answers count as right."""
    setup, space, task = harness.setup, harness.setup.space, harness.setup.task_plugin
    settings = replace(harness.settings, seeds=source, max_seeds=None, task=task.spec)
    model = replace(harness.models.target, classes=contents.class_names, features=space.features)
    loaded = SeedLoader(harness.models.registry, settings, model).seeds()
    if (type(loaded.inputs.space), loaded.inputs.space.shape) != (type(space), space.shape):
        raise InputError(
            f"each input of --clean is {loaded.inputs.space}, but each seed is {space}.",
            "Save them in the same form as the seeds, or repeat the campaign's --size or --crop.",
        )
    inputs = torch.from_numpy(loaded.inputs.compact).to(setup.device)
    compact = torch.cat([space.compact(expand(batch)) for batch in inputs.split(256)])
    if loaded.labels is None:
        answer = join_answers([harness.target.run(expand(batch)) for batch in compact.split(256)])
        has_answer = task.is_finite(answer.scores)  # NaN is no label to learn.
        return Seeds(compact[has_answer], task.reference(answer, None)[has_answer])
    labels = torch.from_numpy(loaded.labels).to(setup.device)
    has_other_shape = labels.shape[1:] != setup.seeds.labels.shape[1:]
    if has_other_shape or (task.has_classes and labels.max() >= setup.outputs):
        raise InputError(
            "the labels of --clean do not fit the model's outputs.",
            "Label them as the seeds are, or pass --label none.",
        )
    return Seeds(compact, labels)
