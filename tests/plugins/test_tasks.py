"""Tasks that third parties write, with public names only, through the whole product."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore.testing import check_task
from support import DENSE, LENET, SEEDS, digits, lenet, offering, onnx_scores

EXAMPLE = Path(__file__).parents[2] / "plugins/example/fuzzcore_example.py"
SHORTLIST = {"task": "shortlist", "plugin": EXAMPLE, "max_seeds": 30, "radius": 4, "rng": 1}


def assert_off_the_shortlist(findings):
    best_two = np.argsort(-onnx_scores(LENET, np.stack([f.input for f in findings])))[:, :2]
    assert [finding.predicted for finding in findings] == best_two.tolist()
    assert all(finding.label not in finding.predicted for finding in findings)


def test_the_example_task_gets_search_minimize_export_report_and_replay(cli):
    guided = fuzzcore.run(LENET, SEEDS, corpus="c", queries=6000, **SHORTLIST)
    at_random = fuzzcore.run(LENET, SEEDS, corpus="r", queries=6000, preset="mul2", **SHORTLIST)
    assert guided.seeds_broken >= 25 > 5 >= at_random.seeds_broken
    assert guided.mutators["gradient"]["findings"] > 0
    assert (guided.task, guided.classes) == ("shortlist", None)
    assert "keeps its class among the best 2" in guided.claim
    assert_off_the_shortlist(list(fuzzcore.open("c").findings()))

    shutil.rmtree("c")
    fuzzcore.run(LENET, SEEDS, corpus="c", queries=500, **SHORTLIST)
    minimized = fuzzcore.minimize("c")
    assert minimized.after < 0.9 * minimized.before
    findings = list(fuzzcore.open("c").findings())
    assert_off_the_shortlist(findings)

    assert cli("export", "c", "-o", "f.npz").code == 0
    with np.load("f.npz") as exported:
        assert sorted(exported["predicted"].tolist()) == sorted(f.predicted for f in findings)
    assert cli("report", "c", "-o", "r.html").code == 0
    assert "its class drops out of the best 2" in Path("r.html").read_text()
    assert cli("check", "c").code == 0

    assert fuzzcore.replay("c").still_failing == len(findings)
    best_two = np.argsort(-onnx_scores(DENSE, np.stack([f.input for f in findings])))[:, :2]
    also_fail = sum(f.label not in best for f, best in zip(findings, best_two, strict=True))
    assert fuzzcore.replay("c", model=DENSE).still_failing == also_fail < len(findings)


def test_a_campaign_on_a_plugin_task_merges_moves_and_changes_its_model():
    for corpus, rng in (("a", 1), ("b", 2)):
        fuzzcore.run(LENET, SEEDS, corpus=corpus, queries=1500, **SHORTLIST | {"rng": rng})
    merged = fuzzcore.merge(["a", "b"], "c")
    fuzzcore.pack("c", "c.pack")
    assert fuzzcore.resume("c.pack", "d", queries=300).findings >= merged.findings > 0
    assert fuzzcore.resume("d", model=DENSE, new_model=True, queries=1000).fixed > 0
    with pytest.raises(fuzzcore.InputError, match="--task was fuzzcore_example/shortlist"):
        fuzzcore.run(
            LENET, SEEDS, corpus="a", resume=True, **SHORTLIST | {"task": "shortlist:length=3"}
        )


def test_a_constant_model_does_not_pass_the_replay_of_a_plugin_task():
    fuzzcore.run(LENET, digits()[0], corpus="c", queries=1000, **SHORTLIST)
    with pytest.raises(fuzzcore.InputError, match="the same answer"):
        fuzzcore.replay("c", model=lambda x: np.tile(np.arange(10.0), (len(x), 1)))


def test_the_built_in_tasks_and_the_example_conform():
    check_task("classification")
    check_task("shortlist:length=3", plugin=EXAMPLE)
    torch.manual_seed(0)
    model, x = torch.nn.Linear(6, 2), torch.rand(30, 6)
    check_task("regression", model=model, seeds=(x, model(x).detach() + torch.randn(30, 2) / 50))


def shortlist_with(**changes):
    task = fuzzcore.import_file(EXAMPLE).Shortlist
    return offering(tasks={"mine": type("Mine", (task,), {"__doc__": "Mine.", **changes})})


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"margins": lambda self, t, goals: -self._shortfall(t)[:, None]}, "no seed has a goal"),
        ({"margins": lambda self, t, goals: self._shortfall(t)[:, None] - 5}, "would be misled"),
        ({"margins": lambda self, t, goals: self._shortfall(t)[:, None].sign()}, "no gradient"),
        ({"margins": lambda self, t, goals: self._shortfall(t)}, "with the shape of the goals"),
        (
            {"judge": lambda self, t: fuzzcore.Verdict(torch.arange(len(t)) == 25)},
            "depends on the other rows",
        ),
        ({"answer_kind": "class"}, "answer_kind"),
        ({"judge": lambda self, t: t.distances > 0}, "task 'mine' .* must return a Verdict"),
        ({"goal_count": lambda self: 1}, "Put @property above it"),
        ({"goal_count": 0}, "would never guide the search"),
        ({"reference": lambda self, answer, labels: labels[:, None]}, "in the shape of the labels"),
        (
            {
                "judge": lambda self, t: fuzzcore.Verdict(
                    self._shortfall(t) > 0, severity=-t.distances - 1
                )
            },
            "severity below 0",
        ),
        ({"describe": lambda self, outcome: ""}, "no words"),
        ({"move": lambda self, labels, matrices: labels + 1}, "moves nothing"),
        ({"predictions_to_json": lambda self, rows: list(rows)}, "JSON"),
    ],
)
def test_check_task_finds_a_broken_contract(changes, phrase):
    with pytest.raises(AssertionError, match=phrase):
        check_task("mine", plugin=shortlist_with(**changes))


def test_a_task_is_checked_when_a_plugin_calls_it_with_keywords():
    class Asker(fuzzcore.Oracle):
        any_task = True

        def __init__(self, setup):
            self.task = setup.task_plugin

        def judge(self, trial):
            goals = trial.seed_ids[:, None] * 0
            return fuzzcore.Verdict(self.task.margins(trial=trial, goals=goals)[:, 0] > 0)

    def run(corpus, **changes):
        plugins = [shortlist_with(**changes), offering(oracles={"asker": Asker})]
        settings = {"task": "mine", "oracle": "asker", "preset": "mul2", "max_seeds": 5}
        return fuzzcore.run(LENET, SEEDS, corpus=corpus, samples=10, plugin=plugins, **settings)

    assert run("c").samples == 10
    with pytest.raises(fuzzcore.RunError, match="with the shape of the goals"):
        run("d", margins=lambda self, trial, goals: self._shortfall(trial))


def test_a_task_that_raises_is_named():
    plugin = shortlist_with(predict=lambda self, decoded: 1 / 0)
    with pytest.raises(fuzzcore.FuzzcoreError, match=r"task 'mine' .* `predict`. ZeroDivision"):
        fuzzcore.run(LENET, SEEDS, corpus="c", samples=10, task="mine", plugin=plugin)
    assert not Path("c").exists()


class ByLabel(fuzzcore.Mutator):
    def mutate(self, parents, step):
        return parents.inputs + parents.labels.view(-1, 1, 1, 1) / 50


@pytest.mark.parametrize(
    "part",
    [
        {"mutator": "by_label"},
        {"mutator": "deepxplore"},
        {"oracle": "confident"},
        {"oracle": "label"},
        {"coverage": "podium"},
    ],
)
def test_a_component_for_the_built_in_tasks_is_refused_before_anything_is_written(part):
    settings = SHORTLIST | {"plugin": [EXAMPLE, offering(mutators={"by_label": ByLabel})]}
    with pytest.raises(fuzzcore.InputError, match="refuses this campaign"):
        fuzzcore.run(LENET, SEEDS, corpus="c", samples=10, **settings, **part)
    assert not Path("c").exists()


def test_a_component_that_reads_no_answers_works_on_any_task():
    summary = fuzzcore.run(LENET, SEEDS, corpus="c", samples=200, mutator="scanlines", **SHORTLIST)
    assert summary.samples == 200


def test_a_component_that_reads_labels_only_later_is_stopped():
    class Late(ByLabel):
        def mutate(self, parents, step):
            return super().mutate(parents, step) if len(parents) > 2 else parents.inputs + 0.1

    settings = SHORTLIST | {"plugin": [EXAMPLE, offering(mutators={"late": Late})]}
    with pytest.raises(fuzzcore.RunError, match="any_task"):
        fuzzcore.run(LENET, SEEDS, corpus="c", samples=200, mutator="late", **settings)


SIDE, CELL = 32, 4


class SpotFinder(torch.nn.Module):
    """A detector of bright squares. Before NMS it has one box for each place of an 8x8 window."""

    def forward(self, images):
        brightness = torch.nn.functional.avg_pool2d(images, 2 * CELL, 1)
        y, x = torch.meshgrid(*[torch.arange(float(brightness.shape[-1]))] * 2, indexing="ij")
        boxes = torch.stack([x, y, x + 2 * CELL, y + 2 * CELL], -1).view(1, -1, 4)
        scores = (20 * (brightness.flatten(1)[:, :, None] - 0.5)).sigmoid()
        return {"boxes": boxes.expand(len(images), -1, -1), "scores": scores}


class Detection(fuzzcore.Task):
    """Every labelled box that the model finds on the seed must still be found."""

    def decode(self, output):
        boxes, scores = output.value["boxes"], output.value["scores"]
        return fuzzcore.Decoded(scores.amax(1), details=torch.cat([boxes, scores], 2))

    def predict(self, decoded):
        """The best 40 boxes, with their scores."""
        best = decoded.details[:, :, 4].topk(40).indices
        return decoded.details.gather(1, best[:, :, None].expand(-1, -1, 5))

    def reference(self, answer, labels):
        """A box that the model misses already becomes padding."""
        return labels.where(self._best_scores(labels, answer.predicted)[:, :, None] > 0.5, -1)

    def judge(self, trial):
        severity, outcome = self._margins(trial).max(1)
        return fuzzcore.Verdict(severity > 0, outcome=outcome, severity=severity)

    def describe(self, outcome):
        return f"object {outcome} vanishes"

    def predictions_to_json(self, predicted):
        return [int((rows[:, 4] > 0.5).sum()) for rows in predicted]

    def move(self, labels, matrices):
        corners = labels.view(len(labels), -1, 2)
        moved = (corners @ matrices[:, :, :2].mT + matrices[:, None, :, 2]).view_as(labels)
        return moved.where(labels[:, :, :1] >= 0, -1)

    @property
    def goal_count(self):
        return self.setup.seeds.labels.shape[1]

    def margins(self, trial, goals):
        return self._margins(trial).gather(1, goals)

    def _margins(self, trial):
        margins = -self._best_scores(trial.labels, trial.details).logit(1e-6)
        return margins.where(trial.labels[:, :, 0] >= 0, -torch.inf)

    def _best_scores(self, labels, candidates):
        """The best score among the boxes within two pixels of each label."""
        is_near = (labels[:, :, None] - candidates[:, None, :, :4]).abs().amax(3) <= 2
        return (candidates[:, None, :, 4] * is_near).amax(2)


def scenes():
    """Twelve images with a bright square, a dim one that the model misses, and their boxes."""
    images, boxes = np.zeros((12, SIDE, SIDE), np.uint8), np.zeros((12, 2, 4), np.float32)
    for row in range(12):
        for place, (x, y, level) in enumerate([(6 + row, 6, 170 + row), (8, 20, 60)]):
            images[row, y : y + 8, x : x + 8] = level
            boxes[row, place] = x, y, x + 8, y + 8
    return images, boxes


DETECTOR = {"task": "boxes", "plugin": offering(tasks={"boxes": Detection}), "rng": 1}


def test_a_detector_fits_the_contract():
    check_task("boxes", model=SpotFinder(), seeds=scenes(), plugin=DETECTOR["plugin"], radius=3)
    settings = DETECTOR | {"corpus": "c", "radius": 2, "queries": 1500}
    summary = fuzzcore.run(SpotFinder(), scenes(), **settings)
    assert (summary.seeds_broken, summary.findings) == (12, 12)
    assert fuzzcore.minimize("c", model=SpotFinder(), plugin=DETECTOR["plugin"]).improved > 0
    for finding in fuzzcore.open("c").findings():
        x = 6 + finding.seed_index
        windows = [
            finding.input[0, y : y + 8, u : u + 8] for y in range(4, 9) for u in range(x - 2, x + 3)
        ]
        assert max(window.mean() for window in windows) < 0.5
        assert finding.symptom == "object 0 vanishes"
        assert finding.label == [[x, 6, x + 8, 14], [-1] * 4]
        assert finding.predicted == 0
    assert summary.doubts["partly_wrong"] == 0  # Broken seeds count against a gate anyway.
    # The stored labels are fewer than the given ones, and the same command still goes on.
    assert fuzzcore.run(SpotFinder(), scenes(), resume=True, **settings).findings == 12


def test_a_detectors_boxes_move_with_the_picture():
    settings = DETECTOR | {"samples": 300, "mutator": "translate:low=-4,high=4"}
    summary = fuzzcore.run(SpotFinder(), scenes(), corpus="c", **settings)
    assert (summary.samples, summary.failures) == (300, 0)

    class Unmoved(Detection):
        def move(self, labels, matrices):
            return labels

    settings["plugin"] = offering(tasks={"boxes": Unmoved})
    assert fuzzcore.run(SpotFinder(), scenes(), corpus="d", **settings).failures > 0


@pytest.mark.parametrize("fit", [{"size": 16}, {"crop": 24}, {"resize": 40, "crop": SIDE}])
def test_labelled_boxes_are_not_left_behind_by_resizing(fit):
    settings = DETECTOR | {"samples": 10}
    with pytest.raises(fuzzcore.InputError, match="their labels would not move"):
        fuzzcore.run(SpotFinder(), scenes(), corpus="c", **fit, **settings)
    assert fuzzcore.run(SpotFinder(), scenes(), corpus="c", size=SIDE, **settings).samples == 10


def test_a_transformation_that_does_not_say_how_it_moves_is_refused_for_a_detector():
    class Roll(fuzzcore.Transformation):
        def __init__(self, setup):
            super().__init__(setup, 1, 5)

        def apply(self, images, parameters):
            return images.roll(5, 3)

    plugins = [DETECTOR["plugin"], offering(mutators={"roll": Roll})]
    with pytest.raises(fuzzcore.InputError, match="move with the picture"):
        fuzzcore.run(
            SpotFinder(),
            scenes(),
            corpus="c",
            samples=9,
            mutator="roll",
            task="boxes",
            plugin=plugins,
        )


def test_only_harden_rank_adequacy_and_verify_refuse_a_plugin_task():
    settings = {"task": "shortlist", "plugin": EXAMPLE, "max_seeds": 5}
    for command in (fuzzcore.rank, fuzzcore.adequacy):
        with pytest.raises(fuzzcore.InputError, match="shortlist"):
            command(lenet(), SEEDS, **settings)
    with pytest.raises(fuzzcore.InputError, match="cannot be verified"):
        fuzzcore.verify(DENSE, SEEDS, radius=0.01, **settings)
    proofs = fuzzcore.sweep(
        LENET, SEEDS, mutator="brightness:low=0,high=0.02", corpus="c", **settings
    )
    assert proofs.proved == 5
    with pytest.raises(fuzzcore.InputError, match="no loss for the task shortlist"):
        fuzzcore.harden("c", "out.onnx")
    assert fuzzcore.coverage(LENET, SEEDS, **settings).inputs == 5
