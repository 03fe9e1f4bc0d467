"""The checks that run before a campaign, so that a wrong set-up is refused and not fuzzed."""
