"""The attacks of Foolbox and of the Adversarial Robustness Toolbox (ART), as mutators."""

import difflib
import inspect
import math
import random
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

import fuzzcore
from fuzzcore_plugins.mutators.padding import content_masks
from fuzzcore_plugins.mutators.targeted import TargetedMutator, TargetOption, mean_logits
from fuzzcore_plugins.optional import library

#: The assumed work for one mutant, until the attack has made any. The number is high, so that the
#: first batches are small.
_FIRST_COST = 1000
#: Unless `rows` is set, the batch grows with the number of mutants made, up to this size.
_MOST_ROWS = 64
_CALLS_IN_DRY_RUN = 8
#: An attack's change is multiplied by each of these in turn, until it fools the model on the grid.
_LENGTHENINGS = (1, 1.02, 1.1, 1.25, 1.5, 2, 3, 5)
#: The margin by which a mutant must fail, in `logit_unit`s. It is twice what a finding needs.
_SAFE_MARGIN = 2e-3


def find_attack(name: str, module: ModuleType, base: type) -> Any:
    """Return the subclass of `base` in `module` that has this name, in any letter case."""
    attacks = {
        key: value
        for key, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, base) and not inspect.isabstract(value)
    }
    for key, attack in attacks.items():
        if key.lower() == name.lower():
            return attack
    raise ValueError(f"{module.__name__} has no attack '{name}'. {_suggest(name, attacks)}")


def attack_parameters(attack: type, options: Iterable[str]) -> set[str]:
    """Return the names of an attack's parameters. Raise ValueError for an option that it lacks."""
    parameters = inspect.signature(attack).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    unknown = [key for key in options if key not in parameters]
    if unknown and not takes_any:
        hint = _suggest(unknown[0], parameters.keys() - {"classifier", "estimator"})
        raise ValueError(f"{attack.__name__} has no option '{unknown[0]}'. {hint}")
    return set(parameters)


def _suggest(name: str, known: Iterable[str]) -> str:
    """Return a hint for an unknown name: the names that contain or resemble it, or all of them."""
    names = sorted(known)
    containing = [key for key in names if name.lower() in key.lower()]
    if close := containing or difflib.get_close_matches(name, names):
        return f"Did you mean {' or '.join(close[:6])}?"
    return f"Choose from: {', '.join(names)}." if names else "It takes none."


class CountingModel(nn.Module):
    """The model that a library attacks. It maps inputs in 0..1 to logits, and counts the work.

    It calls `tick` on every forward and backward pass, to show that the attack has not hung.
    """

    def __init__(self, logits: Callable[[Tensor], Tensor], tick: Callable[[], None]) -> None:
        super().__init__()
        self._logits, self._tick = logits, tick
        #: The number of rows in all forward and backward passes.
        self.work = 0
        self.eval()

    def forward(self, inputs: Tensor) -> Tensor:
        self._count(inputs)
        logits = self._logits(inputs)
        if logits.requires_grad:  # Some attacks make one backward pass for each class.
            logits.register_hook(self._count)
        return logits

    def _count(self, batch: Tensor) -> None:
        self._tick()
        self.work += len(batch)


