"""The same --rng gives the same findings and counters as when the campaigns were recorded."""

import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[2] / "tools/record_campaigns.py"
#: The tool's exit code on a machine that rounds differently even without fuzzcore.
CANNOT_COMPARE = 77


def test_the_campaigns_give_the_recorded_results():
    check = subprocess.run([sys.executable, TOOL, "--check"], capture_output=True, text=True)
    if check.returncode == CANNOT_COMPARE:
        pytest.skip(check.stdout)
    assert check.returncode == 0, check.stdout + check.stderr
