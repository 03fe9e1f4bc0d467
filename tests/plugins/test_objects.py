"""Components that are passed in Python as classes, partials or objects."""

import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch

import fuzzcore
from fuzzcore.registry.objects import with_stored_specs
from fuzzcore.testing import check_mutator, check_oracle, check_scheduler, check_task, check_tracker
from support import DENSE, LENET, SEEDS, findings_of, offering, raw_records, write

SMALL = {"max_seeds": 20, "radius": 9, "rng": 1, "samples": 600}


class Grain(fuzzcore.Mutator):
    """Add noise, which grows with each call."""

    def __init__(self, setup=None, *, strength: float = 0.5):
        self.strength, self.calls = strength, 0

    def mutate(self, parents, step):
        self.calls += 1
        noise = torch.randn(parents.inputs.shape, generator=step.rng)
        return parents.inputs + noise * self.strength * (1 + self.calls / 10)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Darken(fuzzcore.Transformation):
    """Subtract a number of levels."""

    def __init__(self, setup, *, high: float = 250):
        super().__init__(setup, 0, high, grain=50)

    def apply(self, images, parameters):
        return images - parameters[:, 0, None, None, None] / 255

    def critical(self, image):
        return self.every_amount()


class Far(fuzzcore.Oracle):
    """Fail an answer that is far from the label."""

    def __init__(self, setup=None, *, by: int = 1):
        self._by = by

    def judge(self, trial):
        return fuzzcore.Verdict((trial.predicted - trial.labels).abs() > self._by)


class Classes(fuzzcore.Tracker):
    """Cover each predicted class."""

    def __init__(self, setup=None):
        self.seen = torch.zeros(10, dtype=torch.bool)

    def update(self, trial):
        is_new = ~self.seen[trial.predicted]
        self.seen[trial.predicted] = True
        return is_new

    def coverage(self):
        return fuzzcore.Coverage(int(self.seen.sum()), 10)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]

    def merge(self, state):
        self.seen |= state["seen"]


class Any(fuzzcore.Scheduler):
    """Pick at random."""

    def select(self, queue, count, rng):
        return torch.randint(len(queue), (count,), generator=rng)


class Best(fuzzcore.Task):
    """The best score must stay."""

    def predict(self, decoded):
        return decoded.scores.argmax(1)

    def judge(self, trial):
        return fuzzcore.Verdict(trial.predicted != trial.labels)

    def describe(self, outcome):
        return "another is best"


PARTS = {"mutator": Grain, "oracle": Far, "coverage": Classes, "scheduler": Any}


def run(corpus="c", **settings):
    return fuzzcore.run(LENET, SEEDS, corpus=corpus, **SMALL | settings)


def test_a_class_a_partial_and_an_object_search_as_the_named_plugin_does():
    run("named", mutator="Grain:strength=2", plugin=offering(mutators={"Grain": Grain}))
    grain = Grain(strength=2)
    forms = {"partial": partial(Grain, strength=2), "object": grain, "again": grain}
    for corpus, form in forms.items():
        assert list(run(corpus, mutator=form).mutators) == ["Grain"]
        assert findings_of(corpus) == findings_of("named") != []
    run("offered", mutator="Grain:strength=2", plugin=Grain)
    assert findings_of("offered") == findings_of("named")
    run("class", mutator=Grain)
    assert findings_of("class") != findings_of("named")
    assert grain.calls == 0


def test_equal_names_are_numbered_and_hide_no_built_in():
    def sphere(setup):
        return Grain()

    mutators = [Grain, Grain(strength=1), sphere, "sphere"]
    assert list(run(mutator=mutators).mutators) == ["Grain", "Grain-2", "sphere-2", "sphere"]
    assert fuzzcore.open("c").header.settings["mutator"][3] == "fuzzcore/sphere"
    assert fuzzcore.resume("c", plugin=[], mutator=mutators[:3], samples=10).samples == 610


def test_every_command_on_the_corpus_takes_the_objects_again():
    parts = PARTS | {"oracle": [Far(by=2), "nonfinite"]}
    first = run(**parts)
    assert first.findings > 0
    assert first.coverage["Classes"]["covered"] == 10
    objects = parts | {"oracle": Far(by=2)}
    summary = fuzzcore.resume("c", samples=100, **objects)
    assert summary.samples == 700
    assert fuzzcore.replay("c", **parts).still_failing == summary.findings
    assert fuzzcore.minimize("c", queries=500, **parts).improved > 0
    assert fuzzcore.prune("c", **parts).queue <= summary.queue
    run("d", **parts | {"rng": 2})
    assert fuzzcore.merge(["c", "d"], "both", coverage=Classes).samples == 1300
    assert run(resume=True, samples=800, **parts).samples == 800


def test_a_corpus_holds_only_names_and_says_what_to_pass_again(refused):
    run(**PARTS)
    assert not any(b"test_objects" in value for value in raw_records("c").values())
    with pytest.raises(fuzzcore.InputError, match=r"(?s)tracker 'Classes' was passed.*coverage="):
        fuzzcore.resume("c", mutator=Grain, oracle=Far, scheduler=Any)
    refused(["resume", "c"], "the campaign's mutator 'Grain' was passed in Python")
    with pytest.raises(fuzzcore.InputError, match=r"(?s)'Darken', which is no part.*: Grain\."):
        fuzzcore.replay("c", mutator=Darken)


