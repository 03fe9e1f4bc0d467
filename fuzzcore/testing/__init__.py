"""For tests of your own: of a model, and of a plugin. Each raises AssertionError."""

from fuzzcore.testing.conformance import (
    check_mutator,
    check_oracle,
    check_scheduler,
    check_task,
    check_tracker,
)
from fuzzcore.testing.regression import assert_fixed

__all__ = [
    "assert_fixed",
    "check_mutator",
    "check_oracle",
    "check_scheduler",
    "check_task",
    "check_tracker",
]
