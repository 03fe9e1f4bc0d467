"""One campaign in several real processes, on this machine and on a real Dask cluster."""

import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import fuzzcore
from fuzzcore.corpus.reader import open_findings
from fuzzcore.corpus.schema.queue import NONE, StoredQueue, part_names
from fuzzcore.workers.worker import run_slice
from support import LENET, RUN, SEEDS, Around, assert_real, finish, process, wait_for_samples, write

# An oracle that writes each process's samples to a file, and never fails one.
RECORDER = """
    import hashlib, os, fuzzcore

    class Recorder(fuzzcore.Oracle):
        def judge(self, trial):
            with open(f"{os.getpid()}.samples", "a") as file:
                for seed, x in zip(trial.seed_ids.tolist(), trial.inputs.numpy()):
                    print(seed, hashlib.sha1(x.tobytes()).hexdigest(), file=file)
            return fuzzcore.Verdict(trial.predicted < 0)

    @fuzzcore.hookimpl
    def fuzzcore_oracles():
        return {"recorder": Recorder}
"""


def samples_by_process():
    """Return the seed and the digest of each sample that RECORDER saw, for each process."""
    return [
        [line.split() for line in path.read_text().splitlines()]
        for path in Path().glob("*.samples")
    ]


def test_workers_meet_the_budget_exactly_and_repeat_no_sample(cli):
    flags = "--plugin", write("recorder.py", RECORDER), "--oracle", "label", "--oracle", "recorder"
    totals = cli(*RUN, *flags, "--workers", 2, "--samples", 5001, "--json").json
    first, second = samples_by_process()
    assert (totals["samples"], totals["workers"], totals["stopped"]) == (5001, 2, "samples")
    assert len({digest for _, digest in first + second}) == 5001
    assert totals["failure_rate"]["rate"] == totals["failures"] / 5001
    assert_real("c")


def queued(corpus):
    """Return the distinct entries of all parts of the queue: their cells, or else their inputs."""
    entries = set()
    with open_findings(Path(corpus)) as reader:
        like = reader.seeds.one(reader.records, 0)[None].repeat(len(reader.table), 0)
        for name in part_names(reader.records):
            part = StoredQueue.read(reader.records, name, reader.header, like)
            rows = zip(part.columns["keys"], part.columns["slots"], strict=True)
            for key, slot in list(rows)[part.seeds :]:
                entries.add(part.inputs[slot].tobytes() if key == NONE else key)
    return entries


@pytest.mark.slow
def test_workers_divide_the_seeds_and_one_process_can_resume():
    flags = {
        "plugin": write("recorder.py", RECORDER),
        "oracle": ["label", "recorder"],
        "max_seeds": 100,
    }
    flags |= {"coverage": ["margin", "nc", "nlc", "nearest"], "radius": 2}
    together = fuzzcore.run(LENET, SEEDS, corpus="c", queries=30_000, workers=2, **flags)
    first, second = ({seed for seed, _ in samples} for samples in samples_by_process())
    assert (first & second, len(first | second)) == (set(), together.seeds)
    assert 29_900 < together.queries <= 30_000
    assert together.coverage["margin"]["covered"] == together.findings
    entries = queued("c")
    alone = fuzzcore.resume("c", samples=1, workers=1)
    assert entries <= queued("c")
    assert min(alone.queue, together.queue) >= len(entries) >= 9 * together.seeds
    for name, part in together.coverage.items():
        assert alone.coverage[name]["covered"] >= part["covered"] > 0
    assert fuzzcore.check("c").whole
    assert_real("c")


@pytest.mark.slow
def test_a_resume_tries_the_seeds_that_the_workers_left():
    model = Around()  # An object, which must be pickled for the workers.
    flags = {"surrogate": LENET, "mutator": "mi", "norm": "linf", "radius": 0.2, "max_seeds": 40}
    half = fuzzcore.run(model, SEEDS, corpus="c", samples=20, workers=2, **flags)
    whole = fuzzcore.resume("c", model=model, samples=half.seeds - 20, workers=1)
    assert (half.seeds_tried, whole.seeds_tried) == (20, half.seeds)


def test_workers_that_share_a_seed_agree_on_new_class_names():
    def name(x):
        return [f"brightness {row.mean():.2f}" for row in x]

    x = np.full((1, 4, 4), 128, np.uint8)
    summary = fuzzcore.run(name, x, corpus="c", radius=1, samples=600, workers=2, preset="mul2")
    corpus = fuzzcore.open("c")
    assert (summary.samples, summary.findings > 5) == (600, True)
    for finding in corpus.findings():
        assert [corpus.class_names()[finding.predicted]] == name(finding.input[None])


