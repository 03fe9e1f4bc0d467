"""The search for a model that returns bare labels. It comes from outside the ball."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fuzzcore

#: A walk starts from the best of this many inputs of other classes, after this many bisections.
_DONORS, _BISECTIONS = 6, 7
#: The most seeds among which donors are chosen, and the most values in those seeds.
_MOST_CANDIDATES, _MOST_CANDIDATE_VALUES = 1024, 2**25
#: The most values in the walks that are kept. Beyond that, the farthest ones start again.
_MOST_KEPT_VALUES = 2**23
#: A seed waits for its turn by its distance, times its number of rounds to this power.
_ROUNDS_POWER = 0.3
#: One turn gives a round to at most this share of the unbroken seeds, so that the nearest get more.
_SHARE_OF_SEEDS, _LEAST_SEEDS = 0.25, 8
#: While some seeds are unbroken, the broken ones get this share of the rounds.
_SHARE_FOR_BROKEN = 0.1
#: A walk has stalled if it has not come this much nearer for a number of rounds: half the root of
#: an input's size, and at least this many.
_NEARER, _LEAST_PATIENCE = 0.99, 6
#: The gain for covering the whole way to the ball, and for halving the distance within the ball.
_APPROACH_GAIN, _CLOSER_GAIN = 1.0, 0.1


class Boundary(fuzzcore.Mutator):
    """Walk along the decision boundary towards the seed, for a model that returns bare labels.

    It starts from seeds of other classes. Its points outside the ball are queries, never findings.
    """

    chooses_distance = from_seeds = True
    queries, cost = _DONORS * _BISECTIONS, 1 + fuzzcore.BoundaryWalk.queries

    def __init__(self, setup: fuzzcore.Setup) -> None:
        setup.require_classes()
        setup.require_built_in_task()
        if setup.against:
            raise fuzzcore.NotApplicable(
                "it follows one model's boundary, and --against names more."
            )
        # In L0, random patches break more seeds than a walk does.
        self.is_worthwhile = setup.gives_only_classes and setup.norm != "l0"
        self._setup = setup
        self._patience = max(_LEAST_PATIENCE, math.sqrt(setup.space.size) / 2)
        zeros = torch.zeros(len(setup.seeds), device=setup.device)
        #: Each table is `[seeds]`. `distances` is the least of any failure, and `marks` that of the
        #: current walk when it last came nearer. `turns` counts the rounds of all walks, `rounds`
        #: those of the current one, and `stalls` those since it last came nearer.
        self._tables = {name: zeros.clone() for name in ("turns", "rounds", "stalls")}
        self._tables |= {"distances": zeros + torch.inf, "marks": zeros + torch.inf}
        #: By seed: the `[2, values]` point and normal of its walk, in half precision.
        self._walks: dict[int, Tensor] = {}

    def pick_parents(self, queue: fuzzcore.Queue, count: int, rng: torch.Generator) -> Tensor:
        """Pick each seed once, then mostly the unbroken seeds that are nearest to the radius."""
        distances, turns = (self._tables[name][queue.seed_ids] for name in ("distances", "turns"))
        excess = (distances / self._setup.radius).clamp(1, 1e3)
        waits = (excess * (turns + 3) ** _ROUNDS_POWER).where(turns > 0, 0)
        unbroken, broken = (~queue.broken).nonzero()[:, 0], queue.broken.nonzero()[:, 0]
        if len(unbroken) and (turns[unbroken] > 0).all():
            count = min(count, max(_LEAST_SEEDS, int(_SHARE_OF_SEEDS * len(unbroken))))
        draws = torch.rand(count, generator=rng, device=rng.device)
        for_broken = min(len(broken), int((draws < _SHARE_FOR_BROKEN).sum()))
        first = unbroken[waits[unbroken].argsort(stable=True)[: count - for_broken]]
        rest = for_broken if len(first) else count
        return torch.cat([first, broken[turns[broken].argsort(stable=True)[:rest]]])

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> fuzzcore.Mutants:
        ids, tables = parents.seed_ids, self._tables
        valid = fuzzcore.ChangeSpace(self._setup.ball, parents.seeds)
        blank = valid.low.new_zeros((2, valid.low.shape[1]))
        walks = torch.stack([self._walks.get(seed, blank).float() for seed in ids.tolist()])
        is_new = ~walks[:, 0].any(1) | (tables["stalls"][ids] >= self._patience)
        rounds = tables["rounds"][ids].masked_fill(is_new, 0)
        mutants, distances = parents.seeds.clone(), torch.full_like(rounds, torch.inf)
        queries = torch.zeros_like(rounds)

        def fails(inputs: Tensor, rows: Tensor) -> Tensor:
            queries.index_add_(0, rows, torch.ones_like(rows, dtype=queries.dtype))
            with torch.no_grad():
                logits = step.model(inputs)
            # A label beyond the known classes has equal scores for all of them.
            own = logits.gather(1, parents.labels[rows, None])[:, 0]
            return (own < logits.amax(1)) | (own == logits.amin(1))

        if len(new := is_new.nonzero()[:, 0]):
            starts = valid.take(new)
            donors = self._donors(ids[new], step.rng)
            points, is_found = _bisect(starts, donors, lambda x, rows: fails(x, new[rows]))
            walks[new, 0], walks[new, 1] = points * is_found[:, None], 0
            mutants[new] = starts.on_grid(points)
            distances[new] = starts.distances(mutants[new])[:, 0].where(is_found, torch.inf)
        if len(old := (~is_new).nonzero()[:, 0]):

            def respond(inputs: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
                verdicts = fails(inputs, old[rows])
                return verdicts, verdicts.float()

            points, normals = walks[old].unbind(1)
            walk = fuzzcore.BoundaryWalk(valid.take(old), points, normals, rounds[old, None])
            mutants[old], distances[old] = walk.advance(respond, step.rng)
            walks[old], rounds[old] = torch.stack([walk.points, walk.normals], 1), walk.rounds[:, 0]
        gain = self._record(ids, walks, rounds, distances)
        return fuzzcore.Mutants(mutants, queries=queries, gain=gain)

    def _donors(self, ids: Tensor, rng: torch.Generator) -> Tensor:
        """Return `[donors, rows, *shape]` inputs that the model should give other classes.

        A seed's first walk gets the nearest seeds of other classes, and a later walk random ones.
        Where such seeds are lacking, the donors are noise.
        """
        seeds, space = self._setup.seeds, self._setup.space
        pool = seeds.some(min(_MOST_CANDIDATES, max(2, _MOST_CANDIDATE_VALUES // space.size)))
        own, others = (space.to_unit(seeds.inputs(each)).flatten(1) for each in (ids, pool))
        draws = torch.rand((len(ids), len(pool)), generator=rng, device=rng.device)
        ranks = torch.cdist(own, others).where(self._tables["turns"][ids, None] == 0, draws)
        ranks.masked_fill_(seeds.scores[pool].argmax(1) == seeds.labels[ids, None], torch.inf)
        ranks, places = ranks.topk(min(_DONORS, len(pool)), largest=False)
        noise = torch.rand((_DONORS, len(ids), *space.shape), generator=rng, device=rng.device)
        donors = space.bounds[0] + space.unscale(noise)
        rows, columns = ranks.isfinite().nonzero().T
        donors[columns, rows] = seeds.inputs(pool[places[rows, columns]])
        return donors

    def _record(self, ids: Tensor, walks: Tensor, rounds: Tensor, distances: Tensor) -> float:
        """Save the walks of these seeds after a round, and return what the round has gained."""
        tables, radius = self._tables, self._setup.radius
        before = tables["distances"][ids]
        tables["distances"][ids] = after = before.minimum(distances)
        is_nearer = (distances < _NEARER * tables["marks"][ids]) | (rounds == 0)
        tables["marks"][ids] = distances.where(is_nearer, tables["marks"][ids])
        tables["stalls"][ids] = (tables["stalls"][ids] + 1).masked_fill(is_nearer, 0)
        tables["turns"][ids] += 1
        tables["rounds"][ids] = rounds
        self._walks |= {seed: walk.half() for seed, walk in zip(ids.tolist(), walks, strict=True)}
        self._forget_farthest()
        # A first point counts as if it had come from twice as far.
        progress = (before / after).log().nan_to_num(0, math.log(2))
        approach = progress / (progress + (after / radius).log())
        gains = torch.where(after > radius, _APPROACH_GAIN * approach, _CLOSER_GAIN * progress)
        return float(gains.nan_to_num(0, 0, 0).sum())

    def _forget_farthest(self) -> None:
        most = max(_LEAST_SEEDS, _MOST_KEPT_VALUES // (2 * self._setup.space.size))
        if len(self._walks) > most:
            # A walk that has reached the ball matters less than any that is still on its way.
            marks = self._tables["marks"]
            order = marks.where(marks > self._setup.radius, torch.inf).tolist()
            kept = sorted(self._walks, key=lambda seed: (order[seed], seed))[:most]
            self._walks = {seed: self._walks[seed] for seed in kept}

    def state_dict(self) -> dict[str, Any]:
        walks = {"walks": torch.stack([*self._walks.values()])} if self._walks else {}
        return self._tables | {"seeds": list(self._walks)} | walks

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tables = {name: state[name] for name in self._tables}
        self._walks = dict(zip(state["seeds"], state.get("walks", ()), strict=True))

    def merge_state(self, state: dict[str, Any]) -> None:
        """Take over the walk of each seed on which the other copy has spent more rounds."""
        is_ahead = state["turns"] > self._tables["turns"]
        self._tables = {n: state[n].where(is_ahead, mine) for n, mine in self._tables.items()}
        walks = zip(state["seeds"], state.get("walks", ()), strict=True)
        self._walks |= {seed: walk for seed, walk in walks if is_ahead[seed]}
        self._forget_farthest()


def _bisect(
    valid: fuzzcore.ChangeSpace, donors: Tensor, fails: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the least failing change towards any donor, and whether each row has found one.

    All donors of a row are tried at one radius. Once some of them fail, the others are dropped.
    """
    changes = torch.stack([valid.clip(valid.of(each)) for each in donors])
    sizes = torch.stack([valid.sizes(each) for each in changes])
    is_alive = torch.ones_like(sizes[:, :, 0], dtype=torch.bool)
    points, is_found = changes[0].clone(), ~is_alive[0]
    low, high = torch.zeros_like(sizes[0]), sizes.amax(0)
    for done in range(_BISECTIONS):
        # A row that has found nothing halfway tries the donors themselves.
        radii = ((low + high) / 2).where(is_found[:, None] | (done != 1), high)
        which, rows = is_alive.nonzero().T
        part = valid.take(rows)
        tried = part.project(changes[which, rows], radii[rows].minimum(sizes[which, rows]))
        has_failed = torch.zeros_like(is_alive)
        has_failed[which, rows] = failing = fails(part.on_grid(tried), rows)
        is_nearer = has_failed.any(0)
        is_first = failing & (which == has_failed.int().argmax(0)[rows])
        points[rows[is_first]] = tried[is_first]
        is_found |= is_nearer
        is_alive = has_failed.where(is_nearer, is_alive & (is_found | (done == 0)))
        low, high = low.where(is_nearer[:, None], radii), radii.where(is_nearer[:, None], high)
        if not is_alive.any():
            break
    return points, is_found
