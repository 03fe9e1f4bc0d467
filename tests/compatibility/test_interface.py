"""What is promised, and what the manual says of it."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_no_promise_is_broken_and_the_reference_is_that_of_the_code():
    tool = runpy.run_path(str(ROOT / "tools/make_reference.py"))
    texts, promised = tool["texts"](), tool["INTERFACE"]
    gone = set(promised.read_text("utf-8").splitlines()) - set(texts[promised].splitlines())
    assert not gone, "programs may rely on these"
    for path, text in texts.items():
        assert path.read_text("utf-8") == text, "run tools/make_reference.py"


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fuzzcore", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "pydantic", "lmdb"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_of_the_manual_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.S)
    for file, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", prose)):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
