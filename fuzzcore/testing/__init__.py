"""Checks to call from your own tests. Each raises `AssertionError` if it fails.

`assert_fixed` tests a model on a corpus's findings. The `check_` functions test a component. The
`make_` functions let your own tests call a component outside a campaign.
"""

from fuzzcore.testing.conformance import (
    assert_fixed,
    check_mutator,
    check_oracle,
    check_scheduler,
    check_task,
    check_tracker,
)
from fuzzcore.testing.unit import make_mutants, make_setup, make_trial

__all__ = [
    "assert_fixed",
    "check_mutator",
    "check_oracle",
    "check_scheduler",
    "check_task",
    "check_tracker",
    "make_mutants",
    "make_setup",
    "make_trial",
]
