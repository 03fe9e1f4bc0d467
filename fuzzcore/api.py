"""The commands that run a model, from Python. Flags are keywords, with underscores."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import torch

from fuzzcore.campaign import resume as pruning
from fuzzcore.campaign.merge import merge as merge_corpora
from fuzzcore.campaign.resume import resume as resume_corpus
from fuzzcore.campaign.run import run as run_campaign
from fuzzcore.campaign.runner import Extensions
from fuzzcore.campaign.settings import RunOptions, parse_settings, parse_user_settings
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.summary import Measurement, Summary
from fuzzcore.testsets import mutation_score as scoring
from fuzzcore.testsets import rank as ranking
from fuzzcore.testsets.coverage import measure
from fuzzcore.triage.minimize import run as driver
from fuzzcore.triage.replay import Replay, replay_into
from fuzzcore.verification import run as proofs
from fuzzcore.verification.job import Proofs, Verification
from fuzzcore.verification.run import check_proofs
from fuzzcore.workers.coordinator import start_workers

if TYPE_CHECKING:
    from fuzzcore.hardening.harden import Hardening

#: What running a campaign needs from the packages above `campaign`.
EXTENSIONS = Extensions(check_proofs, start_workers)

_Path = str | os.PathLike[str]


# A caller's inference mode would rule out gradients.
@torch.inference_mode(False)
def run(model: object, seeds: object = None, **settings: Any) -> Summary:
    """Run a new campaign into the folder `corpus=`, and return its totals.

    `model` is an `nn.Module`, MODEL as on the command line, or a campaign's TOML file. `seeds` is
    `(x, y)` or `x`, as arrays or tensors, or a path. A module is run in eval mode and is left as
    it was found. On Ctrl-C the campaign is saved before KeyboardInterrupt is raised.
    """
    given = parse_user_settings({"model": model, "seeds": seeds, **settings})
    return run_campaign(given, (), EXTENSIONS)


@torch.inference_mode(False)
def resume(source: _Path | None = None, corpus: _Path | None = None, **settings: Any) -> Summary:
    """Go on with a campaign. Limits count from now; without any, it finishes its budget.

    With `corpus=` it goes on in that new folder, as a pack must. A model or plugin that was an
    object, not a file, must be passed again.
    """
    into = None if corpus is None else Path(corpus).expanduser()
    opened, given = Corpus(source or corpus or ""), parse_settings(RunOptions, settings)
    if not opened.header.components.searching:
        return proofs.resume_proofs(opened, given, into)
    return resume_corpus(opened, given, (), EXTENSIONS, into)


def merge(sources: Iterable[_Path], corpus: _Path, **settings: Any) -> Summary:
    """Unite corpora and packs in the folder `corpus`, which is new or one of them."""
    paths = [Path(source).expanduser() for source in sources]
    return merge_corpora(paths, Path(corpus).expanduser(), parse_settings(RunOptions, settings))


@torch.inference_mode(False)
def prune(corpus: _Path, **settings: Any) -> pruning.Pruning:
    """Cut a campaign's queue down to what its coverage needs."""
    return pruning.prune(Corpus(corpus), parse_settings(RunOptions, settings))


def coverage(model: object, seeds: object, **settings: Any) -> Measurement:
    """How much of the model a test set covers, in all and by layer. Nothing is written."""
    return measure({"model": model, "seeds": seeds, **settings})


def replay(corpus: _Path, *, junit: _Path | None = None, **settings: Any) -> Replay:
    """Which findings still fail, on the campaign's model or on `model=`. Nothing is changed."""
    file = None if junit is None else Path(junit).expanduser()
    return replay_into(file, Path(corpus).expanduser(), settings)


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


@torch.inference_mode(False)
def sweep(model: object, seeds: object, **settings: Any) -> Proofs:
    """Run every distinct result of the transformation `mutator=`, and give each seed a verdict."""
    return proofs.sweep({"model": model, "seeds": seeds, **settings})


@overload
def verify(model: object, *, vnnlib: _Path, **settings: Any) -> Verification: ...
@overload
def verify(model: object, seeds: object, **settings: Any) -> Proofs: ...
@torch.inference_mode(False)
def verify(
    model: object,
    seeds: object = None,
    *,
    vnnlib: _Path | None = None,
    bounds: str | None = None,
    **settings: Any,
) -> Proofs | Verification:
    """Prove or refute the property in `vnnlib`, or each seed's L-infinity ball of `radius=`."""
    file = None if vnnlib is None else Path(vnnlib).expanduser()
    return proofs.verify({"model": model, "seeds": seeds, **settings}, file, bounds)


@torch.inference_mode(False)
def harden(
    corpus: _Path,
    output: _Path,
    *,
    method: str = "denoise",
    denoiser: str | None = None,
    clean: object = None,
    steps: int | None = None,
    **settings: Any,
) -> "Hardening":
    """Train a defence on the findings, write it as the ONNX file `output`, and measure it."""
    from fuzzcore.hardening.harden import Plan, harden  # onnx is slow to import

    plan = Plan(Path(output).expanduser(), method, denoiser, clean, steps)
    return harden(Path(corpus).expanduser(), plan, settings)
