"""Gates, replays and proofs must not pass a bad model on a plugin's task, here the manual's."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import fuzzcore
from support import offering

MANUAL = Path(__file__).parents[2] / "docs/tasks.md"
TAGS = {"plugin": "tags.py", "task": "tags", "rng": 1}
RNG = np.random.default_rng(0)
#: Tag n is on if value n is above 0.5. Those values are 0.2 from that, or more.
X = RNG.uniform(0.1, 0.9, (12, 20)).astype(np.float32)
Y = RNG.integers(0, 2, (12, 3))
X[:, :3] = np.where(Y, 0.7, 0.2)
SAFE = {"norm": "linf", "radius": 0.1, "queries": 6000, "fail_above": 0}
BREAKING = {"norm": "linf", "radius": 0.4, "queries": 2000}


class Tagger(torch.nn.Module):
    def __init__(self, scale=1.0, shift=(0.0, 0.0, 0.0)):
        super().__init__()
        self.scale, self.shift = (
            torch.nn.Buffer(torch.tensor(scale)),
            torch.nn.Buffer(torch.tensor(shift)),
        )

    def forward(self, x):
        return self.scale * (x[:, :3] - 0.5) + self.shift


def never():
    return Tagger(shift=(-9.0, -9.0, -9.0))


def dead_last_tag():
    return Tagger(shift=(0.0, 0.0, -9.0))


@pytest.fixture(autouse=True)
def tags_file():
    source = re.search(r"```python\n(# tags.py\n.*?)```", MANUAL.read_text("utf-8"), re.S)[1]
    Path("tags.py").write_text(source)


def test_a_sound_model_passes():
    assert fuzzcore.run(Tagger(), (X, Y), corpus="c", **SAFE, **TAGS).gate["passed"]


@pytest.mark.parametrize(
    ("model", "wrong"),
    [(Tagger(-1.0), 12), (never(), Y.any(1).sum()), (dead_last_tag(), Y[:, 2].sum())],
)
def test_a_model_does_not_pass_by_getting_its_seeds_wrong(model, wrong):
    summary = fuzzcore.run(model, (X, Y), corpus="c", **SAFE, **TAGS)
    assert (summary.seeds_broken, summary.doubts["partly_wrong"]) == (0, wrong)
    assert not summary.gate["passed"]
    assert f"{wrong} more are partly wrong" in summary.gate["reason"]


def test_a_sweep_does_not_pass_a_model_that_gets_its_seeds_wrong():
    def sweep(scale):
        model = torch.nn.Sequential(torch.nn.Flatten(), Tagger(scale))
        images = (X * 255).astype(np.uint8).reshape(12, 4, 5)
        spec = "brightness:low=0,high=0.02"
        settings = {"plugin": "tags.py", "task": "tags", "fail_above": 0}
        return fuzzcore.sweep(model, (images, Y), mutator=spec, **settings).gate

    assert sweep(1.0)["passed"]
    assert "12 more are partly wrong" in sweep(-1.0)["reason"]


def test_without_labels_a_model_with_one_answer_passes_nothing():
    assert fuzzcore.run(never(), X, corpus="dead", **SAFE, **TAGS).doubts["one_class"]
    fuzzcore.run(Tagger(), X, corpus="c", **BREAKING, **TAGS)
    with pytest.raises(fuzzcore.InputError, match="the same answer"):
        fuzzcore.replay("c", model=never())
    with pytest.raises(fuzzcore.InputError, match="the same answer"):
        fuzzcore.resume("c", model=never(), new_model=True, queries=500)


def test_bare_tags_are_too_weak_a_guide_for_a_gate():
    summary = fuzzcore.run(lambda x: (x[:, :3] > 0.5) * 1.0, (X, Y), corpus="c", **SAFE, **TAGS)
    assert (summary.doubts["label_only"], summary.gate["passed"]) == (12, False)


def test_a_worse_model_fixes_nothing_and_loses_no_label():
    first = fuzzcore.run(Tagger(), (X, Y), corpus="c", **BREAKING, **TAGS)
    assert first.findings == 36
    worse = fuzzcore.resume("c", model=dead_last_tag(), new_model=True, queries=500)
    assert worse.seeds_skipped == Y[:, 2].sum()
    # Only where the last tag should be off is a finding fixed, as nothing turns it on.
    assert worse.fixed == (1 - Y[:, 2]).sum()
    assert fuzzcore.replay("c", model=Tagger()).still_failing >= 36
    again = fuzzcore.resume("c", model=Tagger(), new_model=True, queries=500)
    assert (again.findings, again.fixed, again.seeds_skipped) == (36, 0, 0)


def test_a_better_model_is_held_to_what_it_now_gets_right():
    first = fuzzcore.run(dead_last_tag(), (X, Y), corpus="c", **BREAKING, **TAGS)
    assert first.findings == 24
    assert fuzzcore.resume("c", model=Tagger(), new_model=True, queries=4000).findings == 36


def test_a_queue_entry_that_fails_on_a_new_model_does_not_use_up_its_goal():
    fuzzcore.run(dead_last_tag(), (X, Y), corpus="c", **BREAKING, **TAGS)
    summary = fuzzcore.resume("c", model=Tagger(), new_model=True, samples=1)
    assert 24 <= summary.coverage["margin"]["covered"] <= summary.findings


def test_a_failure_in_which_goals_tie_counts_for_only_one_of_them():
    class Twins(Tagger):
        def forward(self, x):
            return super().forward(x)[:, [0, 0, 2]]

    summary = fuzzcore.run(Twins(), X, corpus="c", **BREAKING, **TAGS)
    assert summary.coverage["margin"]["covered"] == summary.findings == 24


def test_compare_pairs_seeds_by_the_labels_that_were_given():
    for corpus, model in (("good", Tagger()), ("bad", Tagger(-1.0))):
        fuzzcore.run(model, (X, Y), corpus=corpus, **SAFE, **TAGS)
    comparison = fuzzcore.compare(["good", "bad"], fail_if_worse=True)
    assert "is wrong on 12 seeds, against 0" in comparison.gate["reason"]
    assert comparison.pairs[0]["seeds"] == 0  # The two searches tested different tags.


def test_an_edit_to_the_task_outdates_its_verdicts():
    strict = Path("tags.py").read_text()
    Path("tags.py").write_text(strict.replace("worst > 0", "worst > 50"))
    settings = BREAKING | TAGS | {"queries": 6000}
    assert fuzzcore.run(Tagger(), (X, Y), corpus="lax", **settings).findings == 0
    Path("tags.py").write_text(strict)
    fuzzcore.run(Tagger(), (X, Y), corpus="strict", **settings)
    for refused in (
        lambda: fuzzcore.resume("lax", model=Tagger(), fail_above=0),
        lambda: fuzzcore.merge(["lax", "strict"], "both"),
        lambda: fuzzcore.compare(["strict", "lax"], fail_if_worse=True),
    ):
        with pytest.raises(fuzzcore.InputError, match="the code of the task 'tags'"):
            refused()
    assert fuzzcore.resume("lax", model=Tagger(), new_model=True, queries=2000).findings > 0


class Point(fuzzcore.Task):
    """The first value, which is passed in the details, must stay within 0.2."""

    def decode(self, output):
        return fuzzcore.Decoded(output.scores()[:, 1:], details=output.scores()[:, :1])

    def predict(self, decoded):
        return decoded.details.nan_to_num()

    def judge(self, trial):
        return fuzzcore.Verdict(((trial.details - trial.labels).abs() > 0.2).any(1))

    def describe(self, outcome):
        return "it moves"


def test_nan_in_the_details_fails():
    def model(x):
        return np.c_[np.where(np.isin(x[:, 5], X[:, 5]), x[:, 0], np.nan), x[:, 1]]

    plugin = offering(tasks={"point": Point})
    summary = fuzzcore.run(model, X, corpus="c", task="point", plugin=plugin, **SAFE)
    assert summary.seeds_broken == 12
    assert {f.symptom for f in fuzzcore.open("c").findings()} == {
        "the model returns NaN or infinity"
    }


SEGMENTERS = """
import torch


