"""What is checked before a campaign begins."""

from pathlib import Path

import numpy as np
import pytest
import torch

import fuzzcore
from support import LENET, Around, digits

X, Y = (part[:100] for part in digits())


def run(model=LENET, seeds=(X, Y), **settings):
    return fuzzcore.run(model, seeds, corpus="c", **{"samples": 1, "rng": 1} | settings)


def blinded(x):
    """Blank, where the top row is not dark."""
    return torch.where(x[..., :1, :].amax((1, 2, 3), True) > 0.1, torch.zeros_like(x), x)


def normalising(mean, std):
    """Trained, as it were, on (x - mean) / std."""
    return Around(before=lambda x: x * std + mean)


@pytest.mark.parametrize(
    ("model", "labels", "settings", "phrase"),
    [
        (
            Around,
            np.random.default_rng(0).permutation(Y),
            {},
            r"only \d+\.\d% of the 100 seeds right \(chance is 10",
        ),
        (Around, Y + 1, {}, "start at 1. Pass --classes 1..10"),
        (Around, np.where(Y < 9, Y + 1, 9), {}, "start at 1"),
        (Around, np.where(Y < 5, (Y + 1) % 5, Y), {}, "another order.*sees 0 as 4"),
        (lambda: normalising(0, 1 / 255), Y, {}, "take 0..255. Pass --mean 0 --std 1/255"),
        (Around, Y, {"mean": 5, "std": 5}, "normalised twice"),
        (lambda: normalising(0.1307, 0.3081), Y, {"mean": 33.3, "std": 78.6}, "Pass --mean 0.130"),
    ],
)
def test_wrong_wiring_is_refused_with_its_cure(model, labels, settings, phrase):
    with pytest.raises(fuzzcore.InputError, match=f"(?s){phrase}"):
        run(model(), (X, labels), **settings)
    assert not Path("c").exists()


def test_the_cures_work(caplog):
    assert run(seeds=(X, Y + 1), classes="1..10").seeds > 95
    assert not caplog.text


def test_a_missing_normalisation_is_found(data):
    folder = data / "cifar10"
    with pytest.raises(fuzzcore.InputError, match=r"Pass --mean 0\.485,0\.456,0\.406 --std"):
        run(folder / "models/deephunter_resnet20.onnx", folder / "test1000.npz", max_seeds=60)


def test_force_turns_the_refusal_into_a_warning(caplog):
    run(seeds=(X, np.random.default_rng(0).permutation(Y)), force=True)
    assert "may mean little" in caplog.text


def test_always_the_commoner_class_is_chance_too():
    model = Around(after=lambda y: torch.tensor([1.0, 0]).expand(len(y), 2))
    with pytest.raises(fuzzcore.InputError, match=r"80\.0% of the 100 seeds right \(chance is 80"):
        run(model, (X, Y > 7))


def test_seeds_of_one_class_are_no_sign_of_chance(caplog):
    x, y = digits()
    assert run(seeds=(x[y == 3], y[y == 3])).seeds > 90
    assert not caplog.text


@pytest.mark.parametrize(
    ("after", "phrase"),
    [
        (lambda y: y + torch.randn_like(y) / 10, "from one call to the next"),
        (lambda y: y - y.mean(0) / 10, "with the other rows of its batch"),
    ],
)
def test_unsteady_answers(caplog, after, phrase):
    run(Around(after=after))
    assert phrase in caplog.text


def test_a_random_models_flukes_are_not_stored():
    torch.manual_seed(0)
    fluky = Around(after=lambda y: y + torch.randn_like(y) / 10 + 99 * (torch.rand_like(y) < 0.02))
    summary = run(fluky, preset="mul2", radius=0.5, samples=5000)
    assert summary.failures > 500
    assert summary.findings <= 1


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"radius": 1, "norm": "linf"}, "100% of random mutants are also within it"),
        ({"radius": 4, "model": Around(before=blinded)}, "of random mutants fail"),
        ({"radius": 0.02}, "100% of random mutants round back"),
    ],
)
def test_a_radius_that_leaves_nothing_to_learn(caplog, settings, phrase):
    is_kept = Around()(torch.zeros(1, 1, 28, 28)).argmax().item() != Y
    run(seeds=(X[is_kept], Y[is_kept]), **settings)
    assert phrase in caplog.text


@pytest.mark.parametrize(
    "settings", [{}, {"radius": 4}, {"radius": 0.1, "norm": "linf"}, {"norm": "l0"}, {"norm": "l1"}]
)
def test_a_sound_campaign_gets_no_warning(caplog, settings):
    run(**settings)
    assert not caplog.text
