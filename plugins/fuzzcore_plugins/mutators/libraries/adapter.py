"""What it takes to run another library's attack within a campaign."""

import math
import random
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

import fuzzcore
from fuzzcore_plugins.mutators.aims import Aim, Aimed

Side = Literal["target", "surrogate"]

#: Before its first mutant, an attack is taken to be dear, so that it gets few seeds.
_FIRST_COST = 1000
_MOST_ROWS = 64
_CALLS_IN_REHEARSAL = 8
#: A change that rounding to the grid has undone is lengthened by these factors in turn.
_STRETCHES = (1.02, 1.1, 1.25, 1.5, 2, 3, 5)
#: In ordinary logits: twice what a finding needs.
_LEAD = 2e-3


class View(nn.Module):
    """A model as a library sees it: from inputs in 0..1 to logits."""

    def __init__(self, logits: Callable[[Tensor], Tensor], tick: Callable[[], None]) -> None:
        super().__init__()
        self._logits, self._tick = logits, tick
        #: Rows, forwards and backwards.
        self.work = 0
        self.eval()

    def forward(self, inputs: Tensor) -> Tensor:
        self._count(inputs)
        logits = self._logits(inputs)
        if logits.requires_grad:  # some attacks go back once for each class
            logits.register_hook(self._count)
        return logits

    def _count(self, rows: Tensor) -> None:
        self._tick()
        self.work += len(rows)


class _Enough(BaseException):
    """Ends a rehearsal. It passes whatever a library catches."""


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Libraries draw from the global generators, which belong to the user's program."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [device] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices), warnings.catch_warnings(action="ignore"):
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class Adapter(Aimed):
    """Subclasses set what `attack` needs, and then call this constructor."""

    in_rounds = True

    def __init__(self, setup: fuzzcore.Setup, on: Side, target: Aim, rows: int | None) -> None:
        setup.require_classes()
        super().__init__(setup, target)
        self._rows, self.uses_surrogates = rows, on == "surrogate"
        if self.uses_surrogates:
            setup.require_surrogates()
        self._low = torch.as_tensor(setup.bounds[0], device=setup.device)
        if self._rehearse() and not self.uses_surrogates:
            setup.require_gradients()
        self.load_state_dict({"mutants": 0, "work": 0})

    @abstractmethod
    def attack(self, model: View, inputs: Tensor, classes: Tensor) -> Tensor:
        """`classes` are those to reach if there is an `aim`, and otherwise those to leave."""

    def _rehearse(self) -> bool:
        """Whether the attack takes gradients. Its first calls also show whether it can run here."""
        setup, asked = self._setup, list[bool]()

        def stand_in(inputs: Tensor) -> Tensor:
            asked.append(inputs.requires_grad and torch.is_grad_enabled())
            if asked[-1] or len(asked) == _CALLS_IN_REHEARSAL:
                raise _Enough
            return -torch.arange(setup.classes, device=inputs.device).repeat(len(inputs), 1).float()

        inputs = setup.space.to_unit(setup.seeds.inputs(slice(1)))
        classes = torch.tensor([int(self.aim is not None)], device=setup.device)
        try:
            with suppress(_Enough), _seeded(0, setup.device):
                self.attack(View(stand_in, lambda: None), inputs, classes)
        except Exception as error:
            raise ValueError(f"the attack raises {type(error).__name__}: {error}") from error
        return any(asked)

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> fuzzcore.Mutants:
        setup, space = self._setup, self._setup.space
        rows, classes = self.choose(parents, step)
        seeds = parents.seeds[rows]
        if not len(rows):
            return self.mutants(seeds, rows, classes)
        models = step.surrogates if self.uses_surrogates else [step.model]

        def logits(units: Tensor) -> Tensor:
            inputs = self._low + space.unscale(units.to(setup.device, torch.float32))
            return torch.stack([model(inputs) for model in models]).mean(0).to(units.device)

        model, starts = View(logits, step.tick), self._starts(seeds, parents.rounds[rows], step.rng)
        seed = int(torch.randint(2**31, (), generator=step.rng, device=setup.device))
        with _seeded(seed, setup.device), torch.enable_grad():
            found = self.attack(model, starts, classes).detach().to(setup.device, torch.float32)
        changes = space.unscale((found - space.to_unit(seeds)).nan_to_num_(0, 0, 0))
        with torch.no_grad():
            mutants = self._on_the_grid(model, seeds, changes, classes)
        self.load_state_dict({"mutants": self._made + len(rows), "work": self._work + model.work})
        return self.mutants(mutants, rows, classes)

    def _starts(self, seeds: Tensor, rounds: Tensor, rng: torch.Generator) -> Tensor:
        """From the seed itself, most attacks would end where they did in the round before."""
        setup, starts = self._setup, seeds.clone()
        if len(again := rounds.nonzero().squeeze(1)):
            noise = torch.rand(seeds[again].shape, generator=rng, device=setup.device) * 2 - 1
            near = seeds[again] + setup.space.unscale(noise * min(1, setup.radius / 2))
            radii = torch.full_like(again, min(setup.radius, 1e30) / 2, dtype=torch.float32)
            starts[again] = setup.ball.confine(near, seeds[again], radii)[0]
        return setup.space.to_unit(starts)

    def _on_the_grid(self, model: View, seeds: Tensor, changes: Tensor, classes: Tensor) -> Tensor:
        """Attacks for the least change stop at the boundary, and rounding often takes them back."""
        space, ball = self._setup.space, self._setup.ball

        def leads(inputs: Tensor, rows: Tensor) -> Tensor:
            logits, places = model(space.to_unit(inputs)), classes[rows, None]
            lead: Tensor = logits.gather(1, places)[:, 0] - logits.scatter(
                1, places, -torch.inf
            ).amax(1)
            return (lead if self.aim is not None else -lead) / self._setup.seeds.logit_unit

        mutants, rows = seeds + changes, torch.arange(len(seeds), device=seeds.device)
        rows = rows[leads(mutants, rows) > -_LEAD]
        for stretch in (1, *_STRETCHES):
            if not len(rows):
                break
            tried = ball.confine(seeds[rows] + stretch * changes[rows], seeds[rows])[0]
            holds = leads(tried, rows) >= _LEAD
            mutants[rows[holds]], rows = tried[holds], rows[~holds]
        return mutants

    @property
    def cost(self) -> float:
        """By what it has taken so far: no library says that beforehand."""
        each = sum(model.cost for model in self._setup.surrogates) if self.uses_surrogates else 1
        return 1 + each * (self._work / self._made if self._made else _FIRST_COST)

    def state_dict(self) -> dict[str, Any]:
        return {"mutants": self._made, "work": self._work}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._made, self._work = state["mutants"], state["work"]
        if self._made and not self.uses_surrogates:
            self.queries = math.ceil(self._work / self._made)
        self.least_rows = self._rows or max(1, min(_MOST_ROWS, 4 * self._made))
