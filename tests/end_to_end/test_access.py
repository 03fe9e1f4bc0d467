"""Readers without write access, and writers without room."""

import errno
import os
import resource
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore.corpus.state import require_undamaged
from fuzzcore.corpus.storage import locks
from fuzzcore.corpus.storage.access import snapshot
from support import LENET, RUN, SEEDS, Around, findings_of

FEW = {"max_seeds": 40, "preset": "mul2", "samples": 1000, "rng": 1, "radius": 9}
#: A script that reads numbers, and for each deletes and rewrites every record so many times.
WRITER = """
import sys
from pathlib import Path
from fuzzcore.corpus.storage import access
from fuzzcore.corpus.storage.access import snapshot

with access.writing(Path("c")) as store:
    with snapshot(Path("c")) as records:
        every = {key: records.raw(key) for key in records.keys()}
    print(flush=True)
    for line in sys.stdin:
        for _ in range(int(line)):
            store.commit(dict.fromkeys(every))
            store.commit(every)
        print(flush=True)
"""


@contextmanager
def writer():
    """Hold the corpus in another process, and give a function that makes that process commit."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WRITER], **pipes) as child:

        def commit(times):
            print(times, file=child.stdin, flush=True)
            assert child.stdout.readline()

        try:
            assert child.stdout.readline()
            yield commit
        finally:
            child.kill()


@contextmanager
def as_colleague():
    """Take away write access for the block. Root may write anything, so it changes its user."""
    modes = {path: path.stat().st_mode for path in (Path(), Path("c"), *Path("c").iterdir())}
    for path in modes:
        path.chmod(0o555)
    if is_root := os.geteuid() == 0:
        os.setresuid(65534, 65534, 0)
    try:
        yield
    finally:
        if is_root:
            os.setresuid(0, 0, 0)
        for path, mode in modes.items():
            path.chmod(mode)


def test_a_colleague_reads_one_whole_commit_while_the_campaign_writes():
    count = fuzzcore.run(LENET, SEEDS, corpus="c", **FEW).findings
    with writer() as commit:
        with as_colleague(), snapshot(Path("c")) as records:
            commit(5)
            assert len(require_undamaged(records).findings) == count
        commit(2)
        size = Path("c/data.mdb").stat().st_size
        commit(10)
        assert Path("c/data.mdb").stat().st_size == size  # the writer reuses pages again


def test_a_colleague_whose_commit_is_overwritten_is_not_told_of_damage(monkeypatch):
    fuzzcore.run(LENET, SEEDS, corpus="c", **FEW)
    monkeypatch.setattr("fuzzcore.corpus.storage.lmdb._announce_guest", lambda file: None)
    with (
        writer() as commit,
        pytest.raises(fuzzcore.InputError, match="changed while it was read"),
        as_colleague(),
        snapshot(Path("c")) as records,
    ):
        commit(5), require_undamaged(records)


def test_a_colleague_sees_whether_the_campaign_is_running():
    class Crash:
        @fuzzcore.hookimpl
        def fuzzcore_progress(self):
            raise KeyboardInterrupt  # after the first commit, which stores no reason to stop

    with pytest.raises(KeyboardInterrupt):
        fuzzcore.run(LENET, SEEDS, corpus="c", plugin=Crash(), **FEW)
    with writer(), as_colleague():
        assert fuzzcore.open("c").summary().stopped is None
    with as_colleague(), locks.excluding_writers(Path("c")):  # as another reader would
        assert fuzzcore.open("c").summary().stopped == "error"


def test_a_replay_lets_other_threads_commit():
    fuzzcore.run(LENET, SEEDS, corpus="c", **FEW)
    first, network = next(fuzzcore.open("c").findings()).id, Around()
    thread = threading.Thread(target=fuzzcore.dismiss, args=("c", first))
    seen = []

    def model(x):
        if not thread.ident:
            thread.start()
            thread.join(60)
            seen.append(thread.is_alive())
        return network(torch.from_numpy(x)).detach().numpy()

    result = fuzzcore.replay("c", model=model)
    assert (seen, result.still_failing) == ([False], len(findings_of("c")))


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_every_command_says_that_a_file_is_too_large(cli):
    cli(*RUN, "--max-seeds", 150, "--samples", 1000)
    x = np.random.default_rng(0).random((9, 2, 40, 40), np.float32)
    flags = {"task": "regression", "oracle": "metamorphic:tolerance=0.001", "samples": 50}
    fuzzcore.run(lambda x: x[:, 0, 0, :2], x, corpus="floats", preset="mul2", **flags)
    cli("pack", "c", "-o", "p")
    before = findings_of("c"), Path("p").read_bytes()
    for command in (
        *("pack c -o p", "export c -o out", "export floats -o out", "export c -o f.npz"),
        *("report c", "replay c --junit j.xml", "check c --salvage new", "merge c p -o new"),
        *("resume p -o new", "resume c --samples 9", "minimize c --queries 2000"),
        f"dismiss c {next(fuzzcore.open('c').findings()).id}",
        f"rank {LENET} {SEEDS} -o r.csv",
        f"run {LENET} {SEEDS} -o new --samples 9",
        "harden c -o h.onnx --method finetune --steps 1",
    ):
        with files_of_at_most(4000):
            result = cli(*command.split())
        assert result.code == 3, command
        assert "error: cannot write" in result.err, command
        assert os.strerror(errno.EFBIG) in result.err, command
    assert (findings_of("c"), Path("p").read_bytes()) == before
    assert not Path("new").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_log_on_a_full_disk_blames_no_plugin(caplog):
    from fuzzcore.campaign.runner import LogFile

    summary, log = fuzzcore.run(LENET, SEEDS, corpus="c", **FEW), LogFile(Path("/dev/full"))
    log.fuzzcore_progress(summary)
    log.fuzzcore_progress(summary)
    log.close()
    assert caplog.text.count("cannot write the log /dev/full: the disk is full") == 1
