"""A detector that is right is never blamed for a transformation, and a blind spot is found."""

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore.testing import make_setup
from fuzzcore_plugins.tasks.detection.layout import extents
from support import mutator_for, offering, setup_for
from support_shapes import Detector, detecting, detections, scenes

WARPS = ["translate:low=-40,high=40", "scale:low=0.4,high=2.5", "shear:low=-1,high=1"]
WARPS += ["rotate:low=-180,high=180"]
LINKS = "of=translate:scale:shear:rotate:reflect:elastic:occlude"
LONG_CHAIN = f"chain:rule=deeptest,depth=7,{LINKS},translate=-30:30,rotate=-90:90"
MOVES = [*WARPS, "reflect", "elastic:high=0.06", "occlude:high=14", "paste", f"chain:{LINKS}"]
OTHERS = [f"{warp},border=edge" for warp in WARPS] + ["reflect:axis=vertical", "occlude:high=50"]
OTHERS += [f"{LONG_CHAIN},rotate.border=edge,translate.border=edge", "elastic"]
EDGES = ["dilate:high=7", "erode:high=2", LONG_CHAIN]


def campaign(mutators, is_labelled, samples, **options):
    images, labels = scenes()
    seeds = (images, labels) if is_labelled else images
    settings = {"corpus": "c", "mutator": mutators, "samples": samples, "rng": 1}
    return fuzzcore.run(seeds=seeds, **settings, **detecting(**options))


@pytest.mark.parametrize(
    ("mutators", "is_labelled", "is_centred"),
    [(MOVES, False, True), (OTHERS, True, False), (EDGES, True, False)],
)
def test_a_perfect_detector_gets_no_finding(mutators, is_labelled, is_centred):
    summary = campaign(mutators, is_labelled, 350, is_centred=is_centred)
    assert all(each["samples"] for each in summary.mutators.values())
    assert [f.steps for f in summary.corpus.findings()] == []


@pytest.mark.slow
@pytest.mark.parametrize("mutator", [*MOVES, *OTHERS])
def test_a_perfect_detector_gets_no_finding_from_any_one_mutator(mutator):
    assert campaign(mutator, True, 150).failures == 0


def test_a_blind_spot_gives_only_true_findings():
    blind = Detector(blind=(40, 50))
    findings = list(
        campaign([*MOVES[:-1], LONG_CHAIN], True, 400, blind=blind.blind).corpus.findings()
    )
    assert {f.mutator for f in findings} >= {"translate", "shear", "rotate", "chain"}
    for finding in findings:
        found, box = detections(finding.input), np.array(finding.box)
        overlaps = np.minimum(found[:, 2:4], box[2:]) > np.maximum(found[:, :2], box[:2])
        assert finding.kind == "vanished"
        assert blind.misses(found[overlaps.all(1)]).any(), finding.steps


def test_an_occluder_may_cut_a_thin_object_in_two():
    setup = make_setup(seeds=scenes(), **detecting())
    labels = setup.seeds.labels[:1]
    x1, y1, x2, y2, _ = setup.task_plugin.objects(labels)[0, 2].tolist()
    x, y = (x1 + x2) / 2, (y1 + y2) / 2
    cut = setup.task_plugin.cover(labels, torch.tensor([[[x - 1, y - 1, x + 1, y + 1, -1]]]))
    piece = torch.tensor([x1, y1, x - 1, y - 1])
    assert extents(labels[0, 2]).ious(piece) < 0.3 < 0.99 < extents(cut[0, 2]).ious(piece)


def test_a_step_that_moves_nothing_leaves_a_half_hidden_object_as_it_is():
    setup = make_setup(seeds=scenes(), **detecting())
    task, unmoved = setup.task_plugin, torch.eye(2, 3).repeat(len(setup.seeds), 1, 1)
    moved = task.move(setup.seeds.labels, unmoved + torch.tensor([0, 0, -15]))
    assert task.move(moved, unmoved).equal(moved)


def drawn(spec, images):
    """Return a mutator whose task can loosen labels, some parameters, and their mutants."""
    setup = setup_for(images, [1] * len(images))
    setup.task_plugin.__class__ = type("Loose", (type(setup.task_plugin),), {"loosen": None})
    mutator = mutator_for(setup, spec)
    notes = mutator.draw(len(images), torch.Generator().manual_seed(0))
    return mutator, notes, mutator.apply(setup.seeds.inputs(slice(None)), notes)


@pytest.mark.parametrize("spec", ["elastic", "glass", "pixelate:high=0.08", "erode:high=7"])
def test_no_point_moves_further_than_the_displacement(spec):
    # Each pixel's value is its position, so the result says where the pixel came from.
    positions = np.indices((70, 100), np.uint8)[None].repeat(30, 0)
    mutator, notes, mutants = drawn(spec, positions)
    shifts = mutants * 255 - torch.from_numpy(positions)
    if (matrices := mutator.matrices(notes)) is not None:
        shifts += matrices[:, :, 2, None, None]
    furthest, reported = shifts.abs().amax((1, 2, 3)), mutator.displacement(notes)
    assert (furthest <= reported + 0.01).all()
    assert furthest.sum() > 0.45 * reported.sum()