@pytest.mark.slow
def test_ctrl_c_saves_and_ends_all_workers():
    with process(*RUN, "--workers", 2, "--json", process_group=0) as child:
        running = wait_for_samples(child, "c")
        os.killpg(child.pid, signal.SIGINT)
        result = finish(child)
    assert (result.code, "Traceback" in result.err, "lost" in result.err) == (130, False, False)
    assert json.loads(result.out)["samples"] >= running.samples
    with pytest.raises(ProcessLookupError):
        os.killpg(child.pid, 0)


FAULTY = """
    import os, pathlib, fuzzcore

    class Faulty(fuzzcore.Oracle):
        calls = 0
        def judge(self, trial):
            self.calls += 1
            if self.calls == 2 and not pathlib.Path("done").exists():
                {}
            return fuzzcore.Verdict(trial.predicted < 0)

    @fuzzcore.hookimpl
    def fuzzcore_oracles():
        return dict(faulty=Faulty)
"""


@pytest.mark.parametrize(
    ("fault", "code", "phrase"),
    [
        ("pathlib.Path('done').touch(); os.kill(os.getpid(), 9)", 0, "ended by SIGKILL"),
        ("1 / 0", 3, "the oracle 'faulty' (from faulty.py) raised ZeroDivisionError"),
        ("os._exit(7)", 3, "died 2 times in a row"),
    ],
)
@pytest.mark.slow
def test_a_failing_worker_is_reported_and_the_campaign_can_resume(
    cli, monkeypatch, fault, code, phrase
):
    monkeypatch.setattr("fuzzcore.workers.coordinator._MAX_DEATHS", 2)
    flags = "--plugin", write("faulty.py", FAULTY.format(fault)), "--oracle", "faulty"
    result = cli(*RUN, *flags, "--workers", 2, "--samples", 10_000, "--json")
    assert (result.code, phrase in result.err) == (code, True)
    Path("done").touch()
    assert cli("resume", "c", "--workers", 1, "--json").json["samples"] == 10_000


def test_a_model_that_cannot_be_pickled_is_refused_before_a_corpus_is_made():
    model = Around()
    model.lock = threading.Lock()
    with pytest.raises(fuzzcore.InputError, match="cannot be sent to workers"):
        fuzzcore.run(model, SEEDS, corpus="c", workers=2)
    assert not Path("c").exists()


class LogsWhenUnpickled:
    def __reduce__(self):
        return logging.getLogger("fuzzcore").info, ("a note",)


def test_a_slice_collects_notes_and_leaves_the_logger_as_it_was(caplog):
    """A Dask worker may be a thread of the user's own process."""
    caplog.set_level(logging.ERROR, "fuzzcore")
    response = pickle.loads(run_slice(pickle.dumps(LogsWhenUnpickled())))
    assert response.messages == [(logging.INFO, "a note")]
    assert response.error.cause.startswith("a worker failed: AttributeError")
    logger = logging.getLogger("fuzzcore")
    assert (logger.level, logger.filters) == (logging.ERROR, [])


# Dask configures loggers when it is first imported, so this needs a new process.
CLUSTER_HOST = """
    import logging, warnings
    import fuzzcore
    from fuzzcore.settings.declarations import Settings
    from fuzzcore.workers import pool

    def configuration():
        loggers = map(logging.getLogger, ["", "bokeh", "tornado", "tornado.application"])
        return [(x.level, x.propagate, list(x.handlers)) for x in loggers], list(warnings.filters)

    pool._TIMEOUT_SECONDS = 0
    logging.getLogger("tornado").setLevel(logging.DEBUG)
    before = configuration()
    try:
        with pool.open_pool(Settings(cluster="missing.json")):
            pass
    except fuzzcore.InputError as error:
        print(error.cause)
    assert configuration() == before, configuration()
"""


def test_importing_dask_leaves_the_hosts_loggers_and_warning_filters_as_they_were():
    host = [sys.executable, write("host.py", CLUSTER_HOST)]
    done = subprocess.run(host, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "there is no such file" in done.stdout


@pytest.mark.slow
def test_a_campaign_follows_a_changing_cluster_and_survives_its_end():
    isolated = "unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
    if subprocess.run(["sh", "-c", '"$@" true', "sh", *isolated], capture_output=True).returncode:
        pytest.skip("needs a network namespace with loopback alone")
    story = [*isolated, sys.executable, Path(__file__).with_name("cluster_story.py")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # The script imports `support`.
    done = subprocess.run(story, capture_output=True, text=True, timeout=600, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert fuzzcore.check("c").whole
    before = fuzzcore.open("c").summary()
    assert fuzzcore.resume("c", samples=100).samples == before.samples + 100
    assert_real("c")
