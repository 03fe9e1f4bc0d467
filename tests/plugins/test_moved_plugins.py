"""A campaign goes on when its plugin moves between a file and a package."""

import shutil
import sys
from pathlib import Path

import pytest

import fuzzcore
from support import DENSE, SEEDS, write

SOURCE = """
import fuzzcore, scipy
from fuzzcore_plugins.oracles.label import ByTask
from fuzzcore_plugins.tasks.classification import Classification
from fuzzcore_plugins.trackers.margin import Margin

class Lift(fuzzcore.Transformation):
    def __init__(self, setup, *, low: float = 0, high: float = 0.9):
        super().__init__(setup, low, high)

    def apply(self, images, parameters):
        return images + parameters[:, 0, None, None, None]

class Digits(Classification):
    pass

@fuzzcore.hookimpl
def fuzzcore_mutators():
    return {"lift": Lift, "rotate": Lift}

@fuzzcore.hookimpl
def fuzzcore_oracles():
    return {"wrong": ByTask}

@fuzzcore.hookimpl
def fuzzcore_trackers():
    return {"near": Margin}

@fuzzcore.hookimpl
def fuzzcore_tasks():
    return {"digits": Digits}
"""
RUN = ("run", DENSE, SEEDS, "--max-seeds", 20, "--samples", 200, "--mutator", "lift")
RUN += ("--mutator", "sphere", "--oracle", "wrong", "--coverage", "near", "--task", "digits")


@pytest.fixture
def install(monkeypatch):
    """Return a function that installs a module as a distribution, and returns its folder."""
    modules = []
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def install(name="fuzzcore-lift", module="lift", source=SOURCE):
        folder = Path(name, "site-packages").resolve()
        info = folder / f"{name.replace('-', '_')}-1.0.dist-info"
        write(info / "METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        write(info / "entry_points.txt", f"[fuzzcore]\n{module} = {module}\n")
        write(folder / f"{module}.py", source)
        monkeypatch.syspath_prepend(folder)
        modules.append(module)
        return folder

    yield install
    for module in modules:
        sys.modules.pop(module, None)


def start_from_file(cli, corpus="c", *flags):
    file = write("mine/lift.py", SOURCE)
    assert cli(*RUN, "-o", corpus, "--plugin", file, "--rng", 1, *flags).code == 0
    return file


def assert_goes_on(cli, *flags):
    assert cli("resume", "c", "--samples", 100, *flags, "--json").json["samples"] == 300
    assert cli("replay", "c", *flags).code == 1
    assert cli("minimize", "c", "--queries", 2000, *flags).code == 0
    repeated = cli(*RUN, "-o", "c", "--resume", "--samples", 400, *flags, "--json")
    assert repeated.json["samples"] == 400


@pytest.mark.parametrize("name", ["fuzzcore-lift", "lift"])
@pytest.mark.parametrize("file_is", ["gone", "there", "named", "on another machine"])
def test_a_file_becomes_a_package(name, file_is, cli, install, monkeypatch, tmp_path):
    file = start_from_file(cli)
    install(name)
    if file_is == "gone":
        file.unlink()
    if file_is == "on another machine":
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
        shutil.copy(DENSE, "found.onnx")
    assert_goes_on(cli, *(["--plugin", file] if file_is == "named" else []))


@pytest.mark.parametrize("is_uninstalled", [True, False])
def test_a_package_becomes_a_file(is_uninstalled, cli, install):
    folder = install()
    cli(*RUN, "-o", "c")
    if is_uninstalled:
        shutil.rmtree(folder)
    flags = "--plugin", write("other.py", SOURCE)
    assert "'fuzzcore-lift/lift' now comes from other.py" in cli("minimize", "c", *flags).err
    assert_goes_on(cli, *flags)


def test_a_package_gets_another_name(cli, install):
    folder = install()
    cli(*RUN, "-o", "c")
    shutil.rmtree(folder)
    install("acme", "acme_plugins")
    assert_goes_on(cli)


@pytest.mark.parametrize(("rng", "samples"), [(1, 200), (2, 400)])
def test_campaigns_from_before_and_after_merge_and_equal_work_counts_once(
    rng, samples, cli, install
):
    start_from_file(cli, "a").unlink()
    install()
    cli(*RUN, "-o", "b", "--rng", rng)
    assert cli("merge", "a", "b", "-o", "c", "--json").json["samples"] == samples
    assert cli("resume", "c", "--samples", 10).code == 0
    assert cli("compare", "a", "b", "--fail-if-worse").code != 2


def test_a_package_with_other_limits_is_refused(cli, install, refused):
    start_from_file(cli).unlink()
    install(source=SOURCE.replace("0.9", "0.5"))
    cli(*RUN, "-o", "b")
    refused(["resume", "c", "--samples", 10], "the limits of the mutator 'lift'")
    refused(["merge", "b", "c", "-o", "d"], "cannot be merged")


def test_of_two_packages_the_one_with_the_files_name_is_taken(cli, install, refused):
    start_from_file(cli).unlink()
    install("one", "first")
    install("two", "second")
    refused(["resume", "c"], "is gone", "one/digits or two/digits")
    install()
    assert "now comes from fuzzcore-lift" in cli("resume", "c", "--samples", 10).err


def test_neither_a_built_in_nor_a_file_that_is_not_named_takes_a_plugins_place(cli, refused):
    file = write("mine/lift.py", SOURCE)
    cli(
        *RUN[:7],
        "-o",
        "c",
        "--plugin",
        file,
        "--mutator",
        "lift/rotate",
        "--task",
        "classification",
    )
    file.unlink()
    write("lift.py", "open('has run', 'w').close()")
    refused(["resume", "c"], "no mutator called 'lift/rotate'", "lift.py does not exist")


@pytest.mark.slow
def test_workers_find_the_package_too(cli, install):
    start_from_file(cli).unlink()
    install()
    fuzzcore.resume("c", samples=100, workers=2)
    assert fuzzcore.open("c").summary().samples == 300
