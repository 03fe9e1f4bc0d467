"""The base class for image transformations, such as rotation or fog."""

import math
import struct
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from fuzzcore.contracts.components import Mutator
from fuzzcore.contracts.mutation import Mutants, Parents, Step
from fuzzcore.contracts.setup import Setup

#: Each variant of `milder` keeps one of these shares of the amount's distance from `neutral`.
#: `minimize` keeps the best variant, and asks for milder variants of that one.
_MILDER_SHARES = (0.25, 0.5, 0.75, 0.9)


class Transformation(Mutator):
    """A mutator that changes an image by an amount from a range, such as a rotation by 5 to 10°.

    A subclass passes its range to the constructor, and implements `apply`. It then works alone,
    where it changes seeds, and as a link of `chain`, where it changes the result of earlier links.
    The range limits its mutants, and the campaign's radius does not.

    Three *parameters* describe each mutant, and are stored as its notes. The first is the amount.
    The other two are random numbers in 0..1, which may choose a position or a pattern.

    Args:
        setup: The campaign. Its seeds must be images.
        low: The least amount.
        high: The greatest amount.
        grain: Every amount that is drawn is a multiple of this number. By default it is the
            largest power of ten that divides the range into at least 100 steps.

    Raises:
        Unavailable: The seeds are not images.
        ValueError: The range is empty, reaches outside `possible`, or has no multiple of `grain`.
    """

    region = "transform"
    unguided = True
    note_size = 3
    #: Set it to True if `matrices` reports every move of the image's content, or if nothing moves.
    #: Only then may a task whose labels move with the image, such as detection, use the mutator.
    any_task = False
    #: The word in descriptions, as in "rotate 12°". By default, the class's name in lower case.
    verb = ""
    #: What follows the amount in descriptions, such as "°".
    unit = ""
    #: The least and the greatest amount that a user may ask for.
    possible = (-math.inf, math.inf)
    #: The amount that changes nothing.
    neutral = 0.0
    #: Whether its purpose is to move pixels. DeepHunter's rule allows one such link in a chain.
    geometric = False
    #: The options, with their values, that the user must set before the transformation can be
    #: swept. They are only shown in the hint for a refused sweep.
    sweep_options: ClassVar[Mapping[str, str]] = {}

    def __init__(self, setup: Setup, low: float, high: float, grain: float | None = None) -> None:
        if setup is None:
            raise TypeError(
                "a transformation needs a setup. Pass its class to fuzzcore.run, or "
                "functools.partial(Class, option=value). A test can use testing.make_setup()."
            )
        setup.require_images()
        least, most = self.possible
        if not (least <= low <= most and least <= high <= most):
            raise ValueError(f"low={low:g} and high={high:g} must lie in {least:g} to {most:g}.")
        if low > high:
            raise ValueError(f"low={low:g} is above high={high:g}. Set both.")
        self.setup, self.low, self.high = setup, low, high
        self.verb = self.verb or type(self).__name__.lower()
        self._is_grain_given = bool(grain)
        # Amounts are round numbers, so that a finding's description gives its amount exactly.
        if grain:
            self._grain = grain
        elif low == high:
            self._grain = abs(low) or 1
        else:
            self._grain = 10 ** math.floor(math.log10((high - low) / 100))
        # The range, counted in grains. The 1e-6 keeps an end that rounding has moved slightly.
        self._first = math.ceil(low / self._grain - 1e-6)
        self._last = math.floor(high / self._grain + 1e-6)
        if self._first > self._last:
            raise ValueError(f"it takes multiples of {grain:g}; none lies in {low:g} to {high:g}.")
        self.limits = f"{self.verb} {self.words(low)}"
        if self.words(high) != self.words(low):
            self.limits += f" to {self.words(high)}"

    @abstractmethod
    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        """Transform each image by its own parameters.

        The result for a row must depend only on that row's image and parameters, so that a finding
        can be made again from its notes. The arguments must not be modified.

        Args:
            images: `[rows, channels, height, width]` values in 0..1.
            parameters: `[rows, 3]`, from `draw`, `at_amount`, `milder` or `critical`.

        Returns:
            The transformed images, in the same shape.
        """

    def draw(self, rows: int, rng: torch.Generator) -> Tensor:
        """Draw the parameters of new mutants.

        Args:
            rows: The number of mutants.
            rng: The generator for all random numbers.

        Returns:
            `[rows, 3]`: an amount from the range, and two random numbers in 0..1.
        """
        uniform = torch.rand((rows, 2), generator=rng, device=rng.device)
        return torch.cat([self.amounts(rows, rng)[:, None], uniform], 1)

    def amounts(self, rows: int, rng: torch.Generator) -> Tensor:
        """Draw amounts from the range. Each multiple of the grain is equally likely.

        Args:
            rows: The number of amounts.
            rng: The generator for all random numbers.

        Returns:
            `[rows]` amounts.
        """
        grains = torch.randint(
            self._first, self._last + 1, (rows,), generator=rng, device=rng.device
        )
        return grains * float(self._grain)

    def every_amount(self) -> Tensor:
        """List every amount that `amounts` can draw.

        Returns:
            `[amounts]`, in ascending order.
        """
        grains = torch.arange(self._first, self._last + 1, device=self.setup.device)
        return grains * float(self._grain)

    def amounts_by_level(self, count: int) -> dict[int, float]:
        """List the amount at each level of strength.

        The levels are evenly spaced from `neutral`, which is left out, to the end of the range. A
        range with two sides is tried on both, and the levels below `neutral` are negative.

        If the constructor was given a `grain`, each amount is the nearest multiple that is not
        beyond the end. Amounts that then repeat or equal `neutral` are dropped, and the others are
        numbered from 1 or -1 without gaps.

        Args:
            count: The most levels on each side of `neutral`.

        Returns:
            The amounts by level, in ascending order. Levels 1 and -1 are the mildest.

        Raises:
            ValueError: `count` is below 1.
        """
        if count < 1:
            raise ValueError(f"the number of levels must be at least 1, and is {count}.")
        least, most = self.possible
        by_level = {}
        for sign, end in ((-1, self.low), (1, self.high)):
            if sign * (end - self.neutral) <= 0:
                continue
            level, previous = 0, self.neutral
            for steps_left in reversed(range(count)):
                even = end - (end - self.neutral) * steps_left / count
                amount = self._nearest_level_amount(min(max(even, least), most))
                if sign * (amount - previous) > 0 and not math.isclose(amount, previous):
                    level, previous = level + sign, amount
                    by_level[level] = float(amount)
        return dict(sorted(by_level.items()))

    def _nearest_level_amount(self, amount: float) -> float:
        """Return the nearest amount that a level can have."""
        if not self._is_grain_given:
            return float(f"{amount:.14g}")  # This drops the rounding errors from descriptions.
        grains = round(amount / self._grain)
        if amount > self.neutral:
            return min(grains, self._last) * self._grain
        return max(grains, self._first) * self._grain

    def at_amount(self, parameters: Tensor, amount: float) -> Tensor:
        """Give parameters another amount, and keep their random choices, such as a position.

        Args:
            parameters: `[rows, 3]`, from `draw`. They are not modified.
            amount: An amount from `amounts_by_level`.

        Returns:
            `[rows, 3]` parameters. By default, a copy whose first column is the amount.
        """
        changed = parameters.clone()
        changed[:, 0] = amount
        return changed

    def critical(self, image: Tensor) -> Tensor:
        """List the cases that a sweep must run to prove a claim for one seed.

        Together, the cases must give every image that the range can give for this seed. That
        includes every image that a campaign can draw.

        Args:
            image: The seed, as `[channels, height, width]` values in 0..1.

        Returns:
            `[cases]` amounts, or `[cases, 3]` parameters. `apply` gets them in the same dtype.

        Raises:
            ValueError: The transformation cannot be swept, which is the default.
        """
        raise ValueError("it does not list its critical parameters.")

    def extent(self, parameters: Tensor) -> Tensor:
        """Measure how strongly parameters change an image. A sweep runs the mildest cases first.

        Args:
            parameters: `[rows, 3]`.

        Returns:
            `[rows]` numbers. By default, the distance of each amount from `neutral`.
        """
        return (parameters[:, 0] - self.neutral).abs()

    def milder(self, parameters: Tensor) -> Tensor:
        """Propose weaker versions of a finding's parameters, for `minimize`.

        Args:
            parameters: `[rows, 3]`.

        Returns:
            `[rows, variants, 3]`: copies whose amounts lie nearer to `neutral`, within the range.
        """
        grains = (parameters[:, :1] / self._grain).round()
        to_neutral = round(self.neutral / self._grain) - grains
        moves = [(to_neutral * (1 - share)).round() for share in _MILDER_SHARES]
        moves.append(to_neutral.sign())  # The last variant moves by a single grain.
        milder_grains = (grains + torch.cat(moves, 1)).clamp(self._first, self._last)
        variants = parameters[:, None].repeat(1, len(moves), 1)
        variants[:, :, 0] = milder_grains * float(self._grain)
        return variants

    def simplify(self, seeds: Tensor, notes: Tensor) -> Mutants:
        """Apply each of the `milder` variants of some findings' parameters to their seeds.

        Args:
            seeds: `[rows, channels, height, width]`: the seed of each finding.
            notes: `[rows, 3]`: the parameters of each finding.

        Returns:
            A mutant for each variant. Its `parents` entry is the row of its finding.
        """
        variants = self.milder(notes)
        rows = torch.arange(len(seeds), device=seeds.device).repeat_interleave(variants.shape[1])
        parameters = variants.flatten(0, 1)
        return Mutants(self.apply(seeds[rows], parameters), rows, parameters)

    def words(self, amount: float) -> str:
        """Format an amount for people.

        Args:
            amount: An amount, or an end of the range.

        Returns:
            The amount with its unit, such as "12°".
        """
        # A campaign draws float32 amounts. Those of a sweep are float64, and may need every digit.
        is_float32 = struct.unpack("f", struct.pack("f", amount))[0] == amount
        digits = 6 if is_float32 else 15
        return f"{amount:.{digits}g}{self.unit}"

    def describe(self, notes: Sequence[float]) -> str:
        """Say what was done to one mutant.

        Args:
            notes: The mutant's three parameters.

        Returns:
            The verb and the amount, such as "rotate 12°".
        """
        return f"{self.verb} {self.words(notes[0])}"

    def mutate(self, parents: Parents, step: Step) -> Mutants:
        """Draw parameters for each parent, and apply them.

        Args:
            parents: The images to transform.
            step: The source of the random generator.

        Returns:
            One mutant for each parent, with its `[3]` parameters as notes.
        """
        parameters = self.draw(len(parents), step.rng)
        return Mutants(self.apply(parents.inputs, parameters), notes=parameters)
