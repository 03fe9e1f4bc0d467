"""Transformations stacked along a lineage."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore

# Queue entries name a link by its place in this list, so a new one goes at the end.
_USUAL = (
    *("translate", "scale", "shear", "rotate", "brightness", "contrast", "blur", "median"),
    *("erode", "dilate", "motion", "jpeg", "occlude", "noise", "pixels", "fog", "rain"),
)
#: A step's notes are its link's place, counted from 1, and then that link's parameters.
_STEP = 1 + fuzzcore.Transformation.note_size
_DEPTHS = {"deephunter": 12, "deeptest": 4}
#: DeepHunter's alpha and beta.
_FEW_VALUES, _FAINT = 0.02, 0.2
_MOST_WAITING, _CERTAIN = 4096, 1e12
#: A kind that the rule seldom admits is seldom drawn, or most of the work would be thrown away.
_SELDOM, _LEAST_CHANCE, _MOST_COUNTED = 0.5, 0.02, 1e5


def _links(
    setup: fuzzcore.Setup, names: Sequence[str], options: dict[str, str]
) -> Iterator[fuzzcore.Transformation]:
    specs: dict[str, list[str]] = {name: [] for name in names}
    for key, text in options.items():
        name, _, option = key.partition(".")
        low, colon, high = text.partition(":")
        # The keys of options arrive with '_' for '-'.
        name = next((known for known in specs if known.replace("-", "_") == name), name)
        if name not in specs:
            raise ValueError(f"'{name}' is no option, and none of its links: {', '.join(specs)}.")
        if not (option or colon):
            raise ValueError(f"{key}={text} is no range. Write {key}=LOW:HIGH.")
        specs[name].append(f"{option}={text}" if option else f"low={low},high={high}")
    for name, settings in specs.items():
        link = setup.mutator(f"{name}:{','.join(settings)}")
        if not isinstance(link, fuzzcore.Transformation):
            raise ValueError(f"'{name}' is no fuzzcore.Transformation, so it cannot be a link.")
        if type(link).admits is not fuzzcore.Mutator.admits or link.note_size != _STEP - 1:
            raise ValueError(
                f"'{name}' has its own admits or note_size, which a chain cannot keep."
            )
        yield link


class Chain(fuzzcore.Mutator):
    """Add transformations to a queue entry, so that what raised coverage is built on.

    rule: deephunter adds one at a time, and at most one that moves pixels. Against the seed, so
      moved, fewer than 2% of the values may differ, or else none by 20% of the range.
      deeptest adds two at a time, the first of a kind that has raised coverage, and each kind once.
    of: the transformations, your own too. By default every built-in one but reflect.
    depth: the most in one lineage; by default 12 for deephunter and 4 for deeptest.
    NAME: a link's range, as in rotate=-5:5, or another of its options, as in blur.kind=box.
    """

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        rule: Literal["deephunter", "deeptest"] = "deephunter",
        of: Sequence[str] = _USUAL,
        depth: Annotated[int, Field(ge=1, le=64)] | None = None,
        **options: str,
    ) -> None:
        setup.require_images()
        self._setup, self._is_hunter = setup, rule == "deephunter"
        self._links = list(_links(setup, of, options))
        self._depth = depth or _DEPTHS[rule]
        self.note_size = self._depth * _STEP
        self._moves = torch.tensor(
            [False, *(link.geometric for link in self._links)], device=setup.device
        )
        #: Kinds that have raised coverage, oldest first; and each row's last two kinds.
        self._waiting = self._added = torch.empty(0, dtype=torch.int64, device=setup.device)
        #: How often each kind was admitted, and drawn, after each kind's change of the values.
        self._record = torch.ones((2, len(self._moves), len(self._moves)), device=setup.device)
        bound = "by DeepHunter's rule" if self._is_hunter else "each at most once"
        links = ", ".join(link.limits for link in self._links)
        self.limits = f"a chain of up to {self._depth}, {bound}, of {links}"

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> fuzzcore.Mutants:
        images, steps = parents.inputs, self._steps(parents.notes)
        # A lineage that can grow no further gives way to a new one.
        (full,) = (~self._allowed(steps).any(1)).nonzero(as_tuple=True)
        if len(full):
            images[full], steps[full] = parents.seeds[full], 0
        if self._is_hunter:
            kinds = steps[:, :, 0].long()
            changes = kinds.masked_fill_(self._moves[kinds], 0)
            last = changes.gather(1, (changes > 0).cumsum(1).argmax(1, keepdim=True)).squeeze(1)
            chances = (self._record[0] / self._record[1] / _SELDOM).square().clamp(_LEAST_CHANCE, 1)
            added = last, self._extend(images, steps, chances[last], step.rng)
        else:
            chances = images.new_ones((len(images), len(self._moves)))
            wanted, self._waiting = self._waiting[: len(images)], self._waiting[len(images) :]
            urged = chances.clone()
            urged[: len(wanted)].scatter_(1, wanted[:, None], _CERTAIN)
            first = self._extend(images, steps, urged, step.rng, is_last=False)
            added = first, self._extend(images, steps, chances, step.rng)
        self._added = torch.stack(added, 1)
        return fuzzcore.Mutants(images, notes=steps.flatten(1))

    def _steps(self, notes: Tensor) -> Tensor:
        return notes.view(len(notes), self._depth, _STEP)

    def _allowed(self, steps: Tensor) -> Tensor:
        """`[rows, 1 + links]` bool: which kinds may come next."""
        kinds = steps[:, :, 0].long()
        if self._is_hunter:
            barred = self._moves & self._moves[kinds].any(1, keepdim=True)
        else:
            barred = self._moves.new_zeros((len(kinds), len(self._moves))).scatter_(1, kinds, True)
        barred[:, 0] = True
        return ~barred & (kinds[:, -1:] == 0)

    def _extend(
        self,
        images: Tensor,
        steps: Tensor,
        chances: Tensor,
        rng: torch.Generator,
        is_last: bool = True,
    ) -> Tensor:
        """Add a step in place, where one is allowed. Returns the kinds, with 0 for none."""
        chances = chances * self._allowed(steps)
        chances[:, 0] = ~chances.any(1)
        kinds = torch.multinomial(chances, 1, generator=rng).squeeze(1)
        added = steps.new_zeros((len(steps), _STEP))
        added[:, 0] = kinds
        for link, rows in self._groups(kinds):
            parameters = link.draw(len(rows), rng)
            changed = link.apply(images.index_select(0, rows), parameters)
            # Every step ends on the grid, as the engine makes the last, so that it can be repeated.
            images.index_copy_(0, rows, changed if is_last else self._setup.space.snap(changed))
            added[:, 1:].index_copy_(0, rows, parameters)
        (rows,) = kinds.nonzero(as_tuple=True)
        steps[rows, steps[:, :, 0].count_nonzero(1)[rows]] = added[rows]
        return kinds

    def _groups(self, kinds: Tensor) -> Iterator[tuple[fuzzcore.Transformation, Tensor]]:
        groups = kinds.argsort(stable=True).split(kinds.bincount().tolist())
        for kind, rows in enumerate(groups):
            if kind and len(rows):
                yield self._links[kind - 1], rows

    def admits(self, samples: fuzzcore.Samples) -> Tensor | None:
        if not self._is_hunter:
            return None
        steps, references = self._steps(samples.notes), samples.seeds
        moves = (steps * self._moves[steps[:, :, :1].long()]).sum(1)  # a row has one at most
        is_only_moved = (moves[:, 0] > 0) & (steps[:, :, 0].count_nonzero(1) == 1)
        for link, rows in self._groups(moves[:, 0].long() * ~is_only_moved):
            moved = link.apply(references.index_select(0, rows), moves[rows, 1:])
            references.index_copy_(0, rows, self._setup.space.snap(moved))
        changes = references.sub_(samples.inputs).abs_().flatten(1)
        is_faint = changes.amax(1) < _FAINT - 1e-6
        is_valid = (
            is_only_moved | is_faint | (changes.sign_().sum(1) < _FEW_VALUES * changes.shape[1])
        )
        cases = self._added[samples.mutant_rows].unbind(1)
        self._record[0].index_put_(cases, is_valid.float(), accumulate=True)
        self._record[1].index_put_(cases, self._record.new_ones(()), accumulate=True)
        self._record *= (_MOST_COUNTED / self._record[1]).clamp(max=1)
        return is_valid

    def expect(self, answers: Tensor, notes: Tensor) -> Tensor:
        if any(type(link).expect is not fuzzcore.Mutator.expect for link in self._links):
            for step in self._steps(notes).unbind(1):
                for link, rows in self._groups(step[:, 0].long()):
                    answers[rows] = link.expect(answers[rows], step[rows, 1:])
        return answers

    def describe(self, notes: Sequence[float]) -> str:
        steps = (notes[start : start + _STEP] for start in range(0, len(notes), _STEP))
        return ", then ".join(
            self._links[int(kind) - 1].describe(parameters) for kind, *parameters in steps if kind
        )

    def simplify(self, seeds: Tensor, notes: Tensor) -> fuzzcore.Mutants:
        """Each step left out, and each step milder."""
        steps, parents, variants = self._steps(notes), [], []
        for place in range(self._depth):
            rest = torch.cat([steps[:, :place], steps[:, place + 1 :], 0 * steps[:, :1]], 1)
            for link, rows in self._groups(steps[:, place, 0].long()):
                variants.append(rest[rows])
                parents.append(rows)
                for milder in link.milder(steps[rows, place, 1:]).unbind(1):
                    is_new = (milder != steps[rows, place, 1:]).any(1)
                    variants.append(steps[rows[is_new]])
                    variants[-1][:, place, 1:] = milder[is_new]
                    parents.append(rows[is_new])
        rows, steps = torch.cat(parents), torch.cat(variants)
        images = seeds[rows]
        for step in steps.unbind(1):
            for link, own in self._groups(step[:, 0].long()):
                images[own] = self._setup.space.snap(link.apply(images[own], step[own, 1:]))
        self._added = rows.new_zeros((len(rows), 2))
        return fuzzcore.Mutants(images, rows, steps.flatten(1))

    def learn(self, gains: Tensor) -> None:
        if not self._is_hunter:
            kinds = self._added[gains > 0].flatten()
            self._waiting = torch.cat([self._waiting, kinds[kinds > 0]])[-_MOST_WAITING:]

    def state_dict(self) -> dict[str, Any]:
        return {"waiting": self._waiting, "record": self._record}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._waiting, self._record = state["waiting"], state["record"]
