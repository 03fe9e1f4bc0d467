"""Padding never changes, and labels follow an image that moves within it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore.engine.mutation import constrain
from fuzzcore.engine.mutator_guard import GuardedMutator
from fuzzcore.engine.queue import seed_parents
from fuzzcore.registry.discovery import Registry
from fuzzcore.testing import make_mutants, make_setup
from support import mutator_for, offering
from support_shapes import SIZES, letterboxed

SIDE, GREY = 16, np.float32(114) / 255
SMALL = [(16, 9), (10, 16), (16, 12)] * 2
PHOTOS = [np.random.default_rng(n).integers(0, 256, (*s, 3), np.uint8) for n, s in enumerate(SMALL)]


def network(rng=0):
    torch.manual_seed(rng)
    layers = torch.nn.Linear(3 * SIDE**2, 12), torch.nn.ReLU(), torch.nn.Linear(12, 2)
    module = torch.nn.Sequential(torch.nn.Flatten(), *layers).eval()
    images = torch.full((len(PHOTOS), 3, SIDE, SIDE), GREY)
    for image, photo in zip(images, PHOTOS, strict=True):
        image[:, : len(photo), : photo.shape[1]] = torch.tensor(photo).permute(2, 0, 1) / 255
    with torch.no_grad():  # The seeds fall into both classes, and lie near their boundary.
        module[3].bias[1] -= module(images).diff().quantile(0.5)
    return module


def settings(module=None):
    return {"seeds": PHOTOS, **letterboxed(module or network(), side=SIDE)}


def assert_padding_is_kept(corpus):
    findings = list(fuzzcore.open(corpus).findings())
    assert findings
    for finding in findings:
        height, width = SMALL[finding.seed_index]
        assert (finding.input[:, height:] == GREY).all(), finding.steps
        assert (finding.input[:, :, width:] == GREY).all(), finding.steps


@pytest.mark.slow
def test_no_mutator_changes_padding():
    names = [entry.name for entry in Registry([]).entries("mutator")]
    others = {"paste", "latent", "foolbox", "art", "box", "deepxplore"}
    specs = [name for name in names if name not in others] + ["box:radius=0.1"]
    given = settings() | {"surrogate": network(1), "rng": 1}
    summary = fuzzcore.run(corpus="c", mutator=specs, samples=3000, **given)
    assert all(each["samples"] for each in summary.mutators.values())
    assert_padding_is_kept("c")


@pytest.mark.slow
@pytest.mark.parametrize("mutator", ["gradient", "chain", "rotate", "foolbox:attack=L2PGD"])
def test_minimize_keeps_padding(mutator):
    if mutator.startswith("foolbox"):
        pytest.importorskip("foolbox")
    given = settings()
    fuzzcore.run(corpus="c", mutator=mutator, samples=12 if "2" in mutator else 100, rng=1, **given)
    fuzzcore.minimize("c", model=given["model"], plugin=given["plugin"])
    assert_padding_is_kept("c")


def test_sweep_and_conditions_show_the_model_no_other_padding():
    module, corners = network(), []
    module.register_forward_pre_hook(lambda _, x: corners.append(x[0].detach()[:, :, -1, -1]))
    fuzzcore.sweep(corpus="c", mutator="rotate", **settings(module))
    assert_padding_is_kept("c")
    fuzzcore.conditions(mutator=["brightness", "scale", "fog"], levels=2, **settings(module))
    # Only the checks of the model at the start may give it other inputs.
    assert (torch.cat(corners) == GREY).all(1).float().mean() > 0.9


def test_verify_proves_what_only_the_padding_could_break():
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * SIDE**2, 2)).eval()
    with torch.no_grad():  # Class 1 wins if the last value rises by 0.05.
        module[1].weight[:], module[1].bias[:] = 0, torch.tensor([GREY + 0.05, 0])
        module[1].weight[1, -1] = 1
    given = settings(module) | {"norm": "linf", "radius": 0.2, "force": True}
    proofs = fuzzcore.verify(corpus="c", **given | {"seeds": (PHOTOS, [0] * len(PHOTOS))})
    assert proofs.proved == len(PHOTOS)
    whole = [np.full((SIDE, SIDE, 3), 114, np.uint8)]
    whole[0][0, 0] = whole[0][-1, -1, 0] = 0
    proofs = fuzzcore.verify(corpus="d", **given | {"seeds": (whole + PHOTOS, [0] * 7)})
    assert proofs.proved == len(PHOTOS)
    assert [finding.seed_index for finding in fuzzcore.open("d").findings()] == [0]


@pytest.mark.parametrize(
    ("spec", "norm", "radius"), [("sphere", "l2", 1), ("sphere", "l0", 20), ("texture", "l2", 0.5)]
)
def test_the_whole_radius_goes_into_the_image(spec, norm, radius):
    setup = make_setup(norm=norm, radius=radius, **settings())
    seeds = setup.seeds.inputs(slice(None))
    held = setup.space.hold(make_mutants(setup, mutator_for(setup, spec)), seeds)
    sizes = (held - seeds).flatten(1).norm(int(norm[1]), 1)
    assert sizes.tolist() == pytest.approx([radius] * len(seeds), rel=1e-3)


class Point(fuzzcore.Task):
    """Has the place of a bright spot as its label, which is -1000 once it has left the frame."""

    def predict(self, decoded):
        return decoded.scores

    def judge(self, trial):
        return fuzzcore.Verdict(trial.distances < 0)

    def describe(self, outcome):
        return "it fails"

    def move(self, labels, matrices):
        moved = (matrices[:, :, :2] @ labels[..., None])[..., 0] + matrices[:, :, 2]
        return moved.where(((labels >= 0) & (moved >= 0) & (moved <= 96)).all(1, True), -1000)


class SpotFinder(torch.nn.Module):
    def forward(self, images):
        weights = (images[:, 0] - images[:, 1]).clamp(min=0)
        places = torch.arange(96) + 0.5
        sums = torch.stack([weights.sum(1) @ places, weights.sum(2) @ places], 1)
        return sums / weights.sum((1, 2))[:, None].clamp(min=1e-6)


def guarded(spec, is_centred=False):
    """Return a mutator as the engine holds it, for photos that each have a red spot."""
    photos = [np.zeros((*size, 3), np.uint8) for size in SIZES]
    for number, photo in enumerate(photos):
        photo[12 + 3 * number :, 45 - 4 * number :][:4, :4, 0] = 255
    model = letterboxed(SpotFinder(), is_centred)
    model["plugin"] = [model["plugin"], offering(tasks={"point": Point})]
    setup = make_setup(seeds=photos, task="point", **model)
    return GuardedMutator(spec, "a test", mutator_for(setup, spec), setup)


def mutated(mutator, times=1):
    """Return samples with their labels, after mutating each seed so many times in a row."""
    setup, step = mutator.setup, SimpleNamespace(rng=torch.Generator().manual_seed(0))
    ids, size = torch.arange(len(SIZES)).repeat(4), mutator.component.note_size
    parents = seed_parents(setup, ids, size)
    for _ in range(times):
        inputs, _, notes, *_ = mutator.mutate(parents, step)
        parents = seed_parents(setup, ids, size)
        parents.inputs = setup.space.snap(setup.space.hold(inputs, parents.seeds))
        parents.notes = notes
    return mutator.expected(constrain(setup, parents, inputs, notes, "transform"))


@pytest.mark.parametrize("is_centred", [False, True])
@pytest.mark.parametrize("axis", ["horizontal", "vertical"])
@pytest.mark.parametrize("spec", ["reflect:axis=", "chain:of=reflect,reflect.axis="])
def test_a_mirror_image_is_that_of_the_photo_itself(spec, axis, is_centred):
    mutator = guarded(spec + axis, is_centred)
    samples = mutated(mutator)
    contents = mutator.setup.space.content(samples.seeds).tolist()
    for seed, image, (x1, y1, x2, y2) in zip(samples.seeds, samples.inputs, contents, strict=True):
        seed[:, y1:y2, x1:x2] = seed[:, y1:y2, x1:x2].flip(2 if axis == "horizontal" else 1)
        assert image.equal(seed)


CHAIN = "chain:rule=deeptest,depth=6,of=translate:scale:shear:rotate:reflect:blur"
CHAIN += ",translate=-30:30,rotate=-180:180,blur.kind=box"


@pytest.mark.parametrize(
    "spec",
    [
        "translate:low=-40,high=40",
        "scale:high=2",
        "shear",
        "rotate:low=-180,high=180",
        "reflect",
        CHAIN,
    ],
)
def test_a_spot_lands_where_its_label_says_or_is_gone_with_it(spec):
    mutator = guarded(spec)
    samples = mutated(mutator, times=3 if spec == CHAIN else 1)
    inputs, rows, notes, *_ = mutator.simplify(samples.seeds[:5], samples.notes[:5])
    parents = seed_parents(mutator.setup, samples.seed_ids[rows])
    simpler = mutator.expected(constrain(mutator.setup, parents, inputs, notes, "transform"))
    for each in (samples, simpler):
        scales = mutator.motion(each).matrices[..., :2].det().abs().prod(1)
        shares = (each.inputs[:, 0] - each.inputs[:, 1]).clamp(min=0).sum((1, 2)) / 16 / scales
        is_whole, is_listed = shares > 0.97, each.labels[:, 0] >= 0
        assert is_listed[is_whole].all()
        assert (shares[is_listed] > 0.1).all()
        found = SpotFinder()(each.inputs[is_whole])
        torch.testing.assert_close(found, each.labels[is_whole], atol=0.3, rtol=0)
