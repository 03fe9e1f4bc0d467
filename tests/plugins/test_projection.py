"""A run says so if the ball undoes a mutator's work, but not for noise or gradient steps."""

import numpy as np
import pytest
import torch
from skimage import data
from torch.nn import functional

import fuzzcore
from support import LENET, assert_real, digits, offering, write

RANDOM = np.random.default_rng(0)
PHOTO = data.astronaut()[::4, ::4]
IMAGES = {
    "digits": digits()[0][::50],
    "photos": np.stack([PHOTO[y : y + 32, x : x + 32] for y in (0, 40, 80) for x in (0, 40, 80)]),
}
TABLE = RANDOM.random((20, 6), np.float32)


def normal(x, rng):
    return torch.randn(x.shape, generator=rng)


def uniform(x, rng):
    return torch.rand(x.shape, generator=rng)


def smooth_noise(x, rng):
    return x + 0.2 * functional.interpolate(
        normal(x[..., :8, :8], rng), x.shape[2:], mode="bilinear"
    )


def square(x, rng):
    x[..., 8:20, 8:20] = 1
    return x


def turn(x, rng):
    matrices = torch.tensor([[0.94, -0.34, 0], [0.34, 0.94, 0]]).expand(len(x), 2, 3)
    grid = functional.affine_grid(matrices, x.shape, align_corners=False)
    return functional.grid_sample(x, grid, padding_mode="border", align_corners=False)


def one_feature(x, rng):
    columns = torch.randint(x.shape[1], (len(x), 1), generator=rng)
    return x.scatter_add(1, columns, normal(columns, rng))


IMAGE_CHANGES = {
    "roll": lambda x, rng: x.roll(3, 3),
    "mirror": lambda x, rng: x.flip(3),
    "turn": turn,
    "invert": lambda x, rng: 1 - x,
    "brighten": lambda x, rng: x + 0.2 + 0.2 * uniform(x[:, :1, :1, :1], rng),
    "darken": lambda x, rng: x * 0.3,
    "blur": lambda x, rng: functional.avg_pool2d(x, 7, 1, 3),
    "square": square,
}
NOISE = {
    "normal": lambda x, rng: x + normal(x, rng),
    "clipped": lambda x, rng: (x + 0.3 * normal(x, rng)).clamp(0, 1),
    "signs": lambda x, rng: x + 0.5 * normal(x, rng).sign(),
    "fresh": uniform,
    "salt and pepper": lambda x, rng: x.where(uniform(x, rng) > 0.3, uniform(x, rng).round()),
}
TABLE_CHANGES = {
    "swap": lambda x, rng: x[:, [1, 0, 2, 3, 4, 5]],
    "triple": lambda x, rng: x * 3,
    "reflect": lambda x, rng: 1 - x,
}


def warnings_of(change, seeds, caplog, members=None, **settings):
    def mutate(self, parents, step):
        return change(parents.inputs, step.rng)

    mine = type("Mine", (fuzzcore.Mutator,), {"mutate": mutate} | (members or {}))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(seeds[0].size, 3))
    usual = {"mutator": "mine", "samples": 200, "rng": 1, "task": "classification", "force": True}
    fuzzcore.run(
        model, seeds, corpus="c", plugin=offering(mutators={"mine": mine}), **usual | settings
    )
    return [record.message for record in caplog.records if "pulled back" in record.message]


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("images", IMAGES)
@pytest.mark.parametrize("name", IMAGE_CHANGES)
def test_a_change_of_an_image_that_is_undone_gets_one_warning(name, images, norm, caplog):
    radius = {"l2": 0.8, "linf": 0.03}[norm]
    (warning,) = warnings_of(IMAGE_CHANGES[name], IMAGES[images], caplog, norm=norm, radius=radius)
    assert all(part in warning for part in ("'mine'", 'region = "transform"', "--radius"))


@pytest.mark.parametrize("name", TABLE_CHANGES)
def test_a_change_of_a_table_that_is_undone_gets_one_warning(name, caplog):
    assert len(warnings_of(TABLE_CHANGES[name], TABLE, caplog, radius=0.05)) == 1


@pytest.mark.parametrize("seeds", [*IMAGES, "table"])
@pytest.mark.parametrize("name", NOISE)
def test_large_noise_gets_no_warning(name, seeds, caplog):
    assert not warnings_of(NOISE[name], IMAGES.get(seeds, TABLE), caplog, radius=0.1)


@pytest.mark.parametrize(
    ("change", "seeds"),
    [
        (smooth_noise, IMAGES["digits"]),
        (smooth_noise, IMAGES["photos"]),
        (one_feature, TABLE),
        (lambda x, rng: smooth_noise(x, rng).clamp(0, 1), IMAGES["digits"]),
    ],
)
def test_smooth_or_sparse_noise_gets_no_warning(change, seeds, caplog):
    assert not warnings_of(change, seeds, caplog, radius=0.05)


@pytest.mark.parametrize(
    ("members", "settings"),
    [({"region": "transform"}, {}), ({"additive": True}, {}), ({}, {"radius": 20})],
)
def test_each_cure_ends_the_warning(members, settings, caplog):
    assert not warnings_of(IMAGE_CHANGES["roll"], IMAGES["digits"], caplog, members, **settings)


def test_a_budget_of_two_samples_is_enough(caplog):
    assert warnings_of(IMAGE_CHANGES["roll"], IMAGES["digits"], caplog, samples=2)


def test_a_large_gradient_step_gets_no_warning(caplog):
    def mutate(self, parents, step):
        _, gradient = step.gradient(parents.inputs, lambda logits, rows: logits[:, 0])
        return parents.inputs + gradient.sign()

    assert not warnings_of(None, TABLE, caplog, {"mutate": mutate, "queries": 1}, radius=0.05)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_command_warns_once_and_still_keeps_to_the_ball(workers, cli):
    plugin = """
        import fuzzcore

        class Roll(fuzzcore.Mutator):
            def mutate(self, parents, step):
                return parents.inputs.roll(5, 3)

        @fuzzcore.hookimpl
        def fuzzcore_mutators():
            return {"roll": Roll}
    """
    np.savez("seeds.npz", x=IMAGES["digits"])
    flags = "--plugin", write("p.py", plugin), "--mutator", "roll", "--mutator", "splice"
    limits = "--radius", 4, "--samples", 2000, "--workers", workers, "--rng", 1
    result = cli("run", LENET, "seeds.npz", "-o", "c", *flags, *limits)
    assert result.err.count("most mutants of") == result.err.count("most mutants of 'roll'") == 1
    assert_real("c")