@pytest.mark.parametrize("other", [Far(by=3), partial(Far, by=3)])
def test_an_oracle_with_other_options_is_refused(other):
    run(oracle=Far(by=2))
    with pytest.raises(fuzzcore.InputError, match="a plugin has changed"):
        fuzzcore.replay("c", oracle=other)


def test_an_object_in_a_changeable_setting_is_added_and_text_stays():
    run(mutator=Grain)
    flags = with_stored_specs({"mutator": [Grain, "-sphere", Darken]}, "c", ["mutator"])
    assert flags["mutator"] == ["+python/Grain", "-sphere", "+python/Darken"]


def test_objects_do_not_replace_plugin_files():
    example = Path(__file__).parents[2] / "plugins/example/fuzzcore_example.py"
    write("c.toml", f"model = '{LENET}'\nplugin = ['{example}']\ncoverage = 'podium'")
    fuzzcore.run("c.toml", SEEDS, corpus="c", mutator=Grain, **SMALL)
    for _ in range(2):
        assert "podium" in fuzzcore.resume("c", mutator=Grain, samples=10).coverage


@pytest.mark.parametrize("task", [Best, Best(fuzzcore.TaskOptions())])
def test_a_task_is_a_class_or_an_object(task):
    summary = run(task=task, mutator=Grain)
    assert (summary.task, summary.findings > 0) == ("Best", True)
    assert fuzzcore.resume("c", task=task, mutator=Grain, samples=10).samples == 610
    assert "predict" not in vars(task) or task is Best


def test_a_partial_keeps_the_any_task_of_its_class():
    class Labelled(Grain):
        any_task = True

        def __init__(self, setup, *, strength):
            super().__init__(strength=strength + 0 * float(setup.seeds.labels.sum()))

    assert run(task=Best, mutator=partial(Labelled, strength=1)).findings > 0


def test_an_object_gets_the_campaigns_setup():
    class Radius(Grain):
        def mutate(self, parents, step):
            assert self.setup.radius == 9
            return super().mutate(parents, step)

    assert run(mutator=Radius()).samples == 600


def test_proofs_and_coverage_take_objects():
    few = {"max_seeds": 5}
    swept = fuzzcore.sweep(LENET, SEEDS, mutator=Darken, oracle=Far, corpus="s", **few)
    assert "darken 0 to 250" in swept.claim
    assert fuzzcore.replay("s", mutator=Darken, oracle=Far).still_failing > 0
    run(**PARTS)
    again = {"mutator": Darken, "oracle": Far, "plugin": list(PARTS.values())}
    assert fuzzcore.sweep(LENET, SEEDS, corpus="c", max_seeds=20, **again).claim == swept.claim
    with pytest.raises(fuzzcore.InputError, match="'Far'"):  # It states no conditions.
        fuzzcore.verify(DENSE, SEEDS, radius="1/255", oracle=Far, **few)
    assert fuzzcore.coverage(LENET, SEEDS, coverage=[Classes, "nc"]).coverage["Classes"] == {
        "covered": 10,
        "total": 10,
    }


def test_the_checks_take_objects():
    check_mutator(Grain())
    check_oracle(partial(Far, by=2))
    check_tracker(Classes)
    check_scheduler(Any)
    check_task(Best)
    with pytest.raises(AssertionError, match=r"^Bare does not conform: it has no docstring"):
        check_mutator(partial(type("Bare", (Grain,), {}), strength=1))


def locked():
    grain = Grain()
    grain.lock = threading.Lock()
    return grain


@pytest.mark.parametrize(
    ("mutator", "words"),
    [
        (Far, "Pass it as oracle="),
        (torch.nn.Dropout(), "Write a subclass of fuzzcore.Mutator"),
        (partial(Grain, 0.1), "as keywords"),
        (partial(Grain, strenght=1), "strenght"),
        (locked(), "Pass the class Grain"),
        (lambda setup, *, size: Grain(), "functools.partial"),
    ],
)
def test_a_wrong_object_is_refused_with_the_cure(mutator, words):
    with pytest.raises(fuzzcore.InputError, match=words):
        run(mutator=mutator)
    assert not Path("c").exists()


def test_workers_get_the_classes_and_objects_of_a_script():
    script = f"""
        import torch, fuzzcore

        class Invert(fuzzcore.Mutator):
            def mutate(self, parents, step):
                return torch.rand(parents.inputs.shape, generator=step.rng) - parents.inputs

        class Wrong(fuzzcore.Oracle):
            def judge(self, trial):
                assert self.setup.classes == 10
                return fuzzcore.Verdict(trial.predicted != trial.labels)

        parts = dict(mutator=Invert, oracle=Wrong(), workers=2, corpus="c")
        fuzzcore.run({str(LENET)!r}, {str(SEEDS)!r}, **parts, **{SMALL})
    """
    subprocess.run([sys.executable, write("script.py", script)], check=True)
    summary = fuzzcore.open("c").summary()
    assert (summary.workers, summary.mutators["Invert"]["findings"] > 0) == (2, True)
