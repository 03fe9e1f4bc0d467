"""Preparing the trackers, and warning of coverage that would say nothing."""

from collections.abc import Sequence

from fuzzcore.campaign.harness import Harness
from fuzzcore.engine.coverage import show_profile
from fuzzcore.engine.guards import GuardedOracle, GuardedTracker
from fuzzcore.errors import InputError, log

_SATURATED = 0.9


def prepare_trackers(
    harness: Harness, trackers: Sequence[GuardedTracker], oracles: Sequence[GuardedOracle] = ()
) -> None:
    """Refuse --layers and --profile where nothing uses them, and show the trackers the profile."""
    settings, reads_layers = harness.settings, any(each.component.reads for each in trackers)
    is_used = {
        "layers": reads_layers or any(oracle.component.reads for oracle in oracles),
        "profile": any(tracker.needs_profile for tracker in trackers),
    }
    for name in is_used:
        if not is_used[name] and getattr(settings, name) is not None:
            raise InputError(
                f"--{name} would have no effect: no coverage criterion here uses it.",
                "Leave it out, or name one that does, such as --coverage kmnc.",
            )
    if reads_layers and not settings.layers and len(harness.setup.layers) == 1:
        log.warning(
            "no activation function was seen in the model, so only its outputs count for "
            "coverage.\nName other layers with --layers. TorchScript hides them all."
        )
    show_profile(harness.target, trackers, harness.profile)


def warn_of_saturation(trackers: Sequence[GuardedTracker]) -> None:
    """Warn of each tracker that is nearly full. Call it when they have seen only the seeds."""
    for tracker in trackers:
        covered, total = tracker.coverage().values()
        if covered and total and covered >= _SATURATED * total:
            log.warning(
                f"the seeds alone saturate '{tracker.name}': they cover {covered:,} of {total:,}.\n"
                "It can neither guide a search nor tell test sets apart. Make it stricter "
                f"(see `fuzzcore plugins`), or use a finer criterion, such as kmnc with a large k."
            )
