"""The former lists of settings, for the modules that still import them."""

from fuzzcore.settings.declarations import EXTRA_MODELS, settings_of

OTHERS = EXTRA_MODELS
MACHINE = ("device", "threads", "batch_size", "rate")
TEST_SET, COVERAGE, REPLAY, MINIMIZE, SWEEP, VERIFY, VNNLIB, HARDEN = map(
    settings_of, ("rank", "coverage", "replay", "minimize", "sweep", "verify", "vnnlib", "harden")
)
