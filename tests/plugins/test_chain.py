"""The mutator `chain`, and the parts of the mutator contract that it relies on."""

import re
import signal
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fuzzcore
from fuzzcore_plugins.schedulers.baselines import Stack
from support import (
    LENET,
    SEEDS,
    counts_of,
    digits,
    distances_in_levels,
    findings_of,
    mutator_for,
    offering,
    onnx_scores,
    setup_for,
)

MOVES = ("translate", "scale", "shear", "rotate")


class Recorder(fuzzcore.Tracker):
    """Records every trial, and gives each row a gain so that chains grow as long as they can."""

    def __init__(self, seen):
        self.seen = seen

    def update(self, trial):
        if trial.distances.any():
            self.seen.append(trial)
        return torch.ones(len(trial))

    def coverage(self):
        return fuzzcore.Coverage(0, None)


def chain_samples(corpus, spec, levels, rng):
    """Run a campaign, and return each sample's described steps, its seed and its input."""
    seen = []
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(levels[0].size, 2))
    plugin = offering(trackers={"all": lambda setup: Recorder(seen)})
    chosen = {"mutator": spec, "coverage": "all", "scheduler": "recent:newest=50", "queue_size": 50}
    fuzzcore.run(model, levels, corpus=corpus, plugin=plugin, samples=1200, rng=rng, **chosen)
    chain = mutator_for(setup_for(levels, [1] * len(levels)), spec)
    return [
        (chain.describe(notes.tolist()).split(", then "), seed.numpy(), image.numpy())
        for trial in seen
        for notes, seed, image in zip(trial.notes, trial.seeds, trial.inputs, strict=True)
    ]


def moved(image, words):
    """Repeat a geometric step with OpenCV, from its description alone."""
    (kind, first, *rest), (height, width) = words.replace("°", "").split(), image.shape[1:]
    amount, centre = float(first), ((width - 1) / 2, (height - 1) / 2)
    if kind == "translate":
        right = amount * (1 if "right" in rest else -1)
        matrix = [[1, 0, right], [0, 1, float(rest[3]) * (1 if "down" in rest else -1)]]
    elif kind == "shear":
        matrix = [[1, -amount, amount * centre[1]], [0, 1, 0]]
    else:
        matrix = cv2.getRotationMatrix2D(
            centre, *((amount, 1) if kind == "rotate" else (0, amount))
        )
    return np.stack([cv2.warpAffine(plane, np.array(matrix), (width, height)) for plane in image])


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(
    rng=st.integers(0, 1000),
    colour=st.booleans(),
    spec=st.sampled_from(
        ["chain", "chain:depth=40", "chain:of=brightness:pixels:rotate:shear,brightness=0:0.05"]
    ),
)
def test_deephunters_rule_holds_however_long_a_chain_grows(tmp_path_factory, rng, colour, spec):
    levels = digits()[0][rng % 50 :: 100, None][:, [0, 0, 0][: 1 + 2 * colour], 2:]
    samples = chain_samples(tmp_path_factory.mktemp("c") / "c", spec, levels, rng)
    assert max(len(steps) for steps, _, _ in samples) >= 6
    for steps, seed, image in samples:
        moves = [step for step in steps if step.startswith(MOVES)]
        assert len(moves) <= 1
        change = np.abs(255 * (image - (moved(seed, moves[0]) if moves else seed)))
        slack = 0.55 if moves else 1e-3  # ours is on the grid, and OpenCV's is not
        assert change.max() < 50 + slack or (change > slack).mean() < 0.02


