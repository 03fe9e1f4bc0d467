"""What the commands share whose driver takes the search's place: `conditions` and the proofs."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from fuzzcore.campaign.loading import LoadedModels
from fuzzcore.campaign.model_change import require_same_weights
from fuzzcore.campaign.model_paths import load_stored_models, stored_settings
from fuzzcore.campaign.run import require_same_campaign
from fuzzcore.campaign.seeds import SeedLoader, SeedReading
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.storage.lmdb import Store
from fuzzcore.engine.budget import Limits
from fuzzcore.errors import InputError
from fuzzcore.settings.declarations import Settings

#: Gives the store to write to, or None without a corpus. Nothing is written before it is entered.
Storing = AbstractContextManager[Store | None]


def pop_limits(given: dict[str, Any]) -> Limits:
    """Take this command's own limits out of its settings, and refuse those of a search."""
    if key := min(given.keys() & {"plateau", "workers", "cluster"}, default=None):
        raise InputError(f"--{key} does not apply to a corpus without a search.", "Leave it out.")
    return Limits(*(given.pop(name, None) for name in ("samples", "queries", "time")))


def load_same_campaign(
    source: Corpus,
    given: Mapping[str, Any],
    settings: Settings,
    read: SeedReading = SeedLoader.seeds,
) -> LoadedModels:
    """Load a corpus's models. Raise `InputError` unless `given` names its model and its seeds."""
    header = source.header
    models = load_stored_models(header, settings, command=["resume", source.path])
    require_same_weights(header, models)
    # The user need not repeat --max-seeds.
    inherited = {key: value for key, value in stored_settings(header).items() if key == "max_seeds"}
    require_same_campaign(source, inherited | dict(given), models.registry, models.target, read)
    return models
