"""The coverage criteria as their papers state them, one input and one neuron at a time.

An input is a list of layers, and a layer is a pair of NumPy arrays `[neurons, ...]`: before and
after its activation. Each function returns, for each input in turn, the goals that it reaches.
"""

import itertools

import numpy as np


def neurons(layers):
    """Yield each neuron's name and value."""
    for number, (_, after) in enumerate(layers):
        for neuron, values in enumerate(after):
            yield (number, neuron), values.mean()


def nc(inputs, threshold, scale):
    def scaled(after):
        span = after.max() - after.min()
        return (after - after.min()) / span if span else np.zeros_like(after)

    for layers in inputs:
        if scale == "layer":
            layers = [(before, scaled(after)) for before, after in layers]
        yield {name for name, value in neurons(layers) if value > threshold}


def against_ranges(inputs, profile, goals_of):
    seen = [dict(neurons(layers)) for layers in profile]
    for layers in inputs:
        yield {
            (name, goal)
            for name, value in neurons(layers)
            for goal in goals_of(value, min(s[name] for s in seen), max(s[name] for s in seen))
        }


def sections(value, low, high, k):
    if value == high:
        return [k - 1]
    edges = np.linspace(low, high, k + 1)
    return [i for i in range(k) if edges[i] <= value < edges[i + 1]]


def corners(value, low, high):
    return ["below"] if value < low else upper_corner(value, low, high)


def upper_corner(value, low, high):
    return ["above"] if value > high else []


def tknc(inputs, k):
    for layers in inputs:
        ranked = sorted(neurons(layers), key=lambda item: (item[0][0], -item[1]))
        by_layer = itertools.groupby((name for name, _ in ranked), key=lambda name: name[0])
        yield {name for _, names in by_layer for name in itertools.islice(names, k)}


def pairs(parents, mutants, criterion, tolerance=0):
    for old_layers, new_layers in zip(parents, mutants, strict=True):
        changes = [
            [(a.mean(), b.mean()) for a, b in zip(old, new, strict=True)]
            for (old, _), (new, _) in zip(old_layers, new_layers, strict=True)
        ]
        goals = set()
        for number, (conditions, decisions) in enumerate(itertools.pairwise(changes)):
            flips = [i for i, (old, new) in enumerate(conditions) if (old > 0) != (new > 0)]
            for i, j in itertools.product(range(len(conditions)), range(len(decisions))):
                old, new = decisions[j]
                flipped, growth = (old > 0) != (new > 0), 2 if criterion == "sv" else 5
                grown = not flipped and abs(new) > growth * abs(old)
                alone = i in flips and len(flips) - 1 <= tolerance
                condition = alone if criterion[0] == "s" else not flips
                if condition and (flipped if criterion[1] == "s" else grown):
                    goals.add((number, i, j))
        yield goals


def nearest(inputs, distance):
    kept = []
    for row, layers in enumerate(inputs):
        logits = layers[-1][1]
        is_far = all(((logits - other) ** 2).sum() > distance for other in kept)
        if is_far:
            kept.append(logits)
        yield {row} if is_far else set()


def nlc(inputs, group):
    """Return the coverage itself, since this criterion has no goals."""
    total = 0
    for number in range(len(inputs[0])):
        values = [[neuron.mean() for neuron in layers[number][1]] for layers in inputs]
        kept, size = [], 0
        for start in range(0, len(values), group):
            joined = kept + values[start : start + group]
            if (grown := np.abs(np.cov(np.array(joined).T, bias=True)).mean()) > size:
                kept, size = joined, grown
        total += size
    return total


def gains(reached):
    """Return how many goals each input is the first to reach."""
    seen, counts = set(), []
    for goals in reached:
        counts.append(len(goals - seen))
        seen |= goals
    return counts
