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
_MOST_WAITING = 4096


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
        #: Kinds that have raised coverage, oldest first, and those that were last added.
        self._waiting = self._added = torch.empty(0, dtype=torch.int64, device=setup.device)
        bound = "by DeepHunter's rule" if self._is_hunter else "each at most once"
        links = ", ".join(link.limits for link in self._links)
        self.limits = f"a chain of up to {self._depth}, {bound}, of {links}"

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> fuzzcore.Mutants:
        images, steps = parents.inputs, self._steps(parents.notes)
        # A lineage that can grow no further gives way to a new one.
        (full,) = (~self._allowed(steps).any(1)).nonzero(as_tuple=True)
        images[full], steps[full] = parents.seeds[full], 0
        first = self._extend(images, steps, step.rng, self._take_waiting(len(images)))
        if not self._is_hunter:
            second = self._extend(images, steps, step.rng, first[:0])
            self._added = torch.stack([first, second], 1)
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
        self, images: Tensor, steps: Tensor, rng: torch.Generator, wanted: Tensor
    ) -> Tensor:
        """Add a step in place, where one is allowed. Returns the kinds, with 0 for none."""
        allowed = self._allowed(steps)
        lots = torch.rand(allowed.shape, generator=rng, device=rng.device).add_(1)
        lots[torch.arange(len(wanted), device=rng.device), wanted] = 3
        kinds, lengths = (lots * allowed).argmax(1), steps[:, :, 0].count_nonzero(1)
        for kind, link, rows in self._groups(kinds):
            parameters = link.draw(len(rows), rng)
            changed = link.apply(images.index_select(0, rows), parameters)
            images.index_copy_(0, rows, self._setup.space.snap(changed))
            steps[rows, lengths[rows]] = torch.nn.functional.pad(parameters, (1, 0), value=kind)
        return kinds

    def _groups(self, kinds: Tensor) -> Iterator[tuple[int, fuzzcore.Transformation, Tensor]]:
        groups = kinds.argsort(stable=True).split(kinds.bincount().tolist())
        for kind, rows in enumerate(groups):
            if kind and len(rows):
                yield kind, self._links[kind - 1], rows

    def admits(self, samples: fuzzcore.Samples) -> Tensor | None:
        if not self._is_hunter:
            return None
        steps, references = self._steps(samples.notes), samples.seeds
        moves = (steps * self._moves[steps[:, :, :1].long()]).sum(1)  # a row has one at most
        is_only_moved = (moves[:, 0] > 0) & (steps[:, :, 0].count_nonzero(1) == 1)
        for _, link, rows in self._groups(moves[:, 0].long() * ~is_only_moved):
            moved = link.apply(references.index_select(0, rows), moves[rows, 1:])
            references.index_copy_(0, rows, self._setup.space.snap(moved))
        changes = references.sub_(samples.inputs).abs_().flatten(1)
        is_faint = changes.amax(1) < _FAINT - 1e-6
        return is_only_moved | is_faint | (changes.sign_().sum(1) < _FEW_VALUES * changes.shape[1])

    def expect(self, answers: Tensor, notes: Tensor) -> Tensor:
        if any(type(link).expect is not fuzzcore.Mutator.expect for link in self._links):
            for step in self._steps(notes).unbind(1):
                for _, link, rows in self._groups(step[:, 0].long()):
                    answers[rows] = link.expect(answers[rows], step[rows, 1:])
        return answers

    def describe(self, notes: Sequence[float]) -> str:
        steps = (notes[start : start + _STEP] for start in range(0, len(notes), _STEP))
        return ", then ".join(
            self._links[int(kind) - 1].describe(parameters) for kind, *parameters in steps if kind
        )

    def _take_waiting(self, most: int) -> Tensor:
        taken, self._waiting = self._waiting[:most], self._waiting[most:]
        return taken

    def learn(self, gains: Tensor) -> None:
        if not self._is_hunter:
            kinds = self._added[gains > 0].flatten()
            self._waiting = torch.cat([self._waiting, kinds[kinds > 0]])[-_MOST_WAITING:]

    def state_dict(self) -> dict[str, Any]:
        return {"waiting": self._waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._waiting = state["waiting"]
