"""Each criterion on random networks: against its literal formula, and against dnn-tip."""

import itertools
from dataclasses import replace
from functools import partial

import literal
import numpy as np
import pytest
import torch
from dnn_tip import neuron_coverage as tip
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fuzzcore
from fuzzcore.engine.coverage import seed_trials
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.target.layer_discovery import ModelInfo
from fuzzcore_plugins import fuzzcore_trackers
from support import executor_for, setup_for

ROWS, PROFILE_ROWS = 30, 12
quick = settings(max_examples=12, deadline=None, derandomize=True, database=None)
cuts = st.lists(st.integers(1, ROWS - 1), max_size=4, unique=True).map(sorted)


class World:
    """A random network with a convolution or two, and random inputs that went through it."""

    def __init__(self, seed):
        random = np.random.default_rng(seed)
        torch.manual_seed(seed)
        widths = random.integers(2, 6, 4).tolist()
        kinds = [partial(nn.ReLU, inplace=True), nn.Tanh, nn.LeakyReLU]
        act = kinds[seed % 3]
        self.net = nn.Sequential(
            *(nn.Conv2d(2, widths[0], 3), act(), nn.Conv2d(widths[0], widths[1], 2), act()),
            *(nn.Flatten(), nn.Linear(4 * widths[1], widths[2]), act()),
            nn.Linear(widths[2], widths[3]),
        )
        for layer in self.net[0], self.net[2], self.net[5], self.net[7]:
            nn.init.normal_(layer.weight, std=0.5)
            layer.weight.data -= layer.weight.mean()
        self.parents, self.profile = (
            random.integers(0, 256, (rows, 2, 5, 5)) for rows in (ROWS, PROFILE_ROWS)
        )
        noise = random.normal(0, 1, self.parents.shape) * random.uniform(1, 60, (ROWS, 1, 1, 1))
        self.inputs = (self.parents + noise).clip(0, 255).round()
        self.target = executor_for(self.net, (2, 5, 5))
        self.target.use_channels_last(seed % 2 == 0)
        plain = setup_for(self.inputs, np.zeros(ROWS, int))
        scores = self.target.run(plain.seeds.inputs(slice(None))).scores
        model_info = ModelInfo(self.target, replace(plain.seeds, scores=scores))
        self.setup = replace(plain, outputs=widths[3], _model=model_info)
        self.neurons = sum(widths)
        self.pairs = sum(a * b for a, b in itertools.pairwise(widths))
        assert self.setup.layers

    def trial(self, levels):
        seeds = Seeds(torch.as_tensor(levels, dtype=torch.uint8), torch.zeros(len(levels)).long())
        (trial,) = seed_trials(self.target, seeds, ["values", "scaled_values", "pre_activations"])
        return trial

    def by_hand(self, levels):
        """Run the layers one by one, without hooks. Return the inputs in `literal`'s form."""
        x, layers = torch.tensor(levels).float() / 255, []
        with torch.no_grad():
            for number, layer in enumerate(self.net):
                before, x = x, layer(x.clone())
                if number in (1, 3, 6, 7):
                    layers.append(((x if number == 7 else before).double(), x.double()))
        return [[(a[row].numpy(), b[row].numpy()) for a, b in layers] for row in range(len(x))]

    def tracker(self, name, **options):
        tracker = fuzzcore_trackers()[name](self.setup, **options)
        tracker.profile(self.trial(self.profile))
        return tracker

    def show(self, tracker, cuts=(), start=0, end=ROWS):
        """The gains of these rows, in batches that end at `cuts`."""
        whole, parents, gains = self.trial(self.inputs), self.trial(self.parents), []
        for part in itertools.starmap(slice, itertools.pairwise([start, *cuts, end])):
            result = tracker.update(replace(whole.take(part), parent=parents.take(part)))
            gains += getattr(result, "gains", result).tolist()
        return gains

    def literally(self, name, **options):
        """The goals that each row reaches, and how many there are."""
        inputs = self.by_hand(self.inputs)
        ranged = partial(literal.against_ranges, inputs, self.by_hand(self.profile))
        if name in ("ss", "sv", "ds", "dv"):
            return literal.pairs(self.by_hand(self.parents), inputs, name, **options), self.pairs
        if name == "kmnc":
            return ranged(partial(literal.sections, **options)), options["k"] * self.neurons
        if name == "nbc":
            return ranged(literal.corners), 2 * self.neurons
        if name == "snac":
            return ranged(literal.upper_corner), self.neurons
        total = None if name == "nearest" else self.neurons
        return getattr(literal, name)(inputs, **options), total