@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(rng=st.integers(0, 1000), depth=st.sampled_from([1, 3, 64]))
def test_deeptests_rule_uses_each_kind_once(tmp_path_factory, rng, depth):
    spec = f"chain:rule=deeptest,depth={depth},of=brightness:contrast:rotate:blur:median"
    spec += ",brightness=0:10/255,contrast=1:1.2,rotate.border=edge"
    levels = np.full((4, 1, 9, 9), 100, np.uint8)
    samples = chain_samples(tmp_path_factory.mktemp("c") / "c", spec, levels, rng)
    assert max(len(steps) for steps, _, _ in samples) == min(depth, 5)
    for steps, _, image in samples:
        kinds = [re.search("brightness|contrast|rotate|blur|median", step)[0] for step in steps]
        assert len(set(kinds)) == len(kinds)
        assert 100 <= round(255 * image.min()) <= round(255 * image.max()) <= 132


def test_deeptest_starts_with_the_kinds_that_raised_coverage():
    setup = setup_for(digits()[0][:50, None], [1] * 50)
    chain = mutator_for(setup, "chain:rule=deeptest")
    step = SimpleNamespace(rng=torch.Generator().manual_seed(0))

    def kinds():
        inputs, notes = setup.seeds.inputs(slice(None)), torch.zeros(50, chain.note_size)
        parents = type("Parents", (), {"inputs": inputs, "notes": notes})
        return chain.mutate(parents, step).notes.view(50, 4, -1)[:, :, 0]

    before = kinds()
    assert (before.count_nonzero(1) == 2).all()
    chain.learn((torch.arange(50) % 10 == 3).float())
    assert torch.equal(kinds()[:10, 0], before[3::10, :2].flatten())


def test_the_stack_takes_each_seeds_newest_entry_that_has_tries_left():
    class Queue:
        seeds, cost = 3, 1
        seed_ids = torch.tensor([0, 2, 3, 0, 2, 0, 2, 0])
        misses = torch.tensor([0, 50, 99, 0, 10, 9, 12, 10])

        def __len__(self):
            return 8

    stack = Stack(setup_for(digits()[0][:4, None], [1] * 4))
    assert sorted(stack.select(Queue(), 6, torch.Generator()).tolist()) == [1, 1, 2, 2, 5, 5]


def test_regions_keep_apart_in_the_queue_and_in_the_findings():
    seen, mutators = [], ["chain:rule=deeptest", "patch", "gradient", "fog"]
    summary = fuzzcore.run(
        LENET,
        SEEDS,
        corpus="c",
        mutator=mutators,
        coverage=["margin", "kmnc", "all"],
        plugin=offering(trackers={"all": lambda setup: Recorder(seen)}),
        scheduler="uniform",
        radius=3,
        max_seeds=30,
        findings_per_seed=1,
        samples=6000,
        rng=1,
    )
    found = list(fuzzcore.open("c").findings())
    for region, counts in summary.regions.items():
        seeds = [f.seed_index for f in found if f.region == region]
        assert counts == {"findings": len(seeds), "seeds_broken": len(set(seeds))}
    assert summary.findings > summary.seeds_broken  # one of each region, despite the cap
    for finding in found:
        assert (finding.region == "ball") == (finding.mutator in ("patch", "gradient"))
        distance = distances_in_levels([finding.input], [finding.seed], "l2")[0]
        assert finding.distance == pytest.approx(distance, rel=1e-4)
        assert finding.region == "transform" or distance <= 3
    assert any(", then " in finding.steps for finding in found)
    inputs = np.stack([finding.input for finding in found])
    assert onnx_scores(LENET, inputs).argmax(1).tolist() == [f.predicted for f in found]

    # A chain's sample is its seed after its steps, so none was built on another mutator's work.
    setup = setup_for(digits()[0][:, None], digits()[1])
    links = mutator_for(setup, mutators[0])._links
    trial = [trial for trial in seen if trial.notes.shape[1] > 3][-1]
    for image, notes, ours in zip(trial.seeds, trial.notes, trial.inputs, strict=True):
        for step in notes.view(-1, 4)[notes[::4] > 0]:
            image = setup.space.snap(links[int(step[0]) - 1].apply(image[None], step[None, 1:]))[0]
        assert (image - ours).abs().max() < 3 / 255


