"""Applies several transformations on top of each other, as DeepHunter and DeepTest do.

A chain's *links* are the transformations that it may use. A *kind* is the number of a link,
counted from 1, and kind 0 means "no link". A mutant's notes list the *steps* that lead from its
seed to the mutant. Each step is a kind and that link's three parameters. Unused steps are zeros.
If the seeds are padded, the notes end with the two offsets of their seed's `Centring`.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

import fuzzcore
from fuzzcore_plugins.mutators.transformations.corruption import Corruption
from fuzzcore_plugins.mutators.transformations.label_changes import grown_covers, moved_covers

# Stored campaigns rely on this list: their notes refer to a link by its position, and their claim
# names every link.
_DEFAULT_LINKS = (
    "translate",
    "scale",
    "shear",
    "rotate",
    "brightness",
    "contrast",
    "blur",
    "median",
    "erode",
    "dilate",
    "motion",
    "jpeg",
    "occlude",
    "noise",
    "pixels",
    "fog",
    "rain",
)
_STEP_SIZE = 1 + fuzzcore.Transformation.note_size
_DEFAULT_DEPTHS = {"deephunter": 12, "deeptest": 4}
#: DeepHunter's alpha and beta. Its rule admits a mutant if less than the first share of its values
#: has changed, or if every value has changed by less than the second number.
_FEW_VALUES, _SMALL_CHANGE = 0.02, 0.2
#: A kind that DeepHunter's rule admits less often than this rate is drawn with a lower weight, but
#: never below the least weight. Otherwise most mutants would be thrown away.
_GOOD_ADMISSION_RATE, _LEAST_WEIGHT = 0.5, 0.02
#: A pair of kinds has its counts scaled down to at most this many draws, so that old draws fade.
_MOST_COUNTED = 1e5
#: For DeepTest: the most kinds that wait to be used again, and a weight that forces a draw.
_MOST_WAITING, _FORCING_WEIGHT = 4096, 1e12


def _make_links(
    setup: fuzzcore.Setup, names: Sequence[str], options: dict[str, str]
) -> Iterator[fuzzcore.Transformation]:
    """Make each named transformation, with the options NAME=LOW:HIGH and NAME.OPTION=VALUE."""
    link_options: dict[str, list[str]] = {name: [] for name in names}
    for key, text in options.items():
        name, _, option = key.partition(".")
        low, colon, high = text.partition(":")
        # The parser of options has replaced each '-' in the key with '_'.
        name = next((known for known in names if known.replace("-", "_") == name), name)
        if name not in link_options:
            raise ValueError(
                f"'{name}' is no option, and none of its links: {', '.join(link_options)}."
            )
        if not (option or colon):
            raise ValueError(f"{key}={text} is no range. Write {key}=LOW:HIGH.")
        link_options[name].append(f"{option}={text}" if option else f"low={low},high={high}")
    for name, texts in link_options.items():
        link = setup.mutator(f"{name}:{','.join(texts)}")
        if not isinstance(link, fuzzcore.Transformation):
            raise ValueError(f"'{name}' is no fuzzcore.Transformation, so it cannot be a link.")
        if type(link).admits is not fuzzcore.Mutator.admits or link.note_size != _STEP_SIZE - 1:
            raise ValueError(
                f"'{name}' has its own admits or note_size, which a chain cannot keep."
            )
        yield link


def _limits_of(link: fuzzcore.Transformation) -> str:
    """Return a link's limits, in words for the claim.

    A plugin may take the name of a corruption, and a link's name is stored without its package. A
    stored campaign is refused if these words change, so neither can replace the other unnoticed.
    """
    return f"built-in {link.limits}" if isinstance(link, Corruption) else link.limits


class Chain(fuzzcore.Mutator):
    """Add more transformations to a queue entry, to build on results that raised coverage.

    rule: deephunter adds one transformation at a time, and at most one that moves pixels. It
      compares the mutant with the seed after that move: fewer than 2% of the values may differ,
      or else no value may differ by 20% of the range. deeptest adds two at a time, and uses each
      kind once. If possible, the first of the two is of a kind that has raised coverage.
    of: the transformations to use, which may be your own. Some built-in ones, such as reflect,
      snow and glare, are used only if they are named.
    depth: the most transformations on one seed. By default 12 for deephunter and 4 for deeptest.
    NAME: a link's range, as in rotate=-5:5, or another of its options, as in blur.kind=box.
    """

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        rule: Literal["deephunter", "deeptest"] = "deephunter",
        of: Sequence[str] = _DEFAULT_LINKS,
        depth: Annotated[int, Field(ge=1, le=64)] | None = None,
        **options: str,
    ) -> None:
        setup.require_images()
        self._space, self._rule, device = setup.space, rule, setup.device
        self._links = links = list(_make_links(setup, of, options))
        self._depth = depth or _DEFAULT_DEPTHS[rule]
        self.note_size = self._depth * _STEP_SIZE + 2 * setup.space.is_padded
        self.any_task = all(link.any_task for link in links)
        mildest = [(link, torch.tensor([[link.low, 0.0, 0.0]], device=device)) for link in links]
        self._can_move = any(link.matrices(notes) is not None for link, notes in mildest)
        self._can_bend = any(link.displacement(notes) is not None for link, notes in mildest)
        self._can_cover = any(link.covers(notes) is not None for link, notes in mildest)
        #: `[kinds]` bool: whether each kind's link is `geometric`, that is, moves pixels.
        self._is_geometric = torch.tensor([False, *(k.geometric for k in links)], device=device)
        #: For DeepTest: the kinds that have raised coverage and wait to be used, oldest first.
        self._waiting = torch.empty(0, dtype=torch.int64, device=device)
        #: For DeepHunter, `[2, previous kind, new kind]`: how many mutants the rule admitted, and
        #: how many were drawn. The previous kind is that of the last step that was not geometric.
        self._counts = torch.ones((2, 1 + len(links), 1 + len(links)), device=device)
        #: `[rows, 2]`, for the latest mutants. DeepHunter: the previous kind and the new kind.
        #: DeepTest: both new kinds.
        self._latest_kinds = self._waiting.view(0, 2)
        restriction = "by DeepHunter's rule" if rule == "deephunter" else "each at most once"
        ranges = ", ".join(map(_limits_of, links))
        self.limits = f"a chain of up to {self._depth}, {restriction}, of {ranges}"

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> fuzzcore.Mutants:
        images, steps = parents.inputs, self._as_steps(parents.notes)
        # A chain that cannot grow any further starts again from its seed.
        is_full = ~self._allowed_kinds(steps).any(1)
        if is_full.any():
            images[is_full], steps[is_full] = parents.seeds[is_full], 0
        grow = self._grow_deephunter if self._rule == "deephunter" else self._grow_deeptest
        seeds = parents.seeds if self._space.is_padded else None
        self._latest_kinds = torch.stack(grow(images, seeds, steps, step.rng), 1)
        return fuzzcore.Mutants(images, notes=self._as_notes(steps, seeds))

    def _grow_deephunter(
        self, images: Tensor, seeds: Tensor | None, steps: Tensor, rng: torch.Generator
    ) -> list[Tensor]:
        """Add one step in place. Return each row's previous kind and new kind."""
        kinds = steps[:, :, 0].long()
        kinds.masked_fill_(self._is_geometric[kinds], 0)
        last_position = (kinds > 0).cumsum(1).argmax(1, keepdim=True)
        previous = kinds.gather(1, last_position).squeeze(1)
        admitted, drawn = self._counts
        weights = (admitted / drawn / _GOOD_ADMISSION_RATE).square().clamp(_LEAST_WEIGHT, 1)
        return [previous, self._add_step(images, seeds, steps, weights[previous], rng)]

    def _grow_deeptest(
        self, images: Tensor, seeds: Tensor | None, steps: Tensor, rng: torch.Generator
    ) -> list[Tensor]:
        """Add two steps in place, the first of a waiting kind if possible. Return both kinds."""
        weights = images.new_ones((len(images), len(self._is_geometric)))
        preferred, self._waiting = self._waiting[: len(images)], self._waiting[len(images) :]
        first_weights = weights.clone()
        first_weights[: len(preferred)].scatter_(1, preferred[:, None], _FORCING_WEIGHT)
        first = self._add_step(images, seeds, steps, first_weights, rng, snap=True)
        return [first, self._add_step(images, seeds, steps, weights, rng)]

    def _as_steps(self, notes: Tensor) -> Tensor:
        """View notes as `[rows, depth, 4]` steps."""
        return notes[:, : self._depth * _STEP_SIZE].view(len(notes), self._depth, _STEP_SIZE)

    def _as_notes(self, steps: Tensor, seeds: Tensor | None) -> Tensor:
        """Return the notes of mutants with these steps. `seeds` are given if they are padded."""
        if seeds is None:
            return steps.flatten(1)
        return torch.cat([steps.flatten(1), fuzzcore.Centring.of(self._space, seeds).offsets], 1)

    def _allowed_kinds(self, steps: Tensor) -> Tensor:
        """Return `[rows, kinds]` bool: the kinds that the rule allows as each row's next step."""
        kinds = steps[:, :, 0].long()
        if self._rule == "deephunter":
            has_moved = self._is_geometric[kinds].any(1, keepdim=True)
            is_barred = self._is_geometric & has_moved
        else:
            is_barred = self._is_geometric.new_zeros((len(kinds), len(self._is_geometric)))
            is_barred.scatter_(1, kinds, True)
        is_barred[:, 0] = True
        has_room = kinds[:, -1:] == 0
        return ~is_barred & has_room

    def _add_step(
        self,
        images: Tensor,
        seeds: Tensor | None,
        steps: Tensor,
        weights: Tensor,
        rng: torch.Generator,
        snap: bool = False,
    ) -> Tensor:
        """Draw a kind for each row by `[rows, kinds]` weights, and add that step in place.

        Both `images` and `steps` are changed. Returns the `[rows]` kinds, with 0 where no step was
        allowed. Every step must end on the grid, so that the notes can repeat it. The engine rounds
        only the finished mutant, so pass `snap` to round the images if another step follows.
        """
        weights = weights * self._allowed_kinds(steps)
        weights[:, 0] = ~weights.any(1)
        kinds = torch.multinomial(weights, 1, generator=rng).squeeze(1)
        new_steps = steps.new_zeros((len(steps), _STEP_SIZE))
        new_steps[:, 0] = kinds
        for link, rows in self._rows_by_link(kinds):
            parameters = link.draw(len(rows), rng)
            changed = self._apply_link(link, images, seeds, rows, parameters)
            images.index_copy_(0, rows, self._space.snap(changed) if snap else changed)
            new_steps[:, 1:].index_copy_(0, rows, parameters)
        (rows,) = kinds.nonzero(as_tuple=True)
        steps[rows, steps[rows, :, 0].count_nonzero(1)] = new_steps[rows]
        return kinds

    def _apply_link(
        self,
        link: fuzzcore.Transformation,
        images: Tensor,
        seeds: Tensor | None,
        rows: Tensor,
        parameters: Tensor,
    ) -> Tensor:
        """Return some rows of the images after one step. `seeds` are given if they are padded.

        The engine restores the padding after each mutation. So every step must restore it, or a
        mutant would depend on how its steps were split into mutations.
        """
        images = images.index_select(0, rows)
        if seeds is None:
            return link.apply(images, parameters)
        seeds = seeds.index_select(0, rows)
        if not link.geometric:
            return self._space.hold(link.apply(images, parameters), seeds)
        centring = fuzzcore.Centring.of(self._space, seeds)
        moved = link.apply(centring.centre(images), parameters)
        return self._space.hold(centring.restore(moved, link.matrices(parameters)), seeds)

    def _rows_by_link(self, kinds: Tensor) -> Iterator[tuple[fuzzcore.Transformation, Tensor]]:
        """Yield each link that occurs in the `[rows]` kinds, with the rows that have it."""
        groups = kinds.argsort(stable=True).split(kinds.bincount(minlength=1).tolist())
        for link, rows in zip(self._links, groups[1:], strict=False):
            if len(rows):
                yield link, rows

    def _replay(self, steps: Tensor) -> Iterator[tuple[fuzzcore.Transformation, Tensor, Tensor]]:
        """Go through the steps in order. Yield a link, the rows that use it, and its parameters."""
        for step in steps.unbind(1):
            for link, rows in self._rows_by_link(step[:, 0].long()):
                yield link, rows, step[rows, 1:]

    def _apply_steps(self, images: Tensor, steps: Tensor) -> Tensor:
        """Apply the steps to some seeds in place, rounding to the grid after each. Return them."""
        seeds = images.clone() if self._space.is_padded else None
        for link, rows, parameters in self._replay(steps):
            changed = self._apply_link(link, images, seeds, rows, parameters)
            images.index_copy_(0, rows, self._space.snap(changed))
        return images

    def admits(self, samples: fuzzcore.Samples) -> Tensor | None:
        """Return `[rows]` bool: which samples obey DeepHunter's rule. For DeepTest, return None.

        Also count how often each kind passes, which sets the weights of later draws.
        """
        if self._rule != "deephunter":
            return None
        steps = self._as_steps(samples.notes)
        # A row has at most one geometric step, so the sum picks that step out.
        move = (steps * self._is_geometric[steps[:, :, :1].long()]).sum(1, keepdim=True)
        is_only_moved = (move[:, 0, 0] > 0) & (steps[:, :, 0].count_nonzero(1) == 1)
        move[is_only_moved] = 0  # These rows pass anyway, so their seeds need not be moved.
        changes = self._apply_steps(samples.seeds, move).sub_(samples.inputs).abs_().flatten(1)
        is_small = changes.amax(1) < _SMALL_CHANGE - 1e-6
        is_sparse = changes.sign_().sum(1) < _FEW_VALUES * changes.shape[1]
        is_valid = is_only_moved | is_small | is_sparse
        kind_pairs = self._latest_kinds[samples.mutant_rows].unbind(1)
        admitted, drawn = self._counts
        admitted.index_put_(kind_pairs, is_valid.float(), accumulate=True)
        drawn.index_put_(kind_pairs, drawn.new_ones(()), accumulate=True)
        self._counts *= (_MOST_COUNTED / drawn).clamp(max=1)
        return is_valid

    def expect(self, answers: Tensor, notes: Tensor) -> Tensor:
        if any(type(link).expect is not fuzzcore.Mutator.expect for link in self._links):
            for link, rows, parameters in self._replay(self._as_steps(notes)):
                answers[rows] = link.expect(answers[rows], parameters)
        return answers

    def matrices(self, notes: Tensor) -> Tensor | None:
        """Return each row's moves in their order, or None if no link moves the picture.

        They are not multiplied, since what one step pushes out of the frame does not come back.
        """
        if not self._can_move:
            return None
        steps = self._as_steps(notes)
        unmoved = torch.eye(2, 3, device=notes.device).expand(*steps.shape[:2], -1, -1)
        moves = unmoved.clone()
        counts = torch.zeros(len(notes), dtype=torch.int64, device=notes.device)
        for link, rows, parameters in self._replay(steps):
            for matrices in self._moves_of(link, parameters, notes[rows]):
                if (counts[rows] == moves.shape[1]).any():  # A link has moved several times.
                    moves = torch.cat([moves, unmoved], 1)
                moves[rows, counts[rows]] = matrices
                counts[rows] += 1
        return moves[:, : max([1, *counts.tolist()])]

    def displacement(self, notes: Tensor) -> Tensor | None:
        """Return the sum of the links' displacements, each as the later moves have stretched it."""
        if not self._can_bend:
            return None
        pixels = notes.new_zeros(len(notes))
        for link, rows, parameters in self._replay(self._as_steps(notes)):
            for matrices in self._moves_of(link, parameters, notes[rows]):
                pixels[rows] *= matrices[:, :, :2].abs().sum(2).amax(1)
            if (more := link.displacement(parameters)) is not None:
                pixels[rows] += more
        return pixels

    def covers(self, notes: Tensor) -> Tensor | None:
        """Return the links' covers, each as an upright box around where later steps took it."""
        if not self._can_cover:
            return None
        covers = notes.new_zeros((len(notes), 1, 5))
        counts = torch.zeros(len(notes), dtype=torch.int64, device=notes.device)
        for link, rows, parameters in self._replay(self._as_steps(notes)):
            for matrices in self._moves_of(link, parameters, notes[rows]):
                covers[rows] = moved_covers(covers[rows], matrices)
            if (pixels := link.displacement(parameters)) is not None:
                covers[rows] = grown_covers(covers[rows], pixels)
            if (added := link.covers(parameters)) is None:
                continue
            if centring := self._centring_of(link, notes[rows]):
                added = centring.restore_covers(added, link.matrices(parameters))
            places = counts[rows, None] + torch.arange(added.shape[1], device=notes.device)
            counts[rows] += added.shape[1]
            covers = pad(covers, (0, 0, 0, max(0, int(counts.max()) - covers.shape[1])))
            covers[rows[:, None], places] = added.float()
        return covers

    def _moves_of(
        self, link: fuzzcore.Transformation, parameters: Tensor, notes: Tensor
    ) -> Sequence[Tensor]:
        """Return the `[rows, 2, 3]` matrices of one step of the mutants that have these notes."""
        if (matrices := link.matrices(parameters)) is None:
            return ()
        if centring := self._centring_of(link, notes):
            matrices = centring.around(matrices)
        return matrices.unbind(1) if matrices.ndim == 4 else (matrices,)

    def _centring_of(
        self, link: fuzzcore.Transformation, notes: Tensor
    ) -> fuzzcore.Centring | None:
        is_centred = self._space.is_padded and link.geometric
        return fuzzcore.Centring(notes[:, -2:]) if is_centred else None

    def describe(self, notes: Sequence[float]) -> str:
        steps = (notes[n * _STEP_SIZE : (n + 1) * _STEP_SIZE] for n in range(self._depth))
        return ", then ".join(
            self._links[int(kind) - 1].describe(parameters) for kind, *parameters in steps if kind
        )

    def simplify(self, seeds: Tensor, notes: Tensor) -> fuzzcore.Mutants:
        """Make variants of each chain, in which one step is left out or is milder."""
        steps, parent_rows, variants = self._as_steps(notes), [], []
        for position in range(self._depth):
            without = [steps[:, :position], steps[:, position + 1 :], 0 * steps[:, :1]]
            for link, rows, parameters in self._replay(steps[:, position, None]):
                variants.append(torch.cat(without, 1)[rows])
                parent_rows.append(rows)
                for milder in link.milder(parameters.clone()).unbind(1):
                    is_new = (milder != parameters).any(1)
                    variants.append(steps[rows[is_new]])
                    variants[-1][:, position, 1:] = milder[is_new]
                    parent_rows.append(rows[is_new])
        rows, steps = torch.cat(parent_rows), torch.cat(variants)
        # `admits` sees these mutants too. Kind 0 keeps them out of the real kinds' counts.
        self._latest_kinds = rows.new_zeros((len(rows), 2))
        notes = torch.cat([steps.flatten(1), notes[rows, self._depth * _STEP_SIZE :]], 1)
        return fuzzcore.Mutants(self._apply_steps(seeds[rows], steps), rows, notes)

    def learn(self, gains: Tensor) -> None:
        if self._rule == "deeptest":
            kinds = self._latest_kinds[gains > 0].flatten()
            self._waiting = torch.cat([self._waiting, kinds[kinds > 0]])[-_MOST_WAITING:]

    def state_dict(self) -> dict[str, Any]:
        return {"waiting": self._waiting, "record": self._counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._waiting, self._counts = state["waiting"], state["record"]