CRITERIA = [
    ("nc", {"threshold": 0.2, "scale": "layer"}),
    ("nc", {"threshold": 0.75, "scale": "layer"}),
    ("nc", {"threshold": 0, "scale": "none"}),
    ("kmnc", {"k": 7}),
    ("nbc", {}),
    ("snac", {}),
    ("tknc", {"k": 1}),
    ("tknc", {"k": 3}),
    ("ss", {}),
    ("ss", {"tolerance": 1}),
    ("sv", {}),
    ("ds", {}),
    ("dv", {}),
    ("nearest", {"distance": 0.1}),
]
each_criterion = pytest.mark.parametrize(("name", "options"), CRITERIA)


@each_criterion
def test_a_criterion_equals_its_formula_however_the_batches_are_cut(name, options):
    totals = []

    @quick
    @given(st.integers(0, 10**6), cuts)
    def check(seed, cuts):
        world = World(seed)
        reached, total = world.literally(name, **options)
        expected, tracker = literal.gains(reached), world.tracker(name, **options)
        assert world.show(tracker, cuts) == expected
        assert tracker.coverage() == (sum(expected), total)
        if total:
            assert (
                tuple(map(sum, zip(*tracker.by_layer().values(), strict=True)))
                == tracker.coverage()
            )
        totals.append((sum(expected), total))

    check()
    assert any(0 < covered != total for covered, total in totals)


@quick
@given(st.integers(0, 10**6), st.sampled_from([2, 5, 30]))
def test_nlc_equals_its_formula(seed, group):
    world = World(seed)
    tracker = world.tracker("nlc", group=group)
    assert max(world.show(tracker)) > 0
    expected = literal.nlc(world.by_hand(world.inputs), group)
    assert tracker.coverage() == (pytest.approx(expected, rel=1e-4), None)


@pytest.mark.parametrize("name", ["ss", "dv"])
@quick
@given(seed=st.integers(0, 10**6))
def test_pairs_can_be_limited_to_the_strongest_weights(name, seed):
    world, wanted = World(seed), set()
    for number, (before, after) in enumerate([(0, 2), (2, 5), (5, 7)]):
        conditions = len(world.net[before].weight)
        for j, weights in enumerate(world.net[after].weight.detach().numpy()):
            strengths = np.abs(weights).reshape(conditions, -1).sum(1)
            wanted |= {(number, i, j) for i in np.argsort(-strengths)[:2]}
    expected = literal.gains(goals & wanted for goals in world.literally(name)[0])
    tracker = world.tracker(name, strongest=2)
    assert world.show(tracker) == expected
    assert tracker.coverage() == (sum(expected), len(wanted))


@quick
@given(st.integers(0, 10**6), cuts, st.integers(1, 4))
def test_margin_keeps_the_best_row_for_each_seed_and_near_class(seed, cuts, near):
    random, seeds, classes = np.random.default_rng(seed), 3, 5
    setup = setup_for(np.zeros((seeds, 4)), [0, 1, 2], radius=2, outputs=classes)
    ids = np.concatenate([np.arange(seeds), random.integers(0, seeds, ROWS)])
    logits = random.normal(0, 1, (len(ids), classes)).astype(np.float32)
    logits[np.arange(len(ids)), ids] += np.where(np.arange(len(ids)) < seeds, 9, 2)
    distances = np.concatenate([np.zeros(seeds), random.uniform(0.5, 2, ROWS)]).astype(np.float32)
    predicted, tensor = logits.argmax(1), torch.from_numpy
    scores, failed = tensor(logits), tensor(predicted != ids)
    samples = torch.zeros(len(ids), 4), tensor(ids), tensor(distances), setup.seeds
    trial = fuzzcore.Trial(*samples, scores, tensor(predicted), scores, failed=failed)
    trial = replace(trial, abstained=failed & False, goals=torch.full_like(failed, -1, dtype=int))
    tracker, entries = fuzzcore_trackers()["margin"](setup, near=near), {}
    for start, end in itertools.pairwise([0, seeds, *(seeds + cut for cut in cuts), len(ids)]):
        cells = tracker.update(trial.take(slice(start, end)))
        entries |= zip(cells.cells.tolist(), (start + cells.rows).tolist(), strict=True)
    reached = [set(predicted[(ids == s) & (predicted != s)]) for s in range(seeds)]
    assert tracker.coverage() == (sum(min(near, len(r)) for r in reached), seeds * near)
    even, odd = (fuzzcore_trackers()["margin"](setup, near=near) for _ in range(2))
    for start, half in enumerate((even, odd)):
        half.update(trial.take(slice(seeds)))
        half.update(trial.take(slice(seeds + start, None, 2)))
    even.merge(odd.state_dict()), odd.merge(even.state_dict())
    assert even.coverage() == odd.coverage() == tracker.coverage()
    for s in range(seeds):
        for goal in set(np.argsort(-logits[s])[1 : near + 1]) - reached[s]:
            margins = logits[:, goal] - np.delete(logits, goal, 1).max(1)
            if near == classes - 1:  # or another class may have taken its place
                assert entries[s * classes + goal] == np.where(ids == s, margins, -np.inf).argmax()


