"""Campaigns from Python. Flags are keywords, with underscores."""

import os
from typing import Any

import torch

from fuzzcore.campaign.measure import measure
from fuzzcore.campaign.resume import resume as resume_corpus
from fuzzcore.campaign.settings import user_settings
from fuzzcore.campaign.start import start
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.summary import Measurement, Summary


# A caller's inference mode would rule out gradients.
@torch.inference_mode(False)
def run(model: object, seeds: object = None, **settings: Any) -> Summary:
    """Run a new campaign into the folder `corpus=`, and return its totals.

    `model` is an `nn.Module`, MODEL as on the command line, or a campaign's TOML file. `seeds` is
    `(x, y)` or `x`, as arrays or tensors, or a path. A module is run in eval mode and is left as
    it was found. On Ctrl-C the campaign is saved before KeyboardInterrupt is raised.
    """
    return start(user_settings({"model": model, "seeds": seeds, **settings}))


@torch.inference_mode(False)
def resume(corpus: str | os.PathLike[str], **settings: Any) -> Summary:
    """Go on with a campaign. Limits count from now; without any, it finishes its budget.

    A model or plugin that was an object, not a file, must be passed again.
    """
    return resume_corpus(Corpus(corpus), settings)


def coverage(model: object, seeds: object, **settings: Any) -> Measurement:
    """How much of the model a test set covers, in all and by layer. Nothing is written."""
    return measure({"model": model, "seeds": seeds, **settings})
