"""The base of mutators that do one real-world thing to an image, by an amount within a range."""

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
from fuzzcore.corpus.schema.header import Region

#: The shares of an amount that `minimize` tries. From the best, it tries them again.
_MILDER = (0.25, 0.5, 0.75, 0.9)


class Transformation(Mutator):
    """Alone it changes seeds; as a link of a chain, whatever the links before it made.

    Each row has three parameters, which are its notes. The first is the amount.
    """

    unguided = True
    note_size = 3
    #: For words, as in "rotate 12°".
    verb = ""
    unit = ""
    #: The least and the greatest amount that mean anything.
    possible = (-math.inf, math.inf)
    #: The amount that changes nothing.
    neutral = 0.0
    #: Whether it moves pixels, instead of changing their values.
    geometric = False
    #: Options without which it cannot be swept. A sweep that is refused names them.
    sweep_options: ClassVar[Mapping[str, str]] = {}

    def __init__(self, setup: Setup, low: float, high: float, grain: float | None = None) -> None:
        """Amounts are multiples of `grain`: by default a power of ten that gives 100 or more."""
        setup.require_images()
        least, most = self.possible
        if not (least <= low <= most and least <= high <= most):
            raise ValueError(f"low={low:g} and high={high:g} must lie in {least:g} to {most:g}.")
        if low > high:
            raise ValueError(f"low={low:g} is above high={high:g}. Set both.")
        self.setup, self.low, self.high = setup, low, high
        self.verb = self.verb or type(self).__name__.lower()
        # Round amounts keep a finding's words exact.
        self._grain = grain or 10 ** math.floor(math.log10((high - low) / 100 or 1e-9))
        if grain is None and low == high:
            self._grain = abs(low) or 1
        self._first = math.ceil(low / self._grain - 1e-6)
        self._last = math.floor(high / self._grain + 1e-6)
        if self._first > self._last:
            raise ValueError(f"it takes multiples of {grain:g}; none lies in {low:g} to {high:g}.")
        ends = (self.words(end) for end in (low, high))
        self.limits = f"{self.verb} {' to '.join(dict.fromkeys(ends))}"

    @property
    def region(self) -> Region:
        return "transform"

    @abstractmethod
    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        """`[rows, channels, height, width]` in 0..1, each row changed by its own parameters.

        The same arguments must give the same result, and must not be modified.
        """

    def draw(self, rows: int, rng: torch.Generator) -> Tensor:
        """`[rows, 3]`: an amount, and two numbers in 0..1 for whatever else is left to chance."""
        chances = torch.rand((rows, 2), generator=rng, device=rng.device)
        return torch.cat([self.amounts(rows, rng)[:, None], chances], 1)

    def amounts(self, rows: int, rng: torch.Generator) -> Tensor:
        """`[rows]`, evenly from the range."""
        steps = torch.randint(
            self._first, self._last + 1, (rows,), generator=rng, device=rng.device
        )
        return steps * float(self._grain)

    def critical(self, image: Tensor) -> Tensor:
        """For a sweep: `[cases]` amounts, or `[cases, 3]` parameters, that give every result which
        the range can give for this seed, and so all that a campaign draws. `apply` gets them in the
        same dtype.
        """
        raise ValueError("it does not list its critical parameters.")

    def every_amount(self) -> Tensor:
        """All that `amounts` can draw."""
        steps = torch.arange(self._first, self._last + 1, device=self.setup.device)
        return steps * float(self._grain)

    def extent(self, parameters: Tensor) -> Tensor:
        """`[rows]`: how much each does. A sweep begins with the least."""
        return (parameters[:, 0] - self.neutral).abs()

    def milder(self, parameters: Tensor) -> Tensor:
        """`[rows, variants, 3]`: the same with amounts that lie nearer to `neutral`, in range."""
        steps = (parameters[:, :1] / self._grain).round()
        ways = round(self.neutral / self._grain) - steps
        moves = torch.cat([ways * (1 - share) for share in _MILDER], 1).round()
        moves = torch.cat([moves, ways.sign()], 1)
        variants = parameters[:, None].repeat(1, moves.shape[1], 1)
        variants[:, :, 0] = (steps + moves).clamp(self._first, self._last) * float(self._grain)
        return variants

    def simplify(self, seeds: Tensor, notes: Tensor) -> Mutants:
        variants = self.milder(notes)
        rows = torch.arange(len(seeds), device=seeds.device).repeat_interleave(variants.shape[1])
        parameters = variants.flatten(0, 1)
        return Mutants(self.apply(seeds[rows], parameters), rows, parameters)

    def words(self, amount: float) -> str:
        # A sweep's amounts are float64, and may need all of their digits.
        is_single = struct.unpack("f", struct.pack("f", amount))[0] == amount
        return f"{amount:.{6 if is_single else 15}g}{self.unit}"

    def describe(self, notes: Sequence[float]) -> str:
        return f"{self.verb} {self.words(notes[0])}"

    def mutate(self, parents: Parents, step: Step) -> Mutants:
        parameters = self.draw(len(parents), step.rng)
        return Mutants(self.apply(parents.inputs, parameters), notes=parameters)
