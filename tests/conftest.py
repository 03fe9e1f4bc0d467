"""The fixtures that all tests share."""

import os
import random
import re
import secrets
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fuzzcore.cli.main import main
from fuzzcore.errors import log
from support import Result, files

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import
os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side
torch.set_num_threads(1)
#: The lines of progress that a command prints while it starts, if the machine is slow.
PROGRESS = re.compile(r"^[\w ]+: [\d,]+ of [\d,]+\n", re.MULTILINE)
#: Stands in for the system's randomness, which seeds a campaign without `rng` and a corpus's copy.
_ENTROPY = random.Random()
secrets.randbits, secrets.randbelow = _ENTROPY.getrandbits, _ENTROPY.randrange
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ENTROPY.seed)  # Workers must not draw the same samples.


def _seed_everything(name):
    """Make this process's random numbers depend only on `name` and on FUZZCORE_TEST_SEED."""
    _ENTROPY.seed(f"{name} {os.environ.get('FUZZCORE_TEST_SEED', '0')}")
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(_ENTROPY.getrandbits(32))


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    # A shared fixture must come out the same, whichever test is the first to need it.
    _seed_everything(f"{request.node.nodeid} {fixturedef.argname}")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    _seed_everything(item.nodeid)


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, tmp_path_factory, monkeypatch):
    """Start each test in an empty folder, as a user who has never run a campaign."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)


@pytest.fixture(scope="session")
def data(pytestconfig):
    """Return the folder of the reference data, or skip the test if there is none."""
    folder = os.environ.get("FUZZCORE_DATA")
    if not folder:
        pytest.skip("needs the reference data: set FUZZCORE_DATA (see docs/benchmarks.md)")
    return Path(pytestconfig.invocation_params.dir, folder)


@pytest.fixture
def cli(capfd, monkeypatch):
    """Return a function that runs the command in this process, so torch is imported only once."""

    def call(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["fuzzcore", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return Result(ending.value.code, *capfd.readouterr())

    return call


@pytest.fixture
def refused(cli):
    """Return a check that a command exits with 2, gives a cause and a hint, and changes no file."""

    def check(arguments, *phrases):
        before = files()
        result = cli(*arguments)
        out, err = (PROGRESS.sub("", text) for text in result[1:])
        assert (result.code, out) == (2, "")
        notes, marker, error = err.partition("error: ")
        assert all(line.startswith(("note: ", "  ")) for line in notes.splitlines())
        cause, *hint = (marker + error).splitlines()
        assert cause.startswith("error: ")
        assert hint
        assert all(line.startswith("  ") for line in hint)
        for phrase in phrases:
            assert phrase in result.err
        assert files() == before

    return check
