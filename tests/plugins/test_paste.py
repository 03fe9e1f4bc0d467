"""The mutator `paste`."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore.engine.queue import seed_parents
from fuzzcore.testing import make_setup
from support import mutator_for
from support_shapes import GROUND, SIZES, Detector, detecting, detections, letterboxed, scenes


def pasted(seeds, spec="paste", times=20):
    """Return the mutator, the parents' seeds and their mutants."""
    setup = make_setup(seeds=seeds, **detecting())
    paste, ids = mutator_for(setup, spec), torch.arange(len(setup.seeds)).repeat(times)
    step = SimpleNamespace(rng=torch.Generator().manual_seed(0))
    mutants = paste.mutate(seed_parents(setup, ids), step)
    return paste, setup.seeds.inputs(ids[mutants.parents]), mutants


def filled(*boxes):
    """Return an image with red boxes, and its labels."""
    image = np.full((96, 96, 3), GROUND, np.uint8)
    for x1, y1, x2, y2 in boxes:
        image[y1:y2, x1:x2] = 255, 0, 0
    return image, {"boxes": np.reshape(boxes, (-1, 4)), "labels": np.zeros(len(boxes), int)}


def seeds_of(*pairs):
    return tuple(map(list, zip(*pairs, strict=True)))


def test_a_whole_object_goes_to_a_free_place_and_nothing_else_changes():
    paste, seeds, mutants = pasted(scenes(), "paste:margin=3")
    sizes = {tuple(box[2:] - box[:2]) for each in scenes()[1] for box in each["boxes"]}
    covers, own_sizes = paste.covers(mutants.notes)[:, 0].int().numpy(), 0
    for row, (seed, mutant, cover) in enumerate(zip(seeds, mutants.inputs, covers, strict=True)):
        (x1, y1, x2, y2, _), (height, width) = cover, SIZES[row % len(SIZES)]
        assert 0 <= x1 < x2 <= width
        assert 0 <= y1 < y2 <= height
        before = detections(seed.numpy())
        gaps = np.maximum(before[:, :2] - cover[2:4], cover[:2] - before[:, 2:4]).max(1)
        assert gaps.min() >= 3
        assert sorted(detections(mutant.numpy()).tolist()) == sorted(
            [*before.tolist(), cover.tolist()]
        )
        mutant[:, y1:y2, x1:x2] = seed[:, y1:y2, x1:x2]
        assert mutant.equal(seed)
        own_sizes += (x2 - x1, y2 - y1) in sizes
    assert own_sizes > len(seeds) / 2


def test_it_scales_down_to_fit_and_leaves_a_full_seed_alone():
    seeds = seeds_of(filled([0, 0, 96, 96]), filled([0, 0, 96, 76]), filled([10, 10, 70, 40]))
    paste, _, mutants = pasted(seeds)
    assert paste.prepare(torch.arange(3), None).tolist() == [False, True, True]
    assert (mutants.parents % 3 > 0).all()
    x1, y1, x2, y2 = mutants.notes[mutants.parents % 3 == 1, :4].T
    assert y1.min() >= 78
    assert ((x2 - x1 - 2 * (y2 - y1)).abs() <= 1).all()  # Only the third seed's object is whole.


@pytest.mark.parametrize(
    ("seeds", "words"),
    [
        (seeds_of(filled([0, 0, 96, 96]), filled([0, 0, 96, 95])), "free pixels"),
        ([filled()[0], filled()[0] + 1], "no object to copy"),
    ],
)
def test_seeds_that_it_cannot_use_are_refused(seeds, words):
    with pytest.raises(fuzzcore.InputError, match=words):
        fuzzcore.run(seeds=seeds, corpus="c", mutator="paste", samples=9, **detecting())


def test_a_task_without_objects_is_refused():
    with pytest.raises(fuzzcore.InputError, match="classification knows of none"):
        make_setup(mutator="paste")


def test_notes_outlast_a_change_of_the_seeds():
    images, labels = scenes()
    paste, seeds, mutants = pasted((images, labels), times=1)
    simpler = paste.simplify(seeds, mutants.notes)
    assert (simpler.notes[:, :2] >= mutants.notes[simpler.parents, :2]).all()
    assert (simpler.notes[:, 2:4] <= mutants.notes[simpler.parents, 2:4]).all()
    reordered = pasted((images[::-1], labels[::-1]), times=1)[0]
    assert reordered.simplify(seeds, mutants.notes).inputs.equal(simpler.inputs)
    others = seeds_of(filled([0, 0, 9, 9]), filled([9, 9, 50, 50]))
    assert pasted(others, times=1)[0].simplify(seeds, mutants.notes) is None


class Jealous(Detector):
    """Misses the red objects of an image that has two green ones."""

    def misses(self, found):
        return (found[:, 4] == 0) & ((found[:, 4] == 1).sum() > 1)


def test_findings_are_true_and_are_minimised_and_replayed():
    model = letterboxed(Jealous(), black_box=True, task="detection")
    fuzzcore.run(seeds=scenes(), corpus="c", mutator="paste", samples=60, rng=1, **model)
    assert fuzzcore.minimize("c", **model).improved
    findings = list(fuzzcore.open("c").findings())
    assert fuzzcore.replay("c", **model).still_failing == len(findings)
    for finding in findings:
        assert finding.steps.startswith("paste an object of class 1, ")
        assert sorted(detections(finding.input)[:, 4]) == [0, 1, 1, 2]