class _StopDryRun(BaseException):
    """Ends a dry run. It is not an `Exception`, so a library's `except Exception` lets it pass."""


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, from which libraries draw, and silence warnings.

    The generators and the warning filters belong to the user's program, so they are restored.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [device] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices), warnings.catch_warnings(action="ignore"):
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class Adapter(TargetedMutator):
    """The base of a library's mutator. A subclass implements `configure` and `attack`."""

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        attack: str,
        on: Literal["target", "surrogate"] = "target",
        target: TargetOption = None,
        rows: Annotated[int, Field(ge=1)] | None = None,
        **options: Any,
    ) -> None:
        setup.require_classes()
        super().__init__(setup, target)
        self.rows, self.uses_surrogates = rows, on == "surrogate"
        self.configure(attack, options)
        if self.uses_surrogates:
            setup.require_surrogates()
        self._lower_bounds = torch.as_tensor(setup.bounds[0], device=setup.device)
        if self._dry_run() and not self.uses_surrogates:
            setup.require_gradients()
        self._set_totals(mutants=0, work=0)

    @abstractmethod
    def configure(self, name: str, options: dict[str, Any]) -> None:
        """Find the named attack, and check the user's options for it. Raise ValueError if bad."""

    @abstractmethod
    def attack(self, model: CountingModel, inputs: Tensor, classes: Tensor) -> Tensor:
        """Attack `[rows, *shape]` inputs in 0..1, and return the results in the same form.

        `classes` are the `[rows]` classes to reach or, without a target, to move away from.
        """

    def _dry_run(self) -> bool:
        """Start the attack on a fake model, and return whether it asks for gradients.

        This costs no query. Raise ValueError if the attack cannot run with its options.
        """
        setup, needs_gradient = self.setup, list[bool]()

        def fake_logits(inputs: Tensor) -> Tensor:
            needs_gradient.append(inputs.requires_grad and torch.is_grad_enabled())
            if needs_gradient[-1] or len(needs_gradient) == _CALLS_IN_DRY_RUN:
                raise _StopDryRun
            return -torch.arange(setup.classes, device=inputs.device).repeat(len(inputs), 1).float()

        inputs = setup.space.to_unit(setup.seeds.inputs(slice(1)))
        # The fake model always answers class 0. So move away from class 0, or aim at class 1.
        classes = torch.tensor([0 if self.target is None else 1], device=setup.device)
        try:
            with suppress(_StopDryRun), _seeded(0, setup.device):
                self.attack(CountingModel(fake_logits, lambda: None), inputs, classes)
        except Exception as error:
            raise ValueError(f"the attack raises {type(error).__name__}: {error}") from error
        return any(needs_gradient)

    def perturb(
        self, parents: fuzzcore.Parents, rows: Tensor, classes: Tensor, step: fuzzcore.Step
    ) -> Tensor:
        space, device = self.setup.space, self.setup.device
        seeds = parents.seeds[rows]
        # An attack may pass any of its rows, so only the padding that they all share can be held.
        is_free = content_masks(space, seeds).any(0) if space.is_padded else None

        def logits(scaled: Tensor) -> Tensor:
            inputs = self._lower_bounds + space.unscale(scaled.to(device, torch.float32))
            inputs = inputs if is_free is None else inputs.where(is_free, seeds[0])
            return mean_logits(self.attacked_models(step), inputs).to(scaled.device)

        model = CountingModel(logits, step.tick)
        starts = self._starting_points(seeds, parents.rounds[rows], step.rng)
        random_seed = int(torch.randint(2**31, (), generator=step.rng, device=device))
        with _seeded(random_seed, device), torch.enable_grad():
            results = self.attack(model, starts, classes).detach().to(device, torch.float32)
        changes = space.unscale((results - space.to_unit(seeds)).nan_to_num_(0, 0, 0))
        mutants = self._lengthen_for_grid(model, seeds, changes, classes)
        self._set_totals(self._mutants + len(rows), self._work + model.work)
        return mutants

    def _starting_points(self, seeds: Tensor, rounds: Tensor, rng: torch.Generator) -> Tensor:
        """Return where each attack starts, on the 0..1 scale.

        In a seed's first round that is the seed, and later a random point within half the radius.

        From the seed itself, most attacks would end where they did in the round before.
        """
        setup, starts = self.setup, seeds.clone()
        (repeats,) = rounds.nonzero(as_tuple=True)
        if len(repeats):
            noise = torch.rand(seeds[repeats].shape, generator=rng, device=setup.device) * 2 - 1
            near = seeds[repeats] + setup.space.unscale(noise * min(1, setup.radius / 2))
            radii = torch.full_like(repeats, min(setup.radius, 1e30) / 2, dtype=torch.float32)
            starts[repeats] = setup.ball.confine(near, seeds[repeats], radii)[0]
        return setup.space.to_unit(starts)

    @torch.no_grad()
    def _lengthen_for_grid(
        self, model: CountingModel, seeds: Tensor, changes: Tensor, classes: Tensor
    ) -> Tensor:
        """Return the mutants, with each successful change made long enough to fail on the grid.

        An attack that seeks the least change stops at the decision boundary, and rounding often
        takes its result back across. A change stays as it is if no lengthening in the ball helps.
        """
        setup = self.setup

        def margins(inputs: Tensor, rows: Tensor) -> Tensor:
            """Return `[rows]` margins, which are above 0 where the attack has succeeded."""
            logits: Tensor = model(setup.space.to_unit(inputs))
            columns = classes[rows, None]
            lead = logits.gather(1, columns)[:, 0] - logits.scatter(1, columns, -torch.inf).amax(1)
            return (-lead if self.target is None else lead) / setup.seeds.logit_unit

        mutants, rows = seeds + changes, torch.arange(len(seeds), device=seeds.device)
        rows = rows[margins(mutants, rows) > -_SAFE_MARGIN]
        for factor in _LENGTHENINGS:
            if not len(rows):
                break
            candidates = setup.ball.confine(seeds[rows] + factor * changes[rows], seeds[rows])[0]
            succeeds = margins(candidates, rows) >= _SAFE_MARGIN
            mutants[rows[succeeds]], rows = candidates[succeeds], rows[~succeeds]
        return mutants

    def _set_totals(self, mutants: int, work: int) -> None:
        """Record the totals of mutants and work, and set `queries` and `least_rows` from them."""
        self._mutants, self._work = mutants, work
        if mutants and not self.uses_surrogates:
            self.queries = math.ceil(work / mutants)
        self.least_rows = self.rows or max(1, min(_MOST_ROWS, 4 * mutants))

    @property
    def cost(self) -> float:
        """A mutant's cost in queries, from the mean work so far: no library tells it in advance."""
        row_cost = sum(model.cost for model in self.setup.surrogates) if self.uses_surrogates else 1
        return 1 + row_cost * (self._work / self._mutants if self._mutants else _FIRST_COST)

    def state_dict(self) -> dict[str, Any]:
        return {"mutants": self._mutants, "work": self._work}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_totals(state["mutants"], state["work"])


