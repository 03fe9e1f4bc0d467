"""The commands that run a model on findings or on a test set, from Python."""

import os
from pathlib import Path
from typing import Any

import torch

from fuzzcore.triage import adequacy as scoring
from fuzzcore.triage import junit as xml
from fuzzcore.triage import rank as ranking
from fuzzcore.triage import replay as replaying
from fuzzcore.triage.minimize import driver

_Path = str | os.PathLike[str]


def replay(corpus: _Path, *, junit: _Path | None = None, **settings: Any) -> replaying.Replay:
    """Which findings still fail, on the campaign's model or on `model=`. Nothing is changed."""
    file = None if junit is None else Path(junit).expanduser()
    return xml.replay_into(file, Path(corpus).expanduser(), settings)


@torch.inference_mode(False)
def minimize(corpus: _Path, **settings: Any) -> driver.Minimization:
    """Move each finding as close to its seed as it will go, in place."""
    return driver.minimize(Path(corpus).expanduser(), settings)


def rank(
    model: object, seeds: object, *, top: int | str | None = None, **settings: Any
) -> ranking.Ranking:
    """Order inputs by how likely the model is to be wrong. `top` is a number, or as "5%"."""
    return ranking.rank({"model": model, "seeds": seeds, **settings}, top)


def adequacy(
    model: object, seeds: object, *, mutants: int = 20, share: float | str = "1%", **settings: Any
) -> scoring.Adequacy:
    """A test set's mutation score, from up to `mutants` copies of the model by each operator."""
    return scoring.adequacy({"model": model, "seeds": seeds, **settings}, mutants, share)
