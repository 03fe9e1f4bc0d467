"""Checks to call from your own tests. Each raises `AssertionError` if it fails.

`assert_fixed` tests a model on a corpus's findings. The `check_` functions test a component.
"""

from fuzzcore.testing.conformance import (
    assert_fixed,
    check_mutator,
    check_oracle,
    check_scheduler,
    check_task,
    check_tracker,
)

__all__ = [
    "assert_fixed",
    "check_mutator",
    "check_oracle",
    "check_scheduler",
    "check_task",
    "check_tracker",
]