_NORMS = {0: "l0", 1: "l1", 2: "l2", math.inf: "linf"}


class Foolbox(Adapter):
    """Run an attack of Foolbox, which must be installed. Other options go to the attack.

    attack: its class in foolbox.attacks, such as L2DeepFoolAttack or L2CarliniWagnerAttack.
    on: whether it attacks the model under test or the models of --surrogate.
    target: the class to reach: a number, own for each seed's own target class, least for the
        least likely class, or random.
    rows: the number of seeds to attack at once.
    """

    def configure(self, name: str, options: dict[str, Any]) -> None:
        self._foolbox = foolbox = library("foolbox")
        attack_class = find_attack(name, foolbox.attacks, foolbox.Attack)
        if "distance" in attack_parameters(attack_class, options):
            options["distance"] = getattr(foolbox.distances, self.setup.norm)
        try:
            self._attack = attack_class(**options)
        except (TypeError, AssertionError) as error:
            raise ValueError(f"{attack_class.__name__} cannot be made: {error}") from error
        # An attack that stays within a bound gets the campaign's radius as that bound.
        self._run_options = {}
        if isinstance(self._attack, foolbox.attacks.base.FixedEpsilonAttack):
            self._run_options = {"epsilon": self.setup.radius}
            if (norm := _NORMS.get(self._attack.distance.p)) != self.setup.norm:
                raise ValueError(
                    f"{attack_class.__name__} would take the radius for one in {norm}, and the "
                    f"norm is {self.setup.norm}. Pass --norm {norm}, or choose another attack."
                )

    def attack(self, model: CountingModel, inputs: Tensor, classes: Tensor) -> Tensor:
        foolbox = self._foolbox
        if self.target is None:
            criterion = foolbox.Misclassification(classes)
        else:
            criterion = foolbox.TargetedMisclassification(classes)
        wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=inputs.device)
        results: Tensor = self._attack.run(wrapped, inputs, criterion, **self._run_options)
        return results


_ORDERS = {"l1": 1, "l2": 2, "linf": math.inf}
#: ART's batch size. It is also the default `rows` of a universal perturbation, which is made for
#: the seeds of one call and shared by them.
_BATCH_SIZE = 64
#: These attacks refuse a `batch_size` other than 1, or fail on a batch that is not full.
_WITHOUT_BATCHES = {"SimBA", "ZooAttack"}
#: These attacks take one input in each call.
_ONE_INPUT = {"ShadowAttack"}
#: These attacks read the model's output as probabilities. The others take logits.
_ON_PROBABILITIES = {"SimBA", "VirtualAdversarialMethod", "NewtonFool"}
#: With a greater lead in logits, a probability in float32 is too near 1 to show a small change.
_MOST_LEAD = 10


class _Probabilities(nn.Module):
    """Turns a model's logits into probabilities, after dividing them by a temperature."""

    def __init__(self, model: nn.Module, temperature: float) -> None:
        super().__init__()
        self.model, self._temperature = model, temperature

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.model(inputs)
        return (logits / self._temperature).softmax(1)


