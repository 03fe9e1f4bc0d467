"""Any sequence of changes, merges and kills leaves a whole corpus with true findings, and all."""

import itertools
import multiprocessing
import os
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import fuzzcore
from fuzzcore.corpus.storage.lmdb import Store
from support import DENSE, digits, distances_in_levels, onnx_scores

X, Y = (array[:40] for array in digits())
RADII = st.sampled_from([1.0, 2.0, 3.5, 6.0])
SOME_SEEDS = st.lists(st.integers(0, len(X) - 1), min_size=2, max_size=8, unique=True)
#: Each can be added at any time, and removed while the campaign has it.
COMPONENTS = [
    *(("mutator", name) for name in ("rain", "rotate", "chain", "jitter", "patch", "concolic")),
    *(("coverage", name) for name in ("margin", "nc", "tknc")),
    ("oracle", "nonfinite"),
]


def killed_at_commit(number, is_after, folder, state, command, arguments, keywords):
    """Call a function of fuzzcore in this process, and die just before or after one commit."""
    os.chdir(folder)
    os.environ["XDG_STATE_HOME"] = state
    commit, numbers = Store.commit, itertools.count()

    def dying_commit(store, changes):
        is_last = next(numbers) == number
        if is_after or not is_last:
            commit(store, changes)
        if is_last:
            os.kill(os.getpid(), signal.SIGKILL)

    Store.commit = dying_commit
    getattr(fuzzcore, command)(*arguments, **keywords)


