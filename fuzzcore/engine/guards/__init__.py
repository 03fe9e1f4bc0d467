"""The engine trusts no component: each call is checked here, and a fault names its author."""

from fuzzcore.engine.guards.base import Guarded
from fuzzcore.engine.guards.mutator import GuardedMutator
from fuzzcore.engine.guards.oracle import GuardedOracle
from fuzzcore.engine.guards.scheduler import GuardedScheduler
from fuzzcore.engine.guards.tracker import GuardedTracker

__all__ = ["Guarded", "GuardedMutator", "GuardedOracle", "GuardedScheduler", "GuardedTracker"]
