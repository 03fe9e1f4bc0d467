"""For tests of your own: of a model, and of a plugin. Each raises AssertionError."""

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