@pytest.mark.parametrize(("name", "options"), [*CRITERIA, ("nlc", {"group": 5})])
def test_a_tracker_resumes_from_its_state(name, options):
    world = World(3)
    whole, resumed = (
        world.tracker(name, **options),
        fuzzcore_trackers()[name](world.setup, **options),
    )
    world.show(whole, end=10)
    resumed.load_state_dict(whole.state_dict())
    assert resumed.coverage() == whole.coverage()
    assert world.show(resumed, start=10) == world.show(whole, start=10)
    assert resumed.coverage() == whole.coverage()


@each_criterion
def test_merged_coverage_is_the_union(name, options):
    world = World(4)
    first, second, whole = (world.tracker(name, **options) for _ in range(3))
    world.show(first, end=15), world.show(second, start=15), world.show(whole)
    parts = first.coverage().covered, second.coverage().covered
    for _ in range(2):
        first.merge(second.state_dict())
        if name == "nearest":  # which points stand for the rest depends on their order
            assert max(parts) <= first.coverage().covered < sum(parts)
        else:
            assert first.coverage() == whole.coverage()


def test_coverage_that_cannot_be_merged_is_refused():
    world = World(0)
    with pytest.raises(fuzzcore.InputError, match="cannot be merged"):
        world.tracker("nlc").merge(world.tracker("nlc").state_dict())
    with pytest.raises(fuzzcore.InputError, match="does not fit"):
        world.tracker("kmnc", k=3).merge(world.tracker("kmnc", k=4).state_dict())
    other = world.tracker("nbc")
    other.profile(world.trial(world.inputs))
    with pytest.raises(fuzzcore.InputError, match="--profile"):
        world.tracker("nbc").merge(other.state_dict())


@pytest.mark.parametrize("name", [name for name in fuzzcore_trackers() if name != "margin"])
def test_nan_covers_nothing(name):
    world = World(1)
    tracker = world.tracker(name)
    world.net[0].bias.data[:] = torch.nan
    assert not any(world.show(tracker))
    assert tracker.coverage().covered == 0


@pytest.mark.parametrize("seed", [1, 2, 4, 5])
def test_five_criteria_agree_with_dnn_tip(seed):
    """These networks have no ReLU, since dnn-tip differs on a value at the end of a range."""
    world = World(seed)

    def layers(levels):
        rows = world.by_hand(levels)
        return [np.array([[n.mean() for n in row[i][1]] for row in rows]) for i in range(4)]

    lows, highs = ([end(layer, 0) for layer in layers(world.profile)] for end in (np.min, np.max))
    peers = {
        "nc:threshold=0.1,scale=none": tip.NAC(0.1),
        "kmnc:k=10": tip.KMNC(lows, highs, 10),
        "nbc": tip.NBC(lows, highs, lows, 0),
        "snac": tip.SNAC(highs, highs, 0),
        "tknc:k=1": tip.TKNC(1),
    }
    inputs, profile = (x.astype(np.uint8) for x in (world.inputs, world.profile))
    ours = fuzzcore.coverage(world.net, inputs, profile=profile, coverage=list(peers), batch_size=7)
    for spec, peer in peers.items():
        covered = peer(layers(world.inputs))[1].any(0)
        assert ours.coverage[spec.partition(":")[0]] == {
            "covered": covered.sum(),
            "total": covered.size,
        }
