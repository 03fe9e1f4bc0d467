"""Making the components that the settings name, and an engine from those components."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch

from fuzzcore.contracts.batches import (
    HIDDEN,
    HiddenAnswers,
    make_trial,
    refuse_answers,
    seed_samples,
)
from fuzzcore.contracts.components import Mutator, Oracle, Tracker
from fuzzcore.contracts.mutation import Parents, Step
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.schema.counters import Counters, RngStream
from fuzzcore.corpus.schema.header import MutatorInfo, Region
from fuzzcore.engine import cures
from fuzzcore.engine.budget import Limits
from fuzzcore.engine.coverage import CoverageFeedback
from fuzzcore.engine.evaluator import Evaluator
from fuzzcore.engine.finding_index import FindingIndex
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.engine.guards import (
    Guarded,
    GuardedOracle,
    GuardedScheduler,
    GuardedTracker,
    may_read_answers,
)
from fuzzcore.engine.inactive_neurons import InactiveNeurons
from fuzzcore.engine.label_motion import moves_labels
from fuzzcore.engine.mutator_guard import GuardedMutator, step_without_model
from fuzzcore.engine.mutator_schedule import MutatorSchedule, RoundRobin
from fuzzcore.engine.queue import InputQueue, default_size, seed_parents
from fuzzcore.errors import (
    PLUGIN_ERRORS,
    InputError,
    NotApplicable,
    RunError,
    Unavailable,
    describe,
    log,
)
from fuzzcore.registry.discovery import Registry, yields_to_plugins
from fuzzcore.registry.hooks import PROJECT
from fuzzcore.registry.options import ComponentSpec, parse_spec
from fuzzcore.settings.declarations import KINDS, Settings
from fuzzcore.target.calls import WatchedCall
from fuzzcore.target.executor import Executor
from fuzzcore.target.outputs import Answer

G = TypeVar("G", bound=Guarded[Any])


class Components(NamedTuple):
    """All components of a campaign."""

    mutators: list[GuardedMutator]
    oracles: list[GuardedOracle]
    trackers: list[GuardedTracker]
    scheduler: GuardedScheduler
    #: How many of the mutators, from the first, search. The rest are removed, or belong to proofs.
    searching: int

    def require_use_of_surrogates(self) -> None:
        """Refuse the models of --surrogate if no mutator would use them."""
        if not any(mutator.component.uses_surrogates for mutator in self.mutators):
            raise InputError(
                "--surrogate would have no effect: no mutator here takes gradients from it.",
                "Leave it out, or add --mutator rmi or --preset taefuzz.",
            )


class _Removed(Mutator):
    """Stands for a removed mutator, whose plugin may be gone, so that its counters keep a place."""

    def __init__(self, info: MutatorInfo) -> None:
        self._info, self.limits = info, info.limits

    @property
    def region(self) -> Region:
        return self._info.region

    @property
    def from_seeds(self) -> bool:
        return True

    def mutate(self, parents: Parents, step: Step) -> torch.Tensor:
        raise AssertionError("a removed mutator never gets a turn")


@dataclass(frozen=True)
class ComponentSpecs:
    """The components that a campaign names, with their options checked, and not yet made."""

    registry: Registry
    by_kind: dict[str, list[ComponentSpec]]
    #: The kinds that the user left to a preset. Such a component is left out if it cannot work.
    optional: frozenset[str]
    #: Whether components are left out without a warning. With --black-box, the user asked for that.
    quiet: bool
    #: The kind and the name of each component that the user has added to a preset's.
    added: frozenset[tuple[str, str]] = frozenset()

    @classmethod
    def of(cls, registry: Registry, settings: Settings, preset_defaults: Mapping[str, str]) -> Self:
        """Look up the components of the settings.

        `preset_defaults` has the settings that the user left to a preset. Each maps to the package
        that wins where several plugins offer one name.
        """
        by_kind = {}
        for key, kind in KINDS.items():
            package = preset_defaults.get(key)
            by_kind[kind] = [
                parse_spec(registry, kind, spec, package) for spec in getattr(settings, key)
            ]
            names = [spec.name for spec in by_kind[kind]]
            if twice := next((name for name in names if names.count(name) > 1), None):
                raise InputError(
                    f"two {kind}s are called '{twice}'.",
                    f"Give one a name of its own, as in {twice}:as=second.",
                )
        optional = frozenset(KINDS[key] for key in preset_defaults) - {"scheduler"}
        return cls(registry, by_kind, optional, quiet=settings.black_box)

    def as_settings(self) -> dict[str, list[str]]:
        """Return the specs by the setting that names them, each with its package."""
        return {key: [each.spec for each in self.by_kind[kind]] for key, kind in KINDS.items()}

    def make_all(self, setup: Setup, stored: Mapping[str, MutatorInfo] | None = None) -> Components:
        """Make every component. `stored` has the mutators of a header, if the campaign has one."""
        mutators = self.make_mutators(setup)
        searching = len(mutators)
        if stored is not None:
            made = iter(mutators)
            mutators = [
                GuardedMutator(name, "", _Removed(info), setup) if info.is_removed else next(made)
                for name, info in stored.items()
            ]
            searching = sum(info.searches for info in stored.values())
        oracles = self.make_oracles(setup, frozenset(m.component.region for m in mutators))
        named = {spec.entry.name for spec in self.by_kind["oracle"]}
        for oracle in oracles:
            for other in named.intersection(oracle.component.replaces):
                raise InputError(
                    f"the oracle '{oracle.name}' takes the place of '{other}'.",
                    "Name only one of them.",
                )
        (scheduler,) = self.make(GuardedScheduler, setup)
        trackers = self.make(GuardedTracker, setup)
        setup._peers.uncovered = partial(_first_uncovered, trackers)
        return Components(mutators, oracles, trackers, scheduler, searching)

    def make(self, guard: type[G], setup: Setup) -> list[G]:
        """Make the components of the kind `guard.kind`, each wrapped in that guard.

        An optional one that cannot work or is not worthwhile is left out, also from `by_kind`.
        """
        specs, components, warnings = self.by_kind[guard.kind], [], []
        for spec in list(specs):
            is_optional = guard.kind in self.optional and (guard.kind, spec.name) not in self.added
            try:
                made = _make(guard, spec, setup)
                if is_optional and len(specs) > 1 and not made.component.is_worthwhile:
                    raise NotApplicable("it has nothing to offer this model.")
                components.append(made)
            except Unavailable as error:
                is_last_mutator = guard.kind == "mutator" and len(specs) == 1
                if not is_optional or is_last_mutator:
                    raise
                specs.remove(spec)
                if not (self.quiet or isinstance(error, NotApplicable)):
                    warnings.append(error.cause)
        for warning in warnings:  # They are logged last, in case a later component is refused.
            log.warning(f"{warning}\nThe campaign goes on without it.")
        return components

    def make_mutators(self, setup: Setup) -> list[GuardedMutator]:
        """Make the mutators. `setup` lets each make further mutators, as `chain` does."""

        def make_part(spec: str) -> Mutator:
            prefer = None if yields_to_plugins("mutator", spec.partition(":")[0]) else PROJECT
            part = parse_spec(self.registry, "mutator", spec, prefer)
            return _make(GuardedMutator, part, setup).component

        setup._peers.make_mutator = make_part
        mutators = self.make(GuardedMutator, setup)
        setup._peers.owners = tuple(mutator.name for mutator in mutators if mutator.is_owner)
        return mutators

    def make_oracles(self, setup: Setup, regions: frozenset[Region]) -> list[GuardedOracle]:
        """Make the oracles, for a campaign whose mutators search these `regions`.

        If a preset leaves none, or none for --against, use the task's oracle or `differential`.
        """
        setup._peers.regions = regions
        named, oracles = len(self.by_kind["oracle"]), self.make(GuardedOracle, setup)
        added = [each for each in oracles if ("oracle", each.name) in self.added]
        ignores_against = setup.against and not any(oracle.component.compares for oracle in oracles)
        if ignores_against and "oracle" not in self.optional:
            raise InputError(
                "--against would have no effect: no oracle here compares models.",
                "Leave it out, or add --oracle differential.",
            )
        if (len(oracles) > len(added) or len(oracles) == named) and not ignores_against:
            return oracles
        usual = "differential" if setup.against else setup.task_plugin.oracle
        spec = parse_spec(self.registry, "oracle", usual, PROJECT)
        kept = [each for each in self.by_kind["oracle"] if ("oracle", each.name) in self.added]
        if any(each.name == spec.name for each in kept):  # The user has chosen its options.
            self.by_kind["oracle"] = kept
            return added
        self.by_kind["oracle"] = [spec, *kept]
        return [_make(GuardedOracle, spec, setup), *added]


def build_engine(
    settings: Settings,
    components: Components,
    setup: Setup,
    target: Executor,
    usable: np.ndarray[Any, Any],
    model_id: str,
    stream: RngStream,
) -> Engine:
    """Return an engine at the start of a campaign, whose trackers have seen nothing yet.

    `usable` is `[seeds]` bool, and says which seeds are fuzzed.
    """
    mutators, oracles, trackers, scheduler, searching = components
    evaluator = Evaluator(setup, target, oracles)
    regions = {mutator.name: mutator.component.region for mutator in mutators}
    findings = FindingIndex(
        len(usable), evaluator.oracle_names, regions, settings.findings_per_seed
    )
    seed_ids = torch.from_numpy(np.flatnonzero(usable)).to(setup.device)
    size = default_size(setup.seeds) if settings.queue_size is None else settings.queue_size
    note_sizes = [m.component.note_size for m in mutators if not m.component.from_seeds]
    queue = InputQueue(setup, seed_ids, findings.seed_flags, size, max(note_sizes, default=0))
    with_turns = [mutator.component for mutator in mutators[:searching]]
    solvers = [each for each in mutators[:searching] if each.implements("take_coverage_goals")]
    reads_layers = solvers or any(tracker.component.reads for tracker in trackers)
    inactive = InactiveNeurons(setup, findings) if reads_layers else None
    coverage = CoverageFeedback(
        setup, target, trackers, scheduler, queue, inactive, solvers, 0 < len(solvers) == searching
    )
    coverage.offer_goals()
    return Engine(
        setup=setup,
        queue=queue,
        scheduler=scheduler,
        mutators=mutators,
        schedule=MutatorSchedule(with_turns, target.step_rows, len(seed_ids)),
        round_robin=RoundRobin(seed_ids, generator(torch.device("cpu"), stream.shuffle)),
        evaluator=evaluator,
        coverage=coverage,
        findings=findings,
        rng=generator(setup.device, settings.rng),
        counters=Counters.empty(len(mutators)),
        earlier=Counters.empty(len(mutators)),
        limits=limits_of(settings),
        model_id=model_id,
    )


def limits_of(settings: Settings) -> Limits:
    """Return the limits that the settings give. Each of the others is None."""
    return Limits(settings.samples, settings.queries, settings.time, settings.plateau)


def generator(device: torch.device, rng: int | None) -> torch.Generator:
    """Return a generator that is seeded from `rng`, or else by the system.

    The number is hashed, since torch reads only the low 32 bits of a seed.
    """
    entropy = secrets.randbits(128) if rng is None else rng
    seed = np.random.SeedSequence(entropy).generate_state(1)[0]
    return torch.Generator(device).manual_seed(int(seed))


def _first_uncovered(trackers: Sequence[GuardedTracker]) -> torch.Tensor | None:
    """Return the uncovered neurons of the first tracker that can name any."""
    named = (tracker.uncovered() for tracker in trackers)
    return next((neurons for neurons in named if neurons is not None), None)


@contextmanager
def calling_factory(who: str, spec: ComponentSpec, fault_hint: str) -> Iterator[None]:
    """Turn what a plugin's factory raises within the block into an error for the user.

    A `ValueError` or an `InputError` means that the plugin refuses the campaign, and gives an
    `InputError`. Any other gives a `RunError` with `fault_hint`. `who` names the plugin.
    """
    try:
        yield
    except (ValueError, InputError) as error:
        # The class of the error tells a preset whether it may go on without the component.
        kind = next((k for k in (NotApplicable, Unavailable) if isinstance(error, k)), InputError)
        raise kind(f"{who} refuses this campaign: {error}", spec.entry.help_hint) from error
    except PLUGIN_ERRORS as error:
        cure = cures.for_missing_methods(spec.entry.value) or cures.for_error(error)
        hint = f"{cure}\n{fault_hint}".strip()
        raise RunError(f"{who} could not be made. {describe(error)}", hint) from error


def require_subclass(who: str, made: object, contract: type) -> None:
    """Raise `InputError` unless what a factory has returned is an instance of `contract`."""
    if not isinstance(made, contract):
        raise InputError(
            f"{who} is a {type(made).__name__}.",
            f"Make it a subclass of fuzzcore.{contract.__name__}, or offer it in the hook for its "
            "own kind.",
        )


def _make(guard: type[G], spec: ComponentSpec, setup: Setup) -> G:
    """Call a component's factory, check the result, and return it wrapped in `guard`."""
    who = f"the {guard.kind} '{spec.name}' (from {spec.entry.origin})"

    def make_one() -> G:
        view = setup
        if not may_read_answers(spec.entry.value, setup.task_plugin):
            view = replace(setup, seeds=replace(setup.seeds, labels=HIDDEN, scores=HIDDEN))
        component = spec.entry.value(view, **spec.options)
        if isinstance(component, Tracker | Oracle) and component.reads:
            _ = setup.layers  # This raises if there are none to read.
        return guard(spec.name, spec.entry.origin, component, setup)

    hint = "Fix it, or run without it. Its factory is called as (setup, **options)."
    with WatchedCall(who, is_loading=True), calling_factory(who, spec, hint):
        guarded = make_one()
        if isinstance(guarded.component, guard.contract) and guarded.hides_answers:
            _refuse_if_it_reads_answers(make_one())
        if isinstance(guarded, GuardedMutator):
            guarded.refuse_if_it_bends_labels()
    require_subclass(who, guarded.component, guard.contract)
    guarded.check_declarations()
    return guarded


