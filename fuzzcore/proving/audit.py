"""Checks on a sweep: that its cases cover a campaign's, and that its stored proofs still hold."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from fuzzcore.corpus.claims import Standing
from fuzzcore.engine.transformation import Transformation
from fuzzcore.errors import InputError
from fuzzcore.proving.job import Job
from fuzzcore.target.model import Model, definition_digest

#: The values in all the images that are drawn, which bound their number.
_DRAWN_VALUES, _FEWEST_DRAWS, _MOST_DRAWS = 2**20, 16, 2048
_CASES_RUN_AGAIN = 8


def require_complete(job: Job, seed: int, cases: Tensor) -> None:
    """Refuse a list of cases that lacks an image which a campaign draws for this seed."""
    setup, component = job.engine.setup, job.mutator.component
    assert isinstance(component, Transformation)
    count = max(_FEWEST_DRAWS, min(_MOST_DRAWS, _DRAWN_VALUES // setup.space.size))
    with job.mutator.blamed():
        drawn = component.draw(count, torch.Generator(setup.device).manual_seed(0))
    listed = {tuple(row) for row in cases[torch.isin(cases[:, 0], drawn[:, 0])].tolist()}
    drawn = drawn[[tuple(row) not in listed for row in drawn.tolist()]]
    if not len(drawn):
        return

    def digests(parameters: Tensor) -> list[bytes]:
        ids = torch.full((len(parameters),), seed, device=setup.device)
        images = setup.space.snap(job.mutator.apply(setup.seeds.inputs(ids), parameters))
        compact = setup.space.compact(images).cpu().contiguous().numpy()
        return [hashlib.sha256(image.data).digest() for image in compact]

    missing = dict(zip(digests(drawn), drawn.tolist(), strict=True))
    # A draw usually equals a case with a neighbouring amount, so those are tried first.
    amounts, order = cases[:, 0].double().sort()
    above = torch.searchsorted(amounts, drawn[:, 0].double().contiguous())
    neighbours = [cases[order[(above - step).clamp(0, len(cases) - 1)]] for step in (0, 1)]
    for part in (*neighbours, *cases.split(len(drawn))):
        for digest in digests(part):
            missing.pop(digest, None)
        if not missing:
            return
    raise InputError(
        f"the mutator '{job.mutator.name}' cannot be swept: a campaign draws an image, at "
        f"{job.mutator.describe(next(iter(missing.values())))}, that none of its cases gives.",
        "Make its `critical` list every amount, and whatever else `apply` leaves to chance. "
        + job.mutator.how_to_sweep(),
    )


def rivals_digest(job: Job) -> str | None:
    """Of the code of the models of --against, if there are any."""
    rivals = job.engine.examiner.target.rivals
    return "".join(definition_digest(Model(rival.module)) for rival in rivals) or None


def passed_cases_still_pass(job: Job) -> bool:
    """Run a few of each seed's finished cases again, spread over its range."""
    setup, seeds, target = job.engine.setup, job.claim.seeds, job.engine.examiner.target
    has_passed = np.isin(seeds["standing"], [Standing.OPEN, Standing.PROVED]) & (seeds["cases"] > 0)
    ids, parameters = [], []
    for seed in np.flatnonzero(has_passed & job.usable).tolist():
        cases = job.mutator.critical(setup.seeds.inputs(slice(seed, seed + 1))[0])
        cases = cases[: int(seeds["cursor"][seed])]
        count = min(_CASES_RUN_AGAIN, 1 + int(seeds["cases"][seed]) // 4)
        # The most extreme case is always among them, and for more cases both ends of the range.
        places = torch.linspace(0, len(cases) - 1, count - 1, device=cases.device).round().long()
        parameters += [cases[-1:], cases[cases[:, 0].argsort()[places]]]
        ids += [seed] * count
    if not ids:
        return True
    every = torch.tensor(ids, device=setup.device), torch.cat(parameters)
    for own, notes in zip(*(each.split(target.step_rows) for each in every), strict=True):
        images = setup.space.snap(job.mutator.apply(setup.seeds.inputs(own), notes))
        samples = job.mutator.admitted(job.samples(images, own, notes))
        for _, _, results in job.engine.isolator.examine(samples) if samples else ():
            if results.failed.any() or results.abstained.any():
                return False
    return True
