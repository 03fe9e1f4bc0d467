"""`matrices` says where a transformation really moves an image's content."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

import fuzzcore
from support import mutator_for, setup_for

ROWS = 24
#: Torch warps images of the first two shapes, and OpenCV those of the third.
SHAPES = [(1, 50, 72), (3, 72, 50), (1, 64, 100)]
WARPS = ["translate", "scale", "shear", "rotate:low=-170,high=170"]
MIRRORS = ["reflect:low=0", "reflect:low=0,axis=vertical"]
NEAREST = [
    "scale:sampling=nearest,low=1,high=2",
    "shear:sampling=nearest,low=-1,high=1",
    "rotate:sampling=nearest,low=0,high=45",
]
#: A kernel of even size shifts the image by half a pixel.
FILTERS = ["blur:high=6", "erode:high=4", "dilate:high=4"]
CHAIN = "chain:rule=deeptest,depth=6,of=translate:scale:shear:rotate:reflect:contrast:blur"
CHAIN += ",contrast=0.7:1"


def blobs(shape):
    """Return a setup whose seeds each have one round blob, at different places off the centre."""
    _, height, width = shape
    offsets = np.random.default_rng(0).uniform(-6, 6, (2, ROWS, 1, 1, 1))
    y, x = np.mgrid[:height, :width]
    squares = (x - width / 2 - offsets[0]) ** 2 + (y - height / 2 - offsets[1]) ** 2
    levels = np.broadcast_to(255 * np.exp(-squares / 18), (ROWS, *shape))
    return setup_for(levels.round(), [1] * ROWS)


def centroids(images):
    """Return `[rows, 2]`: each image's centre of brightness. Pixel 0 spans 0 to 1."""
    weights = images.sum(1) / images.sum((1, 2, 3))[:, None, None]
    x = weights.sum(1) @ (torch.arange(images.shape[3]) + 0.5)
    y = weights.sum(2) @ (torch.arange(images.shape[2]) + 0.5)
    return torch.stack([x, y], 1)


def assert_blobs_land_as_predicted(mutator, seeds, mutants, notes, pixels=0.05):
    matrices = mutator.matrices(notes)
    if matrices.ndim == 4:  # A chain gives a matrix for each move.
        steps, matrices = matrices.unbind(1), torch.eye(3).repeat(len(notes), 1, 1)
        for step in steps:
            matrices[:, :2] = step @ matrices
        matrices = matrices[:, :2]
    assert (matrices.shape, matrices.dtype) == ((len(notes), 2, 3), torch.float32)
    points = torch.nn.functional.pad(centroids(seeds), (0, 1), value=1)
    predicted = (matrices @ points[:, :, None]).squeeze(2)
    torch.testing.assert_close(centroids(mutants), predicted, atol=pixels, rtol=0)
    assert (predicted - points[:, :2]).abs().max() > 2 * pixels


def mutate(mutator, seeds, times=1):
    """Return the mutants and their notes, after mutating each seed so many times in a row."""
    step = SimpleNamespace(rng=torch.Generator().manual_seed(0))
    images, notes = seeds.clone(), torch.zeros(len(seeds), mutator.note_size)
    for _ in range(times):
        members = {"inputs": images, "notes": notes, "seeds": seeds, "__len__": lambda _: ROWS}
        mutants = mutator.mutate(type("Parents", (), members)(), step)
        images, notes = mutants.inputs, mutants.notes
    return images, notes


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("spec", [*WARPS, *MIRRORS, *FILTERS, CHAIN])
def test_a_blob_lands_where_the_matrix_says_in_mutants_and_their_simpler_variants(spec, shape):
    setup = blobs(shape)
    mutator, seeds = mutator_for(setup, spec), setup.seeds.inputs(slice(None))
    images, notes = mutate(mutator, seeds, times=3 if spec == CHAIN else 1)
    assert_blobs_land_as_predicted(mutator, seeds, images, notes)
    simpler = mutator.simplify(seeds, notes)
    assert_blobs_land_as_predicted(mutator, seeds[simpler.parents], simpler.inputs, simpler.notes)
    assert mutator.matrices(notes[:0]).shape == ((0, 1, 2, 3) if spec == CHAIN else (0, 2, 3))


