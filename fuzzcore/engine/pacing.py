"""Which mutator runs next, and on how many parents. It never reads the clock, so runs repeat."""

import math

from fuzzcore.engine.tally import Tally


def next_turn(tally: Tally, step_rows: int, room: float) -> tuple[int, int]:
    """Mutators take turns. Near a limit, those still to come in this round share what is left."""
    mutators = len(tally.samples)
    mutator = tally.steps % mutators
    drawn_per_sample = 1 + tally.rejected[mutator] / (tally.samples[mutator] + 1)
    return mutator, math.ceil(min(step_rows, room / (mutators - mutator) * drawn_per_sample))
