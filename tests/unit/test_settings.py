"""A setting is declared once, and everything else follows from that declaration."""

import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fuzzcore
from fuzzcore.cli.main import app
from fuzzcore.settings import declarations
from fuzzcore.settings.declarations import SETTINGS, Settings, Trait, settings_of, settings_with
from fuzzcore.settings.parsing import parse_for_resume, parse_for_run, parse_settings

NEW_SETTING = """
    patience: int | None = setting(
        Flag("N", _SEARCH, "How long to wait."),
        parse_count,
        Trait.STORED | Trait.SAME_IN_MERGE | Trait.SAME_IN_COMPARISON,
        commands=("rank",),
        gt=0,
    )
"""
USES_OF_NEW_SETTING = """
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

import fuzzcore
from fuzzcore.cli.main import app
from fuzzcore_corpora import DEMO_CAMPAIGN

for command, has_flag in (("run", True), ("rank", True), ("resume", False)):
    assert ("How long to wait." in CliRunner().invoke(app, [command, "-h"]).output) == has_flag
assert "patience: How long to wait." in fuzzcore.run.__doc__

with pytest.raises(fuzzcore.InputError, match="--patience cannot be 0"):
    fuzzcore.run(DEMO_CAMPAIGN, corpus="zero", patience=0)
for corpus, patience in (("a", "3"), ("b", 4)):
    fuzzcore.run(DEMO_CAMPAIGN, corpus=corpus, samples=20, max_seeds=10, patience=patience)
assert fuzzcore.open("a").header.settings["patience"] == 3

with pytest.raises(fuzzcore.InputError, match="'patience' cannot change"):
    fuzzcore.resume("a", patience=5)
with pytest.raises(fuzzcore.InputError, match="--patience was 3"):
    fuzzcore.run(DEMO_CAMPAIGN, corpus="a", max_seeds=10, patience=5, resume=True)
with pytest.raises(fuzzcore.InputError, match="--patience is . in one and . in the other"):
    fuzzcore.merge(["a", "b"], "both")
with pytest.raises(fuzzcore.InputError, match="--patience: 3 against 4"):
    fuzzcore.compare(["a", "b"], fail_if_worse=True)
fuzzcore.write_report("a")
assert re.search("fuzzcore run .* --patience 3", Path("report.html").read_text("utf-8"))
"""


def test_one_declaration_adds_a_setting_everywhere():
    # The copy is in the current folder, so the script imports it in place of the real package.
    shutil.copytree(Path(fuzzcore.__file__).parent, "fuzzcore")
    file, first = Path("fuzzcore/settings", Path(declarations.__file__).name), "\n    corpus: Path"
    file.write_text(file.read_text("utf-8").replace(first, NEW_SETTING + first), "utf-8")
    command = [sys.executable, "-c", USES_OF_NEW_SETTING]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_every_command_in_a_declaration_exists():
    commands = {command.callback.__name__ for command in app.registered_commands}
    declared = {name for setting in SETTINGS.values() for name in setting.commands}
    assert declared - commands == {"vnnlib"}


@pytest.mark.parametrize(
    ("trait", "needed"),
    [
        (Trait.SAME_IN_MERGE, Trait.STORED),
        (Trait.SAME_IN_COMPARISON, Trait.STORED | Trait.AS_TYPED),
        (Trait.REMEMBERED, Trait.RESUMABLE),
    ],
)
def test_a_trait_comes_with_one_that_it_needs(trait, needed):
    assert [name for name in settings_with(trait) if not SETTINGS[name].traits & needed] == []


def test_what_campaigns_must_share_cannot_change_on_resume():
    assert not set(settings_with(Trait.SAME_IN_MERGE)) & set(settings_with(Trait.RESUMABLE))


def test_a_corpus_stores_no_path():
    assert settings_with(Trait.STORED | Trait.PATH) == []
    assert settings_with(Trait.STORED | Trait.MAYBE_PATH) == []


def test_every_default_is_a_valid_value():
    defaults = {name: value for name, value in vars(Settings()).items() if value is not None}
    assert parse_settings(defaults) == defaults


def test_two_campaigns_share_no_default_list():
    Settings().plugin.append("plugin.py")
    assert Settings().plugin == []


def test_a_campaign_file_gives_paths_relative_to_itself():
    Path("sub").mkdir()
    Path("sub/names.txt").touch()
    lines = 'model = "net.py:make"', 'classes = "names.txt"', 'label = "kind"', 'log = "a.jsonl"'
    Path("sub/campaign.toml").write_text("\n".join(lines))
    assert parse_for_run({"model": "sub/campaign.toml"}) == {
        "model": "sub/net.py:make",
        "classes": "sub/names.txt",
        "label": "kind",
        "log": Path("sub/a.jsonl"),
    }


def test_only_resume_changes_the_radius_and_nothing_the_norm():
    assert parse_for_resume({"time": "2m"}) == {"time": 120}
    assert parse_for_resume({"radius": 1}, may_change=True) == {"radius": 1}
    with pytest.raises(fuzzcore.InputError, match="cannot change 'radius'"):
        parse_for_resume({"radius": 1})
    with pytest.raises(fuzzcore.InputError, match="'norm' cannot change"):
        parse_for_resume({"norm": "l1"}, may_change=True)


@pytest.mark.parametrize(
    "command",
    "run resume merge prune coverage replay minimize rank adequacy sweep verify harden".split(),  # noqa: SIM905
)
def test_a_docstring_describes_each_setting_once(command):
    described = re.findall(r"^    (\w+): ", inspect.getdoc(getattr(fuzzcore, command)), re.M)
    assert [name for name in settings_of(command) if described.count(name) != 1] == []
