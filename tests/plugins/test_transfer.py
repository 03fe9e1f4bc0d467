"""The transfer mutators' arithmetic, against the papers' equations and against torchattacks."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.stats
import torch
import torchattacks
from torch import nn
from torch.nn.functional import cross_entropy

import fuzzcore
from fuzzcore.target.layer_discovery import ModelInfo
from fuzzcore_plugins.loaders.onnx import OnnxFile
from fuzzcore_plugins.mutators.transfer.gradients import random_resize
from fuzzcore_plugins.mutators.transfer.steps import noise
from support import LENET, digits, executor_for, mutator_for, parents_for, setup_for

EPSILON = 16 / 255
CPU = torch.device("cpu")


def network(seed=0, scale=30):
    """Smooth, so that rounding seldom turns a sign."""
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(4 * 8 * 7, 5)
    model = nn.Sequential(*layers).eval().requires_grad_(False)
    model[-1].weight *= scale / 10
    return model


LEVELS = torch.randint(256, (3, 3, 10, 9), generator=torch.Generator().manual_seed(0))
X, LABELS = LEVELS / 255, torch.tensor([4, 0, 2])


def mutants(spec, models, levels=LEVELS, labels=LABELS, batch_size=None, **ball):
    ball = {"norm": "linf", "radius": EPSILON} | ball
    setup = setup_for(levels, labels, **ball)
    targets = [executor_for(m, setup.shape, batch_size=batch_size) for m in models]
    vars(setup)["surrogates"] = tuple(ModelInfo(target, setup.seeds) for target in targets)
    functions = [target.logits for target in targets]
    step = fuzzcore.Step(
        torch.Generator().manual_seed(7), None, None, None, functions, lambda: None, None
    )
    parents = parents_for(setup, torch.arange(len(labels)))
    return mutator_for(setup, spec).mutate(parents, step).inputs


def slope(model, x, label):
    x = x[None].clone().requires_grad_()
    return torch.autograd.grad(cross_entropy(model(x), label[None]), x)[0][0]


def clipped(x, seed):
    return x.clamp(seed - EPSILON, seed + EPSILON).clamp(0, 1)


def assert_same(ours, theirs, share=0.999):
    assert ((ours - theirs).abs() < 1e-5).float().mean() >= share


def rmi_direction(gradient, x, rho, rng, radii, neighbours):
    """Equations 8 to 12, one neighbour at a time."""
    n_t = 0
    for scale in torch.linspace(0, 3, radii + 1)[1:]:
        n_tr = 0
        for _ in range(neighbours):
            g = gradient(x + scale * rho * noise(1, x.shape, rng)[0])
            n_tr = n_tr + g / g.abs().sum() / neighbours
        n_t = n_t + n_tr / n_tr.abs().sum() / radii
    return n_t


@pytest.mark.parametrize(("rho", "batch_size"), [("epsilon", None), ("epsilon", 7), ("alpha", 1)])
def test_rmi_follows_equations_8_to_13(rho, batch_size):
    model, rng, steps = network(), torch.Generator().manual_seed(7), 4
    alpha, x, momenta = EPSILON / steps, X.clone(), torch.zeros_like(X)
    reach = 1.8 * (EPSILON if rho == "epsilon" else alpha)
    for _ in range(steps):
        for row, label in enumerate(LABELS):
            n_t = rmi_direction(lambda x, y=label: slope(model, x, y), x[row], reach, rng, 6, 3)
            momenta[row] += n_t / n_t.abs().sum()
            x[row] = clipped(x[row] + alpha * momenta[row].sign(), X[row])
    spec = f"rmi:steps={steps},neighbours=3,rho={rho}"
    assert_same(mutants(spec, [model], batch_size=batch_size), x)


def test_the_noise_for_neighbours_is_uniform():
    draws = noise(200, (3, 7, 5), torch.Generator().manual_seed(0)).flatten()
    assert scipy.stats.kstest(draws, "uniform", (-1, 2)).pvalue > 0.01


def test_targeted_rmi_follows_equations_14_and_15():
    model, rng, steps, aim = network(), torch.Generator().manual_seed(7), 7, torch.tensor(1)
    length, x, total = 10 * EPSILON / steps, X.clone(), torch.zeros_like(X)
    ring = np.ones((1, 3, 3)) / 8 * (np.arange(9) != 4).reshape(3, 3)
    for _ in range(steps):
        for row in range(len(X)):
            warm = lambda x: -slope(lambda x: model(x) / 1.5, x, aim)  # noqa: E731
            step = length * rmi_direction(warm, x[row], 1.8 * EPSILON, rng, 2, 2).sign()
            total[row] += step
            cut = (total[row].abs() - EPSILON).clamp(min=0) * total[row].sign()
            spread = torch.tensor(scipy.ndimage.convolve(cut, ring, mode="constant"))
            spilt = 0.8 * length * (spread * (spread.abs() > 1e-6)).sign()
            total[row] += spilt
            x[row] = clipped(x[row] + step + spilt, X[row])
    spec = f"rmi:steps={steps},radii=2,neighbours=2,target=1,amplification=10"
    assert_same(mutants(spec, [model]), x, 0.99)


def test_vmi_follows_its_paper():
    model, rng, steps = network(), torch.Generator().manual_seed(7), 3
    x, momenta, variances = X.clone(), torch.zeros_like(X), torch.zeros_like(X)
    for _ in range(steps):
        for row, label in enumerate(LABELS):
            own = slope(model, x[row], label)
            momenta[row] += (own + variances[row]) / (own + variances[row]).abs().sum()
            near = x[row] + 1.5 * EPSILON * noise(4, X.shape[1:], rng)
            variances[row] = torch.stack([slope(model, n, label) for n in near]).mean(0) - own
            x[row] = clipped(x[row] + EPSILON / steps * momenta[row].sign(), X[row])
    assert_same(mutants("vmi:steps=3,neighbours=4", [model]), x)


@pytest.mark.parametrize(
    ("spec", "name", "options"),
    [
        ("fgsm", "FGSM", {}),
        ("bim", "BIM", {"alpha": EPSILON / 10}),
        ("mi", "MIFGSM", {"alpha": EPSILON / 10}),
        ("mi:momentum=0.5", "MIFGSM", {"alpha": EPSILON / 10, "decay": 0.5}),
        ("ni", "NIFGSM", {"alpha": EPSILON / 10}),
        ("ni:smi=5", "SINIFGSM", {"alpha": EPSILON / 10}),
        (
            "mi:tmi=7",
            "TIFGSM",
            {"alpha": EPSILON / 10, "decay": 1, "len_kernel": 7, "diversity_prob": 0},
        ),
    ],
)
def test_a_method_agrees_with_torchattacks(spec, name, options):
    model = network()
    attack = getattr(torchattacks, name)(model, eps=EPSILON, **options)
    if name == "TIFGSM":
        attack.input_diversity = lambda x: x  # it takes square images only
    assert_same(mutants(spec, [model]), attack(X, LABELS))


def test_mi_agrees_with_torchattacks_on_a_trained_network():
    model, (x, y) = OnnxFile().load(str(LENET)).module.requires_grad_(False), digits()
    levels, labels = torch.tensor(x[:40, None]), torch.tensor(y[:40]).long()
    theirs = torchattacks.MIFGSM(model, EPSILON, EPSILON / 10)(levels / 255, labels)
    assert_same(mutants("mi", [model], levels, labels), theirs, 0.99)


def test_least_likely_agrees_with_torchattacks():
    model = network()
    attack = torchattacks.BIM(model, EPSILON, EPSILON / 10)
    attack.set_mode_targeted_by_label(quiet=True)
    aims = model(X).argmin(1)
    levels, labels = LEVELS, torch.where(aims == 4, 3, 4)
    assert_same(mutants("least-likely", [model], levels, labels), attack(X, aims))


def test_ensembles_fuse_logits_or_normalised_gradients():
    one, loud = network(1), network(2, scale=300)
    fused = torchattacks.FGSM(nn.Sequential(Mean(one, loud)), EPSILON)(X, LABELS)
    assert_same(mutants("fgsm", [one, loud]), fused)
    each = [[slope(m, x, y) for m in (one, loud)] for x, y in zip(X, LABELS, strict=True)]
    signs = torch.stack([sum(g / g.abs().sum() for g in pair).sign() for pair in each])
    assert_same(mutants("fgsm:ensemble=gradients", [one, loud]), clipped(X + EPSILON * signs, X))


class Mean(nn.Module):
    def __init__(self, *models):
        super().__init__()
        self.models = nn.ModuleList(models)

    def forward(self, x):
        return sum(model(x) for model in self.models) / len(self.models)


def test_dmi_shrinks_some_images_by_up_to_a_tenth():
    kept = random_resize(torch.ones(2000, 1, 60, 60), 0.7, torch.Generator().manual_seed(0))
    areas = kept.mean((1, 2, 3))
    assert (areas < 0.9999).float().mean() == pytest.approx(0.7, abs=0.03)
    assert areas.min() == pytest.approx((299 / 330) ** 2, abs=0.01)
    assert kept[:, 0, 0, 30].mean() == pytest.approx(kept[:, 0, -1, 30].mean().item(), abs=0.05)


def test_a_saturated_surrogate_still_gives_a_direction():
    model = network(scale=1e5)
    labels = model(X).argmax(1)
    assert not slope(model, X[0], labels[0]).any()
    levels, labels = torch.cat([LEVELS, LEVELS[:1]]), torch.cat([labels, LABELS[:1]])
    assert (mutants("fgsm", [model], levels, labels)[:3] != X).float().mean() > 0.9


@pytest.mark.parametrize(("norm", "radius"), [("l2", 1), ("l1", 8), ("l0", 12)])
def test_other_norms_raise_the_loss_within_their_ball(norm, radius):
    model = network()
    found = mutants("rmi:neighbours=2", [model], norm=norm, radius=radius)
    order = {"l2": 2, "l1": 1, "l0": 0}[norm]
    assert ((found - X).flatten(1).norm(order, 1) <= radius * 1.01).all()
    before, after = (cross_entropy(model(x), LABELS, reduction="none") for x in (X, found))
    assert (after > before + 0.5).all()


def test_neighbours_go_through_in_bounded_batches():
    model, sizes = network(), []
    model.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    mutants("rmi:steps=1,neighbours=100", [model], batch_size=64)
    assert sum(sizes) == 3 * 600
    assert 60 <= min(sizes) <= max(sizes) <= 64
