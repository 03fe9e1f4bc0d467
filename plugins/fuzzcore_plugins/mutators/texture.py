"""A search by scores for large images, after the Square Attack (Andriushchenko et al. 2020).

That attack starts from vertical stripes, and then fills ever smaller squares with one colour. Here
a square may also get a grating, to which networks for photos react far more than to noise.
"""

import math
from typing import Any

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.bandit import Bandit

#: The patterns: random columns, one colour, and gratings with these periods in pixels.
_COLUMNS, _FLAT = 0, 1
_PERIODS = (2.5, 4, 6, 10, 16)
#: A grating's waves run across the image, down it, or at a random angle.
_ACROSS, _DOWN, _SLANTED = _DIRECTIONS = range(3)
#: With the first colouring, each channel has its own sign. The others are grey, which does more.
_COLOURINGS = 3
#: An entry enters a new stage whenever the queries spent on it grow fourfold.
_STAGES = 6
#: An entry's first mutants cover the whole image. After `_WHOLE_TRIES` queries, a square's side is
#: a random share of the image's, from the first of these to the second, and shrinks from there.
_WHOLE_TRIES, _SIDES = 2, (0.3, 1.2)
#: A later mutant covers the whole image with this probability, divided by its number of tries.
_LATER_WHOLES = 1.0
#: The side falls as the queries to this power.
_SHRINKING = 0.35


class Texture(fuzzcore.Mutator):
    """Fill a square of an image's change with stripes, a grating or a colour, at full strength.

    The squares start as large as the image, and shrink. It learns which patterns work.
    """

    any_task = True

    def __init__(self, setup: fuzzcore.Setup) -> None:
        if setup.space.kind != "image" or setup.norm not in ("l2", "linf"):
            raise fuzzcore.NotApplicable("it is for images, in the norms l2 and linf.")
        self._setup = setup
        options = 2 + len(_PERIODS), len(_DIRECTIONS), _COLOURINGS
        self._bandit = Bandit(_STAGES, options, setup.device)
        self._periods = torch.tensor((1, 1, *_PERIODS), device=setup.device)

    def mutate(self, parents: fuzzcore.Parents, step: fuzzcore.Step) -> Tensor:
        setup, rng = self._setup, step.rng
        stages = ((1 + parents.efforts / 2).log2_() / 2).long().clamp_(max=_STAGES - 1)
        patterns = self._patterns(self._bandit.draw(stages, rng), rng)
        strengths = parents.radii.clamp(max=setup.space.size)
        starts, ends = setup.space.content(parents.seeds).split(2, 1)
        if setup.norm == "l2":
            strengths /= ((ends - starts).prod(1) * setup.shape[0]).double().sqrt().float()
        filled = parents.seeds.addcmul(patterns, strengths.view(-1, 1, 1, 1))
        return filled.where(self._squares(parents, starts, ends, rng), parents.inputs)

    def _patterns(self, choices: Tensor, rng: torch.Generator) -> Tensor:
        """Return `[rows, channels, height, width]` values of 1 and -1, for the bandit's choices."""
        kinds, directions, colourings = choices
        (channels, height, width), rows, device = self._setup.shape, len(kinds), rng.device
        slants, phases = math.pi * torch.rand((2, rows), generator=rng, device=device)
        angles = slants.where(directions == _SLANTED, (directions == _DOWN) * math.pi / 2)
        speeds = 2 * math.pi / self._periods[kinds] * (kinds > _FLAT)
        across = (speeds * angles.cos())[:, None] * torch.arange(width, device=device)
        down = (speeds * angles.sin())[:, None] * torch.arange(height, device=device)
        waves: Tensor = (across[:, None] + (down + 2 * phases[:, None])[:, :, None]).cos_().sign_()
        signs = torch.randint(2, (rows, channels, 1, width), generator=rng, device=device) * 2.0 - 1
        signs = signs.where(kinds.view(-1, 1, 1, 1) == _COLUMNS, signs[..., :1])
        return waves[:, None] * signs.where(colourings.view(-1, 1, 1, 1) == 0, signs[:, :1])

    def _squares(
        self, parents: fuzzcore.Parents, starts: Tensor, ends: Tensor, rng: torch.Generator
    ) -> Tensor:
        """Return `[rows, 1, height, width]` bool: a random square for each parent.

        It lies between the `[rows, 2]` corners of the part that is not padding.
        """
        wholes, sizes, *places = torch.rand((4, len(parents), 1), generator=rng, device=rng.device)
        least, most = _SIDES
        tries = parents.efforts[:, None] / _WHOLE_TRIES
        shares = least * (most / least) ** sizes * tries**-_SHRINKING
        # A square of an unchanged seed would use only a part of the ball.
        is_seed = (parents.inputs - parents.seeds).abs_().flatten(1).amax(1, keepdim=True) == 0
        shares = shares.clamp_(max=1).masked_fill_(is_seed | (wholes * tries < _LATER_WHOLES), 1)
        masks: list[Tensor] = []
        for axis, size, place in zip((1, 0), self._setup.shape[1:], places, strict=True):
            start, length = starts[:, axis, None], (ends - starts)[:, axis, None]
            sides = (shares * length).ceil_()
            first = start + (place * (length - sides + 1)).floor()
            offsets = torch.arange(size, device=rng.device) - first
            masks.append((offsets >= 0) & (offsets < sides))
        return masks[0][:, None, :, None] & masks[1][:, None, None]

    def learn(self, gains: Tensor) -> None:
        self._bandit.learn(gains)

    def state_dict(self) -> dict[str, Any]:
        return {"bandit": self._bandit.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._bandit.state = state["bandit"]