@pytest.mark.parametrize("spec", ["occlude:fill=1", "glare"])
def test_what_is_hidden_lies_under_the_cover(spec):
    mutator, notes, mutants = drawn(spec, np.zeros((30, 1, 80, 120)))
    x1, y1, x2, y2, _ = mutator.covers(notes)[:, 0, :, None, None].unbind(1)
    y, x = torch.arange(80)[:, None] + 0.5, torch.arange(120) + 0.5
    is_covered = (x1 <= x) & (x <= x2) & (y1 <= y) & (y <= y2)
    is_white = mutants[:, 0] > 0.95
    assert is_covered[is_white].float().mean() > 0.95  # A glare's thin rays reach further.
    assert mutants[:, 0][is_covered].min() > 0.7


class Blot(fuzzcore.Transformation):
    """Whitens two squares, and shifts the image by a pixel without saying where to."""

    any_task = True

    def __init__(self, setup):
        super().__init__(setup, 3, 8, grain=1)

    def apply(self, images, parameters):
        images = images.roll(1, 3)
        for image, side in zip(images, parameters[:, 0].long(), strict=True):
            image[:, 20 : 20 + side, 20 : 20 + side] = image[:, 40:44, 30:34] = 1
        return images

    def displacement(self, notes):
        return torch.ones(len(notes))

    def covers(self, notes):
        covers = torch.tensor([[20.0, 20, 20, 20, -1], [30, 40, 34, 44, 2]]).repeat(
            len(notes), 1, 1
        )
        covers[:, 0, 2:4] += notes[:, :1]
        return covers


def test_a_chain_passes_on_the_covers_and_displacements_of_any_link(monkeypatch):
    setup = setup_for(np.zeros((60, 1, 64, 64)), [1] * 60)
    links = {name: mutator_for(setup, name) for name in ("rotate", "scale:low=2,high=2", "elastic")}
    links = dict(zip("rse", links.values(), strict=True)) | {"b": Blot(setup)}
    kind = type(mutator_for(setup, "chain"))
    monkeypatch.setattr(fuzzcore.Setup, "mutator", lambda _, spec: links[spec[0]])
    chain, rng = kind(setup, rule="deeptest", of=list(links)), torch.Generator().manual_seed(0)
    steps = torch.zeros(60, 4, 4)
    for row in steps:
        for step, number in zip(row, torch.randperm(4, generator=rng), strict=True):
            step[0], step[1:] = number + 1, list(links.values())[number].draw(1, rng)[0]
    mutants = chain.simplify(setup.seeds.inputs(slice(None)), steps.flatten(1))
    x1, y1, x2, y2, _ = chain.covers(mutants.notes)[..., None, None].unbind(2)
    y, x = torch.arange(64)[:, None] + 0.5, torch.arange(64) + 0.5
    is_covered = ((x1 <= x) & (x <= x2) & (y1 <= y) & (y <= y2)).any(1)
    assert mutants.inputs[:, 0][~is_covered].max() < 0.6 < mutants.inputs.max()
    assert is_covered.float().mean() < 0.2
    blot, scale = [4, 3, 0, 0], [2, 2, 0, 0]
    notes = torch.tensor([blot + scale + [0] * 8, scale + blot + [0] * 8]).float()
    assert chain.displacement(notes).tolist() == [2, 1]
    assert chain.covers(notes)[:, 1].tolist() == [[28, 48, 36, 56, 2], [30, 40, 34, 44, 2]]


class Corners(fuzzcore.Task):
    """Has a point as its label, which it can move but not loosen."""

    def predict(self, decoded):
        return decoded.scores[:, :2]

    def judge(self, trial):
        return fuzzcore.Verdict(trial.distances < 0)

    def describe(self, outcome):
        return "it fails"

    def move(self, labels, matrices):
        return (matrices[:, :, :2] @ labels[..., None])[..., 0] + matrices[:, :, 2]


@pytest.mark.parametrize("spec", ["elastic", "chain:of=fog:elastic", "blot"])
def test_a_task_that_cannot_loosen_refuses_only_what_moves_whole_objects(spec):
    plugin = offering(tasks={"corners": Corners}, mutators={"blot": Blot})
    seeds = np.random.default_rng(0).integers(0, 256, (4, 3, 48, 48), np.uint8)
    settings = {"model": torch.nn.Flatten(), "seeds": seeds, "task": "corners", "plugin": plugin}
    make_setup(**settings, mutator=["glass", "erode", "median", "pixelate", "occlude", "chain"])
    with pytest.raises(fuzzcore.InputError, match="allows for that with `loosen`"):
        make_setup(**settings, mutator=spec)