class Segmenter(torch.nn.Module):
    def __init__(self, is_mirrored):
        super().__init__()
        self.is_mirrored = is_mirrored

    def forward(self, images):
        return (images.flip(3) if self.is_mirrored else images)[:, 0] - 0.5


good, mirrored = Segmenter(False), Segmenter(True)
"""


class Masks(fuzzcore.Task):
    """Each pixel of the object that the model finds must still be found.

    Its scores are the same for every seed and for both models, so they tell nothing apart.
    """

    def decode(self, output):
        return fuzzcore.Decoded(output.value.amax((1, 2))[:, None], details=output.value)

    def predict(self, decoded):
        return (decoded.details > 0).long()

    def reference(self, answer, labels):
        return answer.predicted if labels is None else labels * answer.predicted

    def judge(self, trial):
        return fuzzcore.Verdict((trial.labels > trial.predicted).flatten(1).any(1))

    def describe(self, outcome):
        return "the object shrinks"

    def move(self, labels, matrices):
        moved, (height, width) = torch.zeros_like(labels), labels.shape[1:]
        rows, y, x = labels.nonzero(as_tuple=True)
        x, y = x + matrices[rows, 0, 2].round().long(), y + matrices[rows, 1, 2].round().long()
        inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        moved[rows[inside], y[inside], x[inside]] = 1
        return moved


OBJECTS = np.zeros((6, 8, 8), np.int64)
for number, mask in enumerate(OBJECTS):
    mask[number : number + 3, :5] = 1
IMAGES = (255 * OBJECTS).astype(np.uint8)
MASKS = {"task": "masks", "plugin": offering(tasks={"masks": Masks})}
SMALL = {"norm": "linf", "radius": 0.1, "samples": 1200, "rng": 1}


@pytest.fixture
def segmenters():
    Path("m.py").write_text(SEGMENTERS)


@pytest.mark.usefixtures("segmenters")
def test_two_models_with_the_same_scores_are_told_apart_by_their_answers():
    first = fuzzcore.run("m.py:good", (IMAGES, OBJECTS), corpus="c", fail_above=0, **SMALL, **MASKS)
    assert (first.findings, first.doubts["one_class"]) == (0, False)
    plugin = MASKS["plugin"]
    assert fuzzcore.replay("c", plugin=plugin).findings == 0
    with pytest.raises(fuzzcore.InputError, match=r"fails seeds that m\.py:good got right"):
        fuzzcore.resume("c", model="m.py:mirrored", plugin=plugin, samples=10)
    fuzzcore.run("m.py:mirrored", (IMAGES, OBJECTS), corpus="d", **SMALL, **MASKS)
    gate = fuzzcore.compare(["c", "d"], fail_if_worse=True).gate
    assert "answer the seeds differently" in gate["reason"]


@pytest.mark.usefixtures("segmenters")
def test_a_comparison_of_scores_is_refused_where_they_are_a_digest():
    settings = {"against": "m.py:mirrored", "oracle": "differential:tolerance=0.01"}
    with pytest.raises(fuzzcore.InputError, match="only a digest"):
        fuzzcore.run("m.py:good", IMAGES, corpus="c", samples=10, **settings, **MASKS)


@pytest.mark.usefixtures("segmenters")
def test_what_a_chain_pushes_out_of_the_frame_leaves_the_label():
    chain = "chain:rule=deeptest,depth=3,of=translate,translate=-3:3"
    summary = fuzzcore.run("m.py:good", IMAGES, corpus="c", samples=600, mutator=chain, **MASKS)
    assert (summary.samples, summary.failures) == (600, 0)
