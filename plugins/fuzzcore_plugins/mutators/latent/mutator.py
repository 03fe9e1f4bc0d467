"""The search near each seed's code."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

import fuzzcore
from fuzzcore_plugins.mutators.latent.fitting import (
    distances,
    fit_codes,
    linearise,
    usual_distance,
)

#: A code may go at most this share of the way to the nearest code of a seed of another class.
_SHARE_OF_WAY = 1 / 3
#: The most seeds that each decoding is compared with.
_MOST_SEEDS_COMPARED = 4096
#: An *attempt* is this many steps towards one goal, by gradients or by probes. Each gives a mutant.
_GRADIENT_STEPS, _PROBING_STEPS = 8, 24
#: An attempt reaches the limit after this many steps, so that an early failure is a near one.
#: Later steps shrink, which averages out the error of the probes.
_GROWING_STEPS = 4
#: The length of an early step, and the distance of a probe from its point, as shares of the limit.
_STEP_LENGTH, _PROBE_DISTANCE = 0.5, 0.25
#: Without gradients, a step takes a probe for every `_VALUES_PER_PROBE` values of a code, and at
#: least `_FEWEST_PROBES`.
_VALUES_PER_PROBE, _FEWEST_PROBES = 4, 8
#: The most goals of one seed. Attempts take them in turn, the nearest first.
_MOST_GOALS = 10
#: An unbroken seed gets this many times the attempts of a broken one.
_PATIENCE = 4
#: The attributes that survive a resume.
_STATE = ("codes", "spreads", "errors", "radii", "goals", "offsets", "visits")


class Latent(fuzzcore.Mutator):
    """Fit each seed's code in the latent space of --generator, and search near that code.

    It follows the task's margins, by the model's gradients or else by probes. It leaves out a seed
    whose decoding is far from it, or is already answered wrongly. Check the findings' labels.

    limit: how far a code may move, in standard deviations of the seeds' codes (L2).
    fit: how far a seed's decoding may be from it, as a share of the usual distance between seeds.
    size: the number of values in a code, if the generator does not say.
    fit_steps: the steps of descent that fit each seed's code.
    """

    any_task = uses_generator = needs_review = from_seeds = True
    #: The notes are the distance that the code has moved, and the error of the seed's fit.
    note_size = 2

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        limit: Annotated[float, Field(gt=0, lt=1e6)] = 0.5,
        fit: Annotated[float, Field(gt=0, lt=1e6)] = 0.3,
        size: Annotated[int, Field(ge=1)] | None = None,
        fit_steps: Annotated[int, Field(ge=1)] = 100,
    ) -> None:
        setup.require_goals()
        self._setup, self._limit, self._fit, self._fit_steps = setup, limit, fit, fit_steps
        self.limits = (
            f"the generator's decoding of the seed's code, moved in the latent space by up to "
            f"{limit:g} standard deviations of the seeds' codes (L2)"
        )
        if setup.task_plugin.has_classes:
            self.limits += " and at most a third of the way to a seed of another class"
        self.is_worthwhile, self.queries = setup.generator is not None, 1
        #: The probes for one step, or 0 if the model has gradients.
        self._probes = 0
        if setup.generator:
            setup.generator.start(size)
            try:
                setup.require_gradients()
            except fuzzcore.Unavailable:
                probes = setup.generator.size // _VALUES_PER_PROBE
                self.queries = self._probes = max(_FEWEST_PROBES, probes)
        self._steps = _PROBING_STEPS if self._probes else _GRADIENT_STEPS
        empty = torch.empty(0, device=setup.device)
        #: `[seeds, size]`: the fitted codes. `[size]`: their standard deviations.
        self._codes = self._spreads = empty
        #: `[seeds]`: each fit's error, and each seed's own limit. That is 0 if it is left out.
        self._errors = self._radii = empty
        #: `[seeds, goals]`: the goals of each seed, padded with -1.
        self._goals = empty
        #: `[seeds, size]`: how far each seed's attempt has come, in `_spreads`.
        self._offsets = empty
        #: `[seeds]`: the steps that each seed has had.
        self._visits = empty

    def prepare(self, seed_ids: Tensor, step: fuzzcore.Step) -> Tensor:
        if not len(self._codes):
            self._fit_seeds(step)
        task, is_close = self._setup.task_plugin, self._errors <= self._fit
        count = min(_MOST_GOALS, task.goals_per_seed)
        goals = seed_ids.new_full((len(self._codes), count), -1)
        for ids in seed_ids[is_close[seed_ids]].split(self._generator.batch_size):
            if len(ids):
                trial = step.judge(self._decode(self._codes[ids], ids), ids, "transform")
                is_wrong = trial.failed | trial.abstained
                goals[ids] = task.nearest_goals(trial, count).masked_fill(is_wrong[:, None], -1)
        self._goals, self._radii = goals, self._own_limits(is_close) * (goals[:, 0] >= 0)
        self._offsets, self._visits = torch.zeros_like(self._codes), torch.zeros_like(goals[:, 0])
        is_kept = self._radii[seed_ids] > 0
        self._report_exclusions(is_close[seed_ids], is_kept)
        return is_kept

    def pick_parents(
        self, queue: fuzzcore.Queue, count: int, rng: torch.Generator
    ) -> Tensor | None:
        if not len(self._radii):
            return None
        seed_ids = queue.seed_ids
        # A seed's turn comes by its finished attempts, so that an attempt is not left half done.
        attempts = self._visits[seed_ids] // self._steps * torch.where(queue.broken, _PATIENCE, 1)
        order = attempts.argsort(stable=True)
        order = order[self._radii[seed_ids[order]] > 0]
        return order[:count] if len(order) else None

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> fuzzcore.Mutants:
        if not len(self._radii):  # A salvage may have lost the state.
            self.prepare(torch.arange(len(self._setup.seeds), device=step.rng.device), step)
        # A second mutant of one seed would only repeat the step of the first.
        ids = parents.seed_ids
        is_first = ~(ids[:, None] == ids).tril(-1).any(1)
        rows = (is_first & (self._radii[ids] > 0)).nonzero()[:, 0]
        queries = torch.zeros_like(ids).index_fill_(0, rows, self.queries)
        if not len(ids := ids[rows]):
            return fuzzcore.Mutants(parents.inputs[:0], rows, parents.notes[:0], queries)
        offsets = self._advance(ids, step)
        inputs = self._decode(self._codes[ids] + offsets * self._spreads, ids)
        self._offsets[ids] = offsets
        self._visits[ids] += 1
        notes = torch.stack([offsets.norm(dim=1), self._errors[ids]], 1)
        return fuzzcore.Mutants(inputs, rows, notes, queries)

    def admits(self, samples: fuzzcore.Samples) -> Tensor:
        moved, errors = samples.notes.unbind(1)
        limits = self._radii[samples.seed_ids] if len(self._radii) else self._limit
        is_valid = (moved <= limits * (1 + 1e-5)) & (errors <= self._fit)
        return is_valid & self._is_nearest_its_class(samples)

    def describe(self, notes: Sequence[float]) -> str:
        return f"code moved by {notes[0]:.2g} (fit {notes[1]:.2g}); check the label"

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, f"_{name}") for name in _STATE}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _STATE:
            setattr(self, f"_{name}", state[name])

    def merge_state(self, state: dict[str, Any]) -> None:
        if len(self._visits) < len(state["visits"]):
            self.load_state_dict(state)
        elif len(state["visits"]):
            is_ahead = state["visits"] > self._visits
            self._offsets[is_ahead] = state["offsets"][is_ahead]
            self._visits[is_ahead] = state["visits"][is_ahead]

    @property
    def _generator(self) -> fuzzcore.Generator:
        assert self._setup.generator
        return self._setup.generator

    def _decode(self, codes: Tensor, seed_ids: Tensor) -> Tensor:
        with torch.no_grad():
            return self._valid(self._generator.decode(codes), seed_ids)

    def _valid(self, decodings: Tensor, seed_ids: Tensor) -> Tensor:
        """Return decodings as valid inputs. One with NaN becomes its seed, which is no sample."""
        space, seeds = self._setup.space, self._setup.seeds.inputs(seed_ids)
        is_finite = decodings.flatten(1).isfinite().all(1).view(-1, *[1] * len(space.shape))
        return space.snap(space.hold(decodings.where(is_finite, seeds), seeds))

    def _fit_seeds(self, step: fuzzcore.Step) -> None:
        """Set `_codes`, `_errors` and `_spreads`. Refuse a generator that fits under two seeds."""
        setup, usual = self._setup, usual_distance(self._setup)
        if not usual > 0:
            raise fuzzcore.InputError(
                "its limit is a share of how far the seeds' codes differ, and no two seeds differ.",
                "Give it more seeds.",
            )
        fuzzcore.log.info(f"fitting the generator's codes to {len(setup.seeds):,} seeds.")
        codes, errors = fit_codes(setup, self._fit_steps, step), []
        for ids in torch.arange(len(codes), device=codes.device).split(self._generator.batch_size):
            with torch.no_grad():
                raw = self._generator.decode(codes[ids])
            gaps = distances(setup.space, self._valid(raw, ids), setup.seeds.inputs(ids)) / usual
            errors.append(gaps.where(raw.flatten(1).isfinite().all(1), torch.inf))
        all_errors = torch.cat(errors)
        close = codes[all_errors <= self._fit]
        if len(close.unique(dim=0)) < 2:
            raise fuzzcore.InputError(
                f"the generator reproduces only {len(close)} of the {len(codes):,} seeds. Its "
                f"median error is {all_errors.median():.2g} of the usual distance between two "
                f"seeds, and fit={self._fit:g}.",
                f"Check its weights, and that its output is like a seed: {setup.space}. "
                "Its options mean=, std= and bgr= convert the output. "
                "Or raise the mutator's fit_steps= or fit=.",
            )
        self._codes, self._errors, self._spreads = codes, all_errors, close.std(0)

    def _is_nearest_its_class(self, samples: fuzzcore.Samples) -> Tensor:
        """Return `[rows]` bool: False for a decoding that looks more like a seed of another class.

        A generator may jump to another class between two codes that are near each other.
        """
        setup, is_kept = self._setup, torch.ones_like(samples.seed_ids, dtype=torch.bool)
        if not setup.task_plugin.has_classes:
            return is_kept
        points = setup.space.scale(samples.inputs).flatten(1)
        own = (points - setup.space.scale(samples.seeds).flatten(1)).norm(dim=1, keepdim=True)
        for ids in setup.seeds.some(_MOST_SEEDS_COMPARED).split(64):
            gaps = torch.cdist(points, setup.space.scale(setup.seeds.inputs(ids)).flatten(1))
            is_kept &= ((gaps > own) | (samples.labels[:, None] == setup.seeds.labels[ids])).all(1)
        return is_kept

    def _own_limits(self, is_close: Tensor) -> Tensor:
        """Return `[seeds]`: the limit, or less near the code of a seed of another class."""
        radii = torch.full_like(self._errors, self._limit)
        if self._setup.task_plugin.has_classes:
            points = (self._codes - self._codes[is_close].mean(0)) / self._spreads
            points, labels = points.nan_to_num(0, 0, 0), self._setup.seeds.labels
            for ids in torch.arange(len(radii), device=radii.device).split(256):
                gaps = torch.cdist(points[ids], points[is_close])
                gaps.masked_fill_(labels[ids, None] == labels[is_close], torch.inf)
                radii[ids] = radii[ids].minimum(_SHARE_OF_WAY * gaps.amin(1))
        return radii

    def _report_exclusions(self, is_close: Tensor, is_kept: Tensor) -> None:
        """Say how many of the seeds in use are left out, and why. Refuse if that is all of them."""
        far, wrong = int((~is_close).sum()), int((is_close & ~is_kept).sum())
        cause = (
            f"{far + wrong:,} of {len(is_kept):,} seeds are left out of the latent search: the "
            f"generator does not reproduce {far:,} (fit={self._fit:g}), and the model already "
            f"fails on its reproduction of {wrong:,}."
        )
        hint = "A better generator, or a larger fit_steps=, leaves out fewer."
        if not is_kept.any():
            raise fuzzcore.InputError(cause, hint)
        if not is_kept.all():
            fuzzcore.log.warning(f"{cause}\nThey count against a gate. {hint}")

    def _advance(self, ids: Tensor, step: fuzzcore.Step) -> Tensor:
        """Return `[rows, size]`: these seeds' offsets after the next step of their attempts."""
        attempts, done = (
            self._visits[ids, None] // self._steps,
            self._visits[ids, None] % self._steps,
        )
        goals, radii = self._goals[ids], self._radii[ids, None]
        count = (goals >= 0).sum(1, keepdim=True)
        goals = goals.gather(1, attempts % count)[:, 0]
        noise = self._directions(len(ids), step.rng)
        # A goal's first attempt starts at the seed's code. Later ones start elsewhere, to differ.
        starts = (noise * radii * _STEP_LENGTH).masked_fill(attempts < count, 0)
        offsets = torch.where(done == 0, starts, self._offsets[ids])
        if self._probes:
            slopes, has_failed, failures = self._probe(ids, offsets, goals, step)
        else:
            slopes = self._gradients(ids, offsets, goals, step)
        growth = (done + 1) / _GROWING_STEPS
        lengths = radii * _STEP_LENGTH / growth.clamp(min=1).sqrt()
        moved = offsets + normalize(slopes, eps=1e-30) * lengths
        moved = _within(moved, radii * growth.clamp(max=1))
        # Where the margin is flat, as it is for bare labels, a random code is the best guess.
        moved = moved.where(slopes.any(1, keepdim=True), noise * radii)
        return torch.where(has_failed[:, None], failures, moved) if self._probes else moved

    def _gradients(
        self, ids: Tensor, offsets: Tensor, goals: Tensor, step: fuzzcore.Step
    ) -> Tensor:
        """Return `[rows, size]`: the gradients of the goals' margins at these offsets."""
        codes = self._codes[ids] + offsets * self._spreads
        decodings, pull_back = linearise(self._generator, codes, self._spreads)
        seeds, inputs = self._setup.seeds.inputs(ids), self._valid(decodings, ids)
        gradients = step.margin_gradient(inputs, ids, goals)[1]
        # A frozen value does not follow the code, so its gradient would mislead.
        follows = self._setup.space.hold(torch.full_like(seeds, torch.nan), seeds).isnan()
        return pull_back(gradients * follows) * self._spreads

    def _probe(
        self, ids: Tensor, offsets: Tensor, goals: Tensor, step: fuzzcore.Step
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Estimate the gradients from the margins of random codes near these offsets.

        Returns:
            `[rows, size]` slopes, `[rows]` whether a probe failed, and `[rows, size]` its offset.
        """
        radii, points, margins, failed = self._radii[ids, None], [], [], []
        for _ in range(self._probes):
            step.tick()
            moves = self._directions(len(ids), step.rng) * radii * _PROBE_DISTANCE
            points.append(_within(offsets + moves, radii))
            inputs = self._decode(self._codes[ids] + points[-1] * self._spreads, ids)
            trial = step.judge(inputs, ids, "transform")
            margins.append(self._setup.task_plugin.margins(trial, goals[:, None]))
            failed.append(trial.failed)
        offsets, values = torch.stack(points, 1), torch.stack(margins, 1)
        # The median is one of the values, so that equal margins give a slope of exactly 0.
        rises = (values - values.median(1, keepdim=True).values).nan_to_num(0, 0, 0)
        slopes = (rises * (offsets - offsets.mean(1, keepdim=True))).sum(1)
        has_failed, first = torch.stack(failed, 1).max(1)
        return slopes, has_failed, offsets[torch.arange(len(ids)), first]

    def _directions(self, rows: int, rng: torch.Generator) -> Tensor:
        return normalize(torch.randn(rows, len(self._spreads), generator=rng, device=rng.device))


def _within(offsets: Tensor, radii: Tensor) -> Tensor:
    """Return `[rows, size]` offsets, each shortened to at most its `[rows, 1]` radius."""
    lengths: Tensor = offsets.norm(dim=1, keepdim=True)
    return offsets * (radii / lengths).clamp(max=1)