def _temperature(seeds: fuzzcore.Seeds) -> float:
    """Return the least temperature from 1 at which no seed's top probability rounds to 1."""
    first, second = seeds.as_logits(seeds.scores).topk(2, dim=1).values.unbind(1)
    return max(1.0, float((first - second).nan_to_num(0, 0, 0).max()) / _MOST_LEAD)


def _default_options(setup: fuzzcore.Setup, attack: str, parameters: set[str]) -> dict[str, Any]:
    """Return default options that silence an attack, and give it the campaign's norm and radius.

    `attack` is the name of the attack's class. Options that are not in `parameters` are left out.
    """
    options: dict[str, Any] = {
        "verbose": False,
        "attacker_params": {"verbose": False},
        "batch_size": 1 if attack in _WITHOUT_BATCHES else _BATCH_SIZE,
    }
    # An attack without the parameter `norm` measures its `eps` in L-infinity.
    has_our_norm = setup.norm in _ORDERS and ("norm" in parameters or setup.norm == "linf")
    if has_our_norm and attack != "Wasserstein":  # It has a distance of its own.
        options |= {"norm": _ORDERS[setup.norm], "eps": setup.radius, "eps_step": setup.radius / 4}
    if setup.norm == "l0" and attack == "PixelAttack":  # `th` counts pixels, not values.
        options["th"] = max(1, int(setup.radius) // setup.shape[0])
    if setup.norm == "l0" and attack == "SaliencyMapMethod":
        options |= {"theta": 1.0, "gamma": min(1.0, setup.radius / setup.space.size)}
    return {key: value for key, value in options.items() if key in parameters}


class Art(Adapter):
    """Run an evasion attack of ART, which must be installed. Other options go to the attack.

    attack: its class in art.attacks.evasion, such as DeepFool, CarliniL2Method,
        SaliencyMapMethod (JSMA), PixelAttack or UniversalPerturbation.
    on: whether it attacks the model under test or the models of --surrogate.
    target: the class to reach: a number, own for each seed's own target class, least for the
        least likely class, or random.
    rows: the number of seeds to attack at once.
    """

    def configure(self, name: str, options: dict[str, Any]) -> None:
        self._art = art = library("art", "adversarial-robustness-toolbox")
        self._class = find_attack(name, art.attacks.evasion, art.attacks.EvasionAttack)
        name = self._class.__name__
        parameters = attack_parameters(self._class, (k.partition(".")[0] for k in options))
        self._options = _default_options(self.setup, name, parameters)
        if "targeted" in parameters:
            self._options["targeted"] = self.target is not None
        elif self.target is not None and not ("Targeted" in name or name == "SaliencyMapMethod"):
            raise ValueError(f"{name} cannot aim at a class. Leave target= out.")
        for key, value in options.items():
            # A key such as attacker_params.max_iter sets one entry of a dict.
            outer, _, inner = key.partition(".")
            self._options[outer] = self._options.get(outer, {}) | {inner: value} if inner else value
        if "Universal" in name:
            self.rows = self.rows or _BATCH_SIZE
        # A universal perturbation passes the model on to the attack that `attacker` names.
        inner = getattr(self._class, "attacks_dict", {}).get(self._options.get("attacker"), name)
        self._takes_probabilities = inner.rpartition(".")[2] in _ON_PROBABILITIES
        self._temperature = 1.0 if self.uses_surrogates else _temperature(self.setup.seeds)

    def attack(self, model: CountingModel, inputs: Tensor, classes: Tensor) -> Tensor:
        classifier = self._art.estimators.classification.PyTorchClassifier(
            _Probabilities(model, self._temperature) if self._takes_probabilities else model,
            loss=torch.nn.CrossEntropyLoss(),
            input_shape=self.setup.shape,
            nb_classes=self.setup.classes,
            clip_values=(0.0, 1.0),
            device_type="cpu",
        )
        # Without a target, pass no labels: JSMA would take them for targets. ART then moves away
        # from the model's own answers.
        targets = None
        if self.target is not None:
            targets = torch.nn.functional.one_hot(classes, self.setup.classes).float().cpu().numpy()
        attack = self._class(classifier, **self._options)
        size, results = 1 if self._class.__name__ in _ONE_INPUT else len(inputs), []
        for start in range(0, len(inputs), size):
            rows = slice(start, start + size)
            aims = None if targets is None else targets[rows]
            results.append(torch.as_tensor(attack.generate(inputs[rows].cpu().numpy(), aims)))
        return torch.cat(results)
