"""Bringing a restored engine's components up to date with the changes to its campaign.

`add`, `drop` and `merge` load no mutators or trackers, and leave a note in `ResumeState.outdated`.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fuzzcore.campaign.preflight.mutators import prepare_mutators
from fuzzcore.corpus.schema.counters import Outdated
from fuzzcore.corpus.schema.queue import CELLS, StoredQueue
from fuzzcore.corpus.state import ComponentState
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.engine.guards import GuardedTracker
from fuzzcore.engine.rebuild import ExampleReader, rebuild_coverage

_FRESH = ComponentState(None, {})
#: Rebuilding coverage after a change may take this share of the queries that are left.
_SHARE_FOR_REBUILDING = 0.5


def grown(state: ComponentState, fresh: ComponentState, before: int, after: int) -> ComponentState:
    """Return a state that was made for `before` seeds, for `after` seeds.

    Each array or list with an item for each seed gets its new items from `fresh`, the state of a
    new instance. A state that seems to depend on the seeds in another way is given up.
    """
    if before == after or state.values is None or fresh.values is None:
        return state
    arrays, has_grown, is_doubtful = dict(state.arrays), False, False
    for name, array in state.arrays.items():
        new = fresh.arrays.get(name, np.empty(0))
        if new.shape == array.shape:
            continue
        sides = list(zip(array.shape, new.shape, strict=False))
        if new.ndim == array.ndim and all(a == b or (a, b) == (before, after) for a, b in sides):
            arrays[name], has_grown = new.astype(array.dtype), True
            arrays[name][tuple(map(slice, array.shape))] = array
        elif new.size and new.size * before == array.size * after:
            return _FRESH
        else:  # It may be made on first use.
            is_doubtful |= any(side and side % before == 0 for side in array.shape[:1])
            is_doubtful |= before in array.shape
    values = _with_longer_lists(json.loads(state.values), json.loads(fresh.values), before, after)
    if is_doubtful and not has_grown:
        return _FRESH
    return replace(state, values=json.dumps(values), arrays=arrays)


def _with_longer_lists(value: Any, fresh: Any, before: int, after: int) -> Any:
    if isinstance(value, dict) and isinstance(fresh, dict):
        items = {k: _with_longer_lists(v, fresh.get(k), before, after) for k, v in value.items()}
        # A dict may have a key for each seed.
        return fresh | items if (len(value), len(fresh)) == (before, after) else items
    if isinstance(value, list) and isinstance(fresh, list):
        if (len(value), len(fresh)) == (before, after):
            return value + fresh[before:]
        if len(value) == len(fresh):
            pairs = zip(value, fresh, strict=True)
            return [_with_longer_lists(item, new, before, after) for item, new in pairs]
    return value


def outdated_states(
    engine: Engine, states: Mapping[str, ComponentState], outdated: Outdated
) -> dict[str, ComponentState]:
    """Return empty states for the components that must start again, and reset what they read."""
    trackers, flags = engine.coverage.trackers, engine.seed_flags
    keys = [
        f"tracker/{each.name}" for each in trackers if outdated.goals and each.component.per_seed
    ]
    solvers = [f"mutator/{each.name}" for each in engine.coverage.solvers]
    has_new = any(
        states[key].values is None for key in (*solvers, *(f"tracker/{t.name}" for t in trackers))
    )
    if outdated.seeds or outdated.goals or has_new:
        # A goal that a solver has given up may be in reach now, and may hide a fault.
        keys, flags.seeds_read[0] = keys + solvers, 0
    if outdated.goals:
        flags.neurons = flags.neurons[:0]
    return dict.fromkeys(keys, _FRESH)


def evict_unused(
    engine: Engine,
    stateless: Sequence[GuardedTracker],
    queue: StoredQueue,
    usable: NDArray[np.bool_],
) -> None:
    """Tell the trackers of the cells that have left the queue, as their seeds are not in use."""
    keys = torch.from_numpy(queue.columns["keys"][~usable[queue.columns["seed_ids"]]])
    for number, tracker in enumerate(engine.coverage.trackers):
        if tracker not in stateless and len(cells := keys[keys // CELLS == number] % CELLS):
            tracker.evicted(cells.to(engine.setup.device))


def catch_up(
    engine: Engine,
    outdated: Outdated,
    stateless: Sequence[GuardedTracker],
    example_of: ExampleReader,
) -> dict[str, list[int]]:
    """Show the components the seeds in use, and rebuild the `stateless` trackers.

    Returns:
        The ids of the seeds that each mutator leaves out now, if it has prepared again.
    """
    excluded, coverage = {}, engine.coverage
    if outdated.seeds:
        mutators, oracles = (
            engine.mutators[: len(engine.schedule.mutators)],
            engine.evaluator.oracles,
        )
        usable = engine.queue.usable.cpu().numpy()
        excluded = prepare_mutators(engine.setup, engine.target, mutators, oracles, usable)
        others = [each for each in coverage.trackers if each not in stateless]
        coverage.observe_seeds(others, may_wait=True)
    most = _SHARE_FOR_REBUILDING * engine.target.budget.left
    rebuild_coverage(engine, stateless, example_of, most)
    return excluded
