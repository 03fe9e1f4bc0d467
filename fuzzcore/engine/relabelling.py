"""Recording how a mutator changes the right answers, so that a replay can do without the mutator.

A finding's label holds only while its seed's answer stays the same. Another model may give the seed
other scores or, if the seeds have no labels, another class. So the mutator's `expect` is also asked
about answers that the seed does not have.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fuzzcore.contracts.batches import Samples
from fuzzcore.corpus.schema.findings import Relabelling
from fuzzcore.engine.label_motion import LabelMotion
from fuzzcore.engine.mutator_guard import GuardedMutator
from fuzzcore.errors import PLUGIN_ERRORS

#: `expect` is asked about each class or each output, unless there are more than this.
_MOST_CLASSES, _MOST_OUTPUTS = 1000, 256
#: A slope is measured over this many times the scores' size, so that rounding hardly shows in it.
_SPAN = 1024
#: `expect` counts as affine if a line predicts it at these multiples of the seed's scores.
_MULTIPLES = (1, -1, 0.5, 3)
_ROUNDING = 1e-5

#: The `answers` and the `slopes` of one `Relabelling`.
_Expected = tuple[list[float] | None, list[Any] | None]


def relabellings_of(samples: Samples, mutator: GuardedMutator) -> list[Relabelling | None]:
    """Return the record for each of a mutator's samples, or None where its label says all."""
    setup, notes = mutator.setup, samples.notes
    expected: list[_Expected] = [(None, None)] * len(samples)
    if mutator.implements("expect") and not mutator.hides_answers:
        if setup.task_plugin.answer_kind == "values":
            expected = _for_values(samples, mutator)
        elif not setup.task_plugin.has_classes:
            labels = setup.seeds.labels[samples.seed_ids]
            expected = _where_changed(labels, mutator.expect(labels, notes))
        elif not setup.seeds.labelled and setup.outputs <= _MOST_CLASSES:
            classes = torch.arange(setup.outputs, device=setup.device).repeat(len(samples), 1)
            if (answers := _ask(mutator, classes, notes)) is not None:
                expected = _where_changed(classes, answers.clamp(0, setup.outputs - 1))
    matrices, displacements, covers = motion = mutator.motion(samples)
    return [
        Relabelling(
            answers,
            slopes,
            [] if matrices is None else matrices[row].flatten(1).tolist(),
            None if displacements is None else float(displacements[row]),
            [] if covers is None else covers[row].tolist(),
        )
        if answers or motion
        else None
        for row, (answers, slopes) in enumerate(expected)
    ]


def recorded_motion(record: Relabelling, device: torch.device) -> LabelMotion:
    """Return the motion of one row, as `relabellings_of` has recorded it."""
    matrices, pixels, covers = (
        None if part in (None, []) else torch.tensor([part], device=device)
        for part in (record.matrices, record.displacement, record.covers)
    )
    return LabelMotion(None if matrices is None else matrices.view(1, -1, 2, 3), pixels, covers)


def _where_changed(before: Tensor, after: Tensor) -> list[_Expected]:
    """Return each row of `after` as flat answers, or None where it equals that of `before`."""
    olds, news = (each.reshape(len(each), -1).double().tolist() for each in (before, after))
    return [(None if new == old else new, None) for old, new in zip(olds, news, strict=True)]


def _for_values(samples: Samples, mutator: GuardedMutator) -> list[_Expected]:
    """Return the expected values of each sample and, if `expect` is affine, its slopes."""
    scores, answers = mutator.setup.seeds.scores[samples.seed_ids], samples.seed_scores
    rows, outputs = scores.shape
    unknown: list[_Expected] = [(each, None) for each in answers.tolist()]
    if outputs > _MOST_OUTPUTS:
        return unknown
    # A power of 2 divides exactly, so a slope of 1 or -1 comes out as just that.
    step = _SPAN * 2 ** scores.abs().max().clamp(min=1).log2().ceil()
    units = torch.eye(outputs, device=scores.device).expand(rows, -1, -1)
    checks = torch.stack([multiple * scores for multiple in _MULTIPLES], 1)
    probes = torch.cat([0 * scores[:, None], step * units, checks], 1)
    if (results := _ask(mutator, probes, samples.notes)) is None:
        return unknown
    offsets, at_units, at_checks = results.split([1, outputs, len(_MULTIPLES)], 1)
    slopes = (at_units - offsets) / step
    errors = (offsets + checks @ slopes - at_checks).abs().flatten(1).amax(1)
    is_affine = errors <= _ROUNDING * at_checks.abs().flatten(1).amax(1)
    is_unchanged = (results == probes).flatten(1).all(1)
    expected: list[_Expected] = []
    for row, (its_answers, _) in enumerate(unknown):
        if is_unchanged[row]:
            expected.append((None, None))
        elif is_affine[row]:
            places = slopes[row].nonzero().tolist()
            expected.append((its_answers, [(i, j, float(slopes[row, j, i])) for j, i in places]))
        else:
            expected.append((its_answers, None))
    return expected


def _ask(mutator: GuardedMutator, answers: Tensor, notes: Tensor) -> Tensor | None:
    """Return what `expect` gives for `[rows, count, ...]` answers, or None if it cannot say.

    No seed has these answers, so a mutator that raises for them is not at fault.
    """
    with suppress(*PLUGIN_ERRORS):
        repeated = notes.repeat_interleave(answers.shape[1], 0)
        results = mutator.component.expect(answers.flatten(0, 1).clone(), repeated)
        if results.isfinite().all():
            return results.detach().to(answers).reshape(answers.shape)
    return None
