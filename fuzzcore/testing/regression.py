"""Old findings as a regression test."""

import os
from typing import Any

import fuzzcore
from fuzzcore.report.results import replay_lines


def assert_fixed(corpus: str | os.PathLike[str], model: object = None, **settings: Any) -> None:
    """Raise AssertionError if `model` fails on any finding that is not dismissed."""
    __tracebackhide__ = True  # for pytest
    result = fuzzcore.replay(corpus, model=model, **settings)
    if result.still_failing:
        raise AssertionError("\n".join(replay_lines(result)))