@pytest.mark.parametrize("spec", [*WARPS, *MIRRORS, *NEAREST, *FILTERS])
def test_a_blob_lands_where_the_matrix_says_in_the_cases_of_a_sweep(spec):
    setup = blobs(SHAPES[0])
    mutator, seed = mutator_for(setup, spec), setup.seeds.inputs(slice(1))
    cases = mutator.critical(seed[0])
    cases = cases[:: max(1, len(cases) // ROWS)]
    notes = cases if cases.ndim == 2 else torch.nn.functional.pad(cases[:, None], (0, 2))
    seeds = seed.repeat(len(notes), 1, 1, 1)
    # Nearest-neighbour sampling moves each pixel to within half a pixel of its exact place.
    pixels = 0.5 if spec in NEAREST else 0.05
    assert_blobs_land_as_predicted(mutator, seeds, mutator.apply(seeds, notes), notes, pixels)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("spec", [*WARPS, *MIRRORS])
def test_opencv_makes_the_same_image_from_the_matrix(spec, shape):
    setup = setup_for(np.random.default_rng(0).integers(0, 256, (ROWS, *shape)), [1] * ROWS)
    mutator, seeds = mutator_for(setup, spec), setup.seeds.inputs(slice(None))
    images, notes = mutate(mutator, seeds)
    for seed, image, matrix in zip(seeds, images, mutator.matrices(notes).double(), strict=True):
        # OpenCV puts the centre of the first pixel at 0, and not at 0.5.
        matrix[:, 2] += matrix[:, :2].sum(1) / 2 - 0.5
        theirs = cv2.warpAffine(seed[0].numpy(), matrix.numpy(), shape[:0:-1])
        np.testing.assert_allclose(image[0], theirs, atol=1 / 255)


@pytest.mark.parametrize(
    "spec",
    [
        "contrast",
        "blur:kind=gaussian,high=7",
        "median:high=5",
        "motion:high=9",
        "chain:rule=deeptest,of=contrast:motion",
    ],
)
def test_a_transformation_without_matrices_leaves_a_blob_in_place(spec):
    setup = blobs(SHAPES[0])
    mutator, seeds = mutator_for(setup, spec), setup.seeds.inputs(slice(None))
    images, notes = mutate(mutator, seeds)
    assert mutator.matrices(notes) is None
    torch.testing.assert_close(centroids(images), centroids(seeds), atol=0.05, rtol=0)


class Undeclared(fuzzcore.Transformation):
    """Moves pixels without saying where."""

    def apply(self, images, parameters):
        return images.roll(1, 3)


def test_a_chain_suits_any_task_only_if_all_of_its_links_do(monkeypatch):
    setup = blobs(SHAPES[0])
    chain = mutator_for(setup, "chain")
    assert chain.any_task
    assert mutator_for(setup, "chain:of=reflect:rotate,rotate.border=edge").any_task
    # A mirrored border shows objects twice.
    assert not mutator_for(setup, "chain:of=reflect:rotate,rotate.border=mirror").any_task
    monkeypatch.setattr(fuzzcore.Setup, "mutator", lambda setup, spec: Undeclared(setup, 0, 1))
    assert not type(chain)(setup, of=["undeclared"]).any_task


@pytest.mark.parametrize("spec", ["reflect:swap=0:1", "reflect:negate=false", "deepxplore", "mi"])
def test_a_mutator_for_the_built_in_tasks_refuses_another_task(spec, monkeypatch):
    setup = blobs(SHAPES[0])
    monkeypatch.setattr(fuzzcore.Setup, "task", "detection")
    monkeypatch.setattr(setup.task_plugin, "suits_every_component", False)
    monkeypatch.setattr(fuzzcore.Setup, "require_surrogates", lambda setup: None)
    with pytest.raises(fuzzcore.Unavailable, match="regression, and the task is detection"):
        mutator_for(setup, spec)


def test_reflect_leaves_the_labels_of_another_task_to_that_task(monkeypatch):
    setup = blobs(SHAPES[0])
    monkeypatch.setattr(fuzzcore.Setup, "task", "detection")
    boxes = torch.rand(ROWS, 3, 4)
    assert torch.equal(
        mutator_for(setup, "reflect").expect(boxes.clone(), torch.ones(ROWS, 3)), boxes
    )