@pytest.mark.parametrize("preset", ["deephunter", "deeptest"])
def test_an_interrupted_chain_campaign_resumes_to_the_same_findings(preset):
    class Interrupter(fuzzcore.Oracle):
        batches = 0

        def judge(self, trial):
            Interrupter.batches += 1
            if Interrupter.batches == 8:
                signal.raise_signal(signal.SIGINT)
            return fuzzcore.Verdict(trial.predicted < 0)

    plugin = offering(oracles={"stop": Interrupter})
    chosen = {"preset": preset, "oracle": ["label", "stop"], "max_seeds": 100, "plugin": plugin}
    with pytest.raises(KeyboardInterrupt):
        fuzzcore.run(LENET, SEEDS, corpus="cut", samples=3000, rng=1, **chosen)
    assert fuzzcore.open("cut").summary().queue > 0
    fuzzcore.resume("cut", plugin=plugin)
    fuzzcore.run(LENET, SEEDS, corpus="whole", samples=3000, rng=1, **chosen)
    assert findings_of("cut") == findings_of("whole") != []
    assert counts_of("cut") == counts_of("whole")


class Gamma(fuzzcore.Transformation):
    def __init__(self, setup, *, low: float = 0.5, high: float = 2.0):
        super().__init__(setup, low, high)

    def apply(self, images, parameters):
        return images ** parameters[:, 0, None, None, None]


def test_a_plugins_transformation_is_a_link_and_a_mirror_changes_the_label():
    spec = "chain:rule=deeptest,of=my-gamma:reflect,my-gamma=3:4,reflect.swap=2:5"
    plugin = offering(mutators={"my-gamma": Gamma})
    fuzzcore.run(LENET, SEEDS, corpus="c", mutator=spec, plugin=plugin, samples=1000)
    labels, found = digits()[1], list(fuzzcore.open("c").findings())
    for finding in found:
        assert re.search(r"gamma [34]", finding.steps)
        label = labels[finding.seed_index]
        assert finding.predicted != finding.label == {2: 5, 5: 2}.get(label, label)
    assert any(finding.label == 5 and finding.predicted == 2 for finding in found)


class Darken(fuzzcore.Mutator):
    note_size = 1

    def mutate(self, parents, step):
        return fuzzcore.Mutants(parents.inputs * 0.5, notes=parents.notes + 1)

    def admits(self, samples):
        return samples.notes[:, 0] <= 3

    def describe(self, notes):
        return f"halve {notes[0]:g} times"


def run_mutator(factory):
    plugin = offering(mutators={"mine": factory}, trackers={"all": lambda setup: Recorder([])})
    chosen = {"mutator": "mine", "coverage": "all", "scheduler": "uniform", "plugin": plugin}
    return fuzzcore.run(LENET, SEEDS, corpus="c", max_seeds=100, samples=3000, rng=1, **chosen)


def test_a_mutator_with_admits_is_held_to_its_own_limits():
    summary = run_mutator(Darken)
    assert summary.rejected > 0
    assert summary.regions["transform"]["findings"] > 0
    for finding in fuzzcore.open("c").findings():
        times = int(re.fullmatch(r"halve ([123]) times", finding.steps)[1])
        np.testing.assert_allclose(finding.input, finding.seed / 2**times, atol=1 / 255)


@pytest.mark.parametrize(
    ("fault", "phrase"),
    [
        ({"note_size": -1}, "declares note_size=-1"),
        ({"region": "cube"}, "region='cube'"),
        ({"mutate": lambda self, parents, step: parents.inputs}, "NoneType for notes"),
        ({"admits": lambda self, samples: samples.distances}, "rows to keep"),
        ({"expect": lambda self, answers, notes: answers + 10}, "expected answers outside 0 to 9"),
        ({"describe": lambda self, notes: notes[5]}, "IndexError"),
    ],
)
def test_a_fault_in_a_transforming_mutator_is_named(fault, phrase):
    with pytest.raises(fuzzcore.RunError, match=f"the mutator 'mine'.*{phrase}"):
        run_mutator(type("Faulty", (Darken,), fault))
