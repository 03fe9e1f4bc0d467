"""Run these after `pip install .`: the package is found by its entry point."""

import fuzzcore
from fuzzcore.testing import check_mutator, check_oracle, check_task, check_tracker
from fuzzcore_corpora import DEMO_CAMPAIGN


def test_each_component_conforms():
    check_mutator("scanlines")
    check_oracle("confident:above=0.6")
    check_tracker("podium")
    check_task("shortlist:length=3")


def test_together_they_find_confident_mistakes(tmp_path):
    parts = {"mutator": "scanlines", "oracle": "confident", "coverage": "podium"}
    summary = fuzzcore.run(DEMO_CAMPAIGN, corpus=tmp_path, radius=6, samples=5000, rng=1, **parts)
    findings = list(fuzzcore.open(tmp_path).findings())
    assert findings
    assert all(each.predicted != each.label and each.confidence > 0.9 for each in findings)
    assert summary.queue > 0