class Campaign(RuleBasedStateMachine):
    """A corpus, beside what a user would remember of it."""

    @initialize(seeds=SOME_SEEDS, radius=RADII, black_box=st.booleans())
    def begin(self, seeds, radius, black_box):
        self.home = Path.cwd()
        os.chdir(tempfile.mkdtemp(dir=self.home))
        self.options, self.names = {"black_box": black_box, "rng": 1}, map(str, itertools.count())
        self.radius, self.rows, self.dropped = radius, [], set()
        #: Each finding's seed in X and its least distance so far, by its id.
        self.known, self.dismissed, self.packs, self.changes = {}, {}, [], 0
        self.start("c", seeds)
        self.note_seeds(seeds)

    def teardown(self):
        if hasattr(self, "home"):
            folder = Path.cwd()
            os.chdir(self.home)
            shutil.rmtree(folder)

    def start(self, corpus, seeds):
        data = X[seeds], Y[seeds]
        fuzzcore.run(DENSE, data, corpus=corpus, radius=self.radius, samples=60, **self.options)

    def note_seeds(self, seeds):
        self.rows += [seed for seed in seeds if seed not in self.rows]

    def is_in_campaign(self, key, name):
        header = fuzzcore.open("c").header
        return any(spec.endswith(f"/{name}") for spec in header.settings[key])

    @rule(limit=st.sampled_from([{"samples": 1}, {"samples": 120}, {"queries": 40}]))
    def search(self, limit):
        fuzzcore.resume("c", **limit)

    @rule(seeds=SOME_SEEDS)
    def add(self, seeds):
        fuzzcore.add("c", (X[seeds], Y[seeds]))
        self.note_seeds(seeds)

    @rule(choice=st.randoms())
    def drop(self, choice):
        row = choice.randrange(len(self.rows))
        if row in self.dropped or fuzzcore.open("c").summary().seeds > 1:
            fuzzcore.drop("c", row, undo=row in self.dropped)
            self.dropped ^= {row}

    @rule(radius=RADII, limit=st.sampled_from([{}, {"samples": 60}]))
    def change_radius(self, radius, limit):
        limit = limit if self.has_spent_its_budget() else {"samples": 1}
        fuzzcore.resume("c", radius=radius, **limit)
        self.radius = radius

    def has_spent_its_budget(self):
        return fuzzcore.open("c").summary().stopped in ("samples", "queries")

    @rule(component=st.sampled_from(COMPONENTS))
    def change_component(self, component):
        key, name = component
        if not (self.options["black_box"] and name in ("nc", "tknc", "concolic")):
            sign = "-" if self.is_in_campaign(key, name) else "+"
            fuzzcore.resume("c", **{key: sign + name}, samples=60)
            assert self.is_in_campaign(key, name) == (sign == "+")

    @precondition(lambda self: self.known)
    @rule(choice=st.randoms(), undo=st.booleans())
    def dismiss(self, choice, undo):
        finding = choice.choice(sorted(self.dismissed if undo and self.dismissed else self.known))
        fuzzcore.dismiss("c", finding, undo)
        self.dismissed.pop(finding, None)
        if not undo:
            self.dismissed[finding] = self.known[finding][1]

    @rule(moves=st.booleans())
    def pack(self, moves):
        fuzzcore.pack("c", "latest.pack")  # It must be known as an earlier state of the campaign.
        self.packs.append(shutil.copy("latest.pack", f"{next(self.names)}.pack"))
        if moves:
            shutil.rmtree("c")
            fuzzcore.resume("latest.pack", "c", samples=1)

    @precondition(lambda self: self.packs)
    @rule(choice=st.randoms(), is_first=st.booleans())
    def merge_an_earlier_pack(self, choice, is_first):
        before, pack = fuzzcore.open("c").summary(), choice.choice(self.packs)
        after = fuzzcore.merge([pack, "c"] if is_first else ["c", pack], "c")
        assert (after.samples, after.findings) == (before.samples, before.findings)

    @precondition(lambda self: not self.is_in_campaign("oracle", "nonfinite"))
    @rule(seeds=SOME_SEEDS)
    def merge_another_campaign(self, seeds):
        other, before = f"other{next(self.names)}", fuzzcore.open("c").summary()
        self.start(other, seeds)
        merged = fuzzcore.merge(["c", other], "c")
        self.note_seeds(seeds)
        ours = {(self.rows[f.seed_index], f.outcome) for f in self.all_findings()}
        assert {(seeds[f.seed_index], f.outcome) for f in fuzzcore.open(other).findings()} <= ours
        assert before.samples <= merged.samples <= before.samples + 60

    @rule(
        number=st.integers(0, 2), is_after=st.booleans(), seeds=SOME_SEEDS, radius=RADII | st.none()
    )
    def kill(self, number, is_after, seeds, radius):
        call = "resume", ["c"], {"radius": radius, "samples": 60}
        if not radius:
            call, number = ("add", ["c", (X[seeds], Y[seeds])], {}), 0
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["fuzzcore.api", "onnxruntime", "torch.fx", __name__])
        where = Path.cwd(), os.environ["XDG_STATE_HOME"]
        child = context.Process(target=killed_at_commit, args=(number, is_after, *where, *call))
        child.start()
        child.join()
        assert child.exitcode in (0, -signal.SIGKILL)
        if is_after or number:  # The change is the first commit.
            self.radius = radius or self.radius
            self.note_seeds([] if radius else seeds)

    def all_findings(self):
        corpus = fuzzcore.open("c")
        return [*corpus.findings(), *corpus.findings(uncounted=True)]

    @invariant()
    def is_whole(self):
        assert fuzzcore.check("c").damage == []
        summary = fuzzcore.open("c").summary()
        assert (summary.radius, summary.seeds_dropped) == (self.radius, len(self.dropped))
        assert summary.seeds + summary.seeds_skipped == len(self.rows) - len(self.dropped)
        assert len(summary.changes) >= self.changes
        self.changes = len(summary.changes)

    @invariant()
    def has_lost_no_finding(self):
        now = {}
        for finding in self.all_findings():
            is_ours = finding.oracle != "nonfinite" and finding.id not in now
            if is_ours:
                now[finding.id] = self.rows[finding.seed_index], finding.distance
            if is_ours and finding.region == "ball" and finding.id in self.dismissed:
                assert finding.dismissed or finding.distance < self.dismissed[finding.id] / 2
        for finding, (seed, _) in self.known.items():
            assert now[finding][0] == seed
        self.known = now

    @invariant()
    def counts_only_true_findings(self):
        corpus = fuzzcore.open("c")
        summary, findings = corpus.summary(), list(corpus.findings())
        assert summary.findings == len(findings)
        assert summary.uncounted == len(list(corpus.findings(uncounted=True)))
        assert summary.seeds_broken == len({finding.seed_index for finding in findings})
        assert summary.class_pairs >= len({(each.label, each.predicted) for each in findings})
        for finding in findings:
            seed = self.rows[finding.seed_index]
            assert finding.seed_index not in self.dropped
            assert np.array_equal(np.rint(255 * finding.seed[0]), X[seed])
            assert finding.label == Y[seed] != finding.predicted
            distance = distances_in_levels([finding.input], [finding.seed], "l2")[0]
            assert finding.region != "ball" or distance <= self.radius * (1 + 1e-6)
        if findings:
            answers = onnx_scores(DENSE, np.stack([finding.input for finding in findings]))
            assert answers.argmax(1).tolist() == [finding.predicted for finding in findings]
        for finding in corpus.findings(uncounted=True):
            is_outside = finding.region == "ball" and finding.distance > self.radius
            is_left_out = is_outside or finding.seed_index in self.dropped
            assert is_left_out or finding.uncounted in ("unconfirmed", "oracle")


@pytest.mark.parametrize(
    ("examples", "steps"), [(4, 15), pytest.param(20, 30, marks=pytest.mark.slow)]
)
def test_any_sequence_of_changes_keeps_the_corpus_whole_and_true(examples, steps):
    run_state_machine_as_test(
        Campaign,
        settings=settings(
            max_examples=examples,
            stateful_step_count=steps,
            deadline=None,
            derandomize=True,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