def _refuse_if_it_reads_answers(spare: Guarded[Any]) -> None:
    """Raise `NotApplicable` if a component without `any_task` reads this task's labels or scores.

    A spare instance is called once, with the answers hidden, so that the refusal comes before
    anything is written. They stay hidden during the campaign too.
    """
    setup, component = spare.setup, spare.component
    ids = setup.seeds.some(2)
    answer = Answer(HIDDEN, HIDDEN, {}, predicted=HIDDEN)
    if isinstance(spare, GuardedMutator):
        if moves_labels(setup.task_plugin) and component.region != "ball":
            raise NotApplicable(
                f"the labels of the task {setup.task} move with the picture, and it does not "
                "vouch for where they go. A mutator does so with `matrices` and any_task = True."
            )
        notes = torch.zeros((len(ids), component.note_size), device=setup.device)
        if component.expect(HIDDEN, notes) is not HIDDEN:
            refuse_answers()
    try:
        if isinstance(spare, GuardedMutator):
            step = step_without_model(generator(setup.device, 0), lambda: None)
            spare.mutate(seed_parents(setup, ids, component.note_size), step)
        elif isinstance(spare, GuardedOracle | GuardedTracker):
            show = spare.judge if isinstance(spare, GuardedOracle) else spare.update
            show(make_trial(seed_samples(setup.seeds, ids), answer))
    except RunError as error:
        # Any other fault may come from the trial's lack of readings. The campaign would show it.
        if isinstance(error.__cause__, HiddenAnswers):
            raise error.__cause__ from None
