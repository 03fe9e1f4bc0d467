"""`fuzzcore adequacy`: how often a test set notices a small fault in a model or in its training."""

from collections.abc import Mapping
from typing import Any

from fuzzcore.errors import InputError
from fuzzcore.settings.declarations import Settings
from fuzzcore.settings.parsing import parse_for_command
from fuzzcore.testsets.mutation_score import Adequacy, model_level_score
from fuzzcore.testsets.source_score import source_level_score
from fuzzcore.util.parsing import parse_share, positive_count
from fuzzcore.util.result import Progress, no_progress


def adequacy(
    flags: Mapping[str, Any],
    mutants: object,
    share: object,
    train: object,
    progress: Progress = no_progress,
) -> Adequacy:
    """Return a test set's source-level score if there is a `train`, or else its model-level score.

    The arguments are as the user gave them, and are not yet parsed.
    """
    settings = Settings(**parse_for_command("adequacy", flags))
    count = positive_count("mutants", mutants, most=10**6)
    try:
        changed_share = parse_share(share)
    except ValueError as error:
        raise InputError(f"--share cannot be {share!r}.", f"{error}.".capitalize()) from None
    if train is not None:
        return source_level_score(settings, train, count, changed_share, progress)
    if settings.profile is not None:
        raise InputError(
            "--profile would have no effect: it is the training data for --train.",
            "Add --train FILE.py:NAME, or leave --profile out.",
        )
    return model_level_score(settings, count, changed_share, progress)
