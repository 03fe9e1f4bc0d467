"""Checking that a tagger and its labels fit together, and its score."""

from collections.abc import Callable

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.tasks.class_checks import FEWEST_SEEDS, LEAST_KAPPA, fix_for_preprocessing

#: Below this F1, other preprocessing is tried.
_DOUBTFUL_F1 = 0.8
#: A tag seems to be another output if it correlates with that output by at least the first number,
#: and with its own by at most the second.
_CLEAR_CORRELATION, _POOR_CORRELATION = 0.7, 0.35
#: A correlation says too little unless this many seeds have the tag, and as many lack it.
_FEWEST_CASES = 4
_MOST_TAGS_COMPARED = 1000


def counts(answers: Tensor, truths: Tensor) -> Tensor:
    """Return `[rows, 2]`: each row's true positives, and its false positives and negatives."""
    return torch.stack([(answers & truths).sum(1), (answers != truths).sum(1)], 1)


def micro_f1(statistics: Tensor) -> float:
    """Return the F1 of all tags of all rows together. With no tag and no error, it is 1."""
    hits, errors = statistics.sum(0).tolist()
    return float(2 * hits / (2 * hits + errors)) if hits or errors else 1.0


def require_several_answers(answers: Tensor, truths: Tensor, advice: str) -> None:
    """Refuse a model that gives all seeds the same tags, where they should have different ones."""
    if (answers == answers[0]).all() and (truths != truths[0]).any():
        what = "the same tags" if answers.any() else "no tag"
        raise fuzzcore.InputError(
            f"the model gives all {len(answers):,} seeds {what}, where their labels differ.", advice
        )


def check_labels(
    model: fuzzcore.ModelProbe,
    seeds: fuzzcore.Seeds,
    answers_of: Callable[[Tensor], Tensor],
    name_of: Callable[[int], object],
    force: bool,
) -> None:
    """Raise if the model does no better than guessing, or if a usual mistake explains its errors.

    With `force`, at most warn, unless the model gives all seeds the same tags.
    """

    def measure(scores: Tensor, labels: Tensor) -> float:
        return micro_f1(counts(answers_of(scores), labels % 2 == 1))

    answers, truths = answers_of(seeds.scores), seeds.labels % 2 == 1
    f1, is_guessing = measure(seeds.scores, seeds.labels), _is_guessing(answers, truths)
    fix = misordered = _fix_for_order(answers, truths, name_of)
    if not fix and (f1 < _DOUBTFUL_F1 or is_guessing):
        fix = fix_for_preprocessing(model, seeds, measure, "its F1 on {seeds} seeds is {score:.0%}")
    hint = fix or f"{model.advice} Check --threshold too."
    require_several_answers(answers, truths, hint)
    cause = f"the model's F1 on the {len(seeds):,} seeds is only {f1:.1%}"
    cause += ", no better than chance" * is_guessing
    if not force and (misordered or (len(seeds) >= FEWEST_SEEDS and (is_guessing or fix))):
        raise fuzzcore.InputError(f"{cause}.", f"{hint}\nTo fuzz it as it is, pass --force.")
    if f1 < 0.5 or fix:
        fuzzcore.log.warning(f"{cause}, so its findings may mean little.\n{hint}")


def _is_guessing(answers: Tensor, truths: Tensor) -> bool:
    """Return whether Cohen's kappa is low, where chance knows how common each tag is."""
    given, true = answers.float().mean(0), truths.float().mean(0)
    by_chance = (given * (1 - true) + true * (1 - given)).mean()
    is_varied = (truths != truths[0]).any()
    return bool(is_varied and (answers != truths).float().mean() > (1 - LEAST_KAPPA) * by_chance)


def _fix_for_order(answers: Tensor, truths: Tensor, name_of: Callable[[int], object]) -> str | None:
    """Return advice if the model finds some tags well, but in the outputs of other tags."""
    given, true = _standardised(answers), _standardised(truths)
    is_poor = (given * true).sum(0) <= _POOR_CORRELATION
    cases = truths.sum(0).minimum((~truths).sum(0))
    tags = (is_poor & (cases >= _FEWEST_CASES)).nonzero()[:_MOST_TAGS_COMPARED, 0]
    best, outputs = (true[:, tags].T @ (given * is_poor)).max(1)
    is_moved = best >= _CLEAR_CORRELATION
    # Among few seeds, many tags correlate with some output by chance.
    is_moved &= len(answers) * best.square() >= 8 + 2 * (len(tags) * is_poor.sum()).log()
    if not is_moved.any():
        return None
    pairs = zip(tags[is_moved].tolist(), outputs[is_moved].tolist(), strict=True)
    moved = [f"the tag {name_of(tag)} as its output {output}" for tag, output in pairs]
    return (
        f"The labels seem to be in another order than its outputs: it gives {', '.join(moved[:4])}."
        " List the tags in the model's order with --classes, or reorder the columns."
    )


def _standardised(columns: Tensor) -> Tensor:
    """Return columns whose products are their correlations. A constant column becomes zeros."""
    return torch.nn.functional.normalize(columns.float() - columns.float().mean(0), dim=0)
