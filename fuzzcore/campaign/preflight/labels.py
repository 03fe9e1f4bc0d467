"""Whether the model and its seeds are wired together rightly. If not, it would look a success."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.campaign.settings import Settings
from fuzzcore.engine.evaluator import classes_of
from fuzzcore.errors import InputError, RunError, log
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.inputs.space import Space
from fuzzcore.target.executor import Executor

#: Fewer seeds than this say too little to stop a campaign.
_FEWEST_SEEDS = 30
#: Of the gap between guessing and always being right: Cohen's kappa.
_LEAST_SKILL = 0.1
#: Below this accuracy, other preprocessing is tried, and counts if it gains so much.
_DOUBTFUL, _REAL_GAIN = 0.8, 0.2
#: A later guess is less likely, and must do this much better.
_CLEAR_LEAD = 0.05
_LEAST_MEAN_IN_LEVELS = 16
_SEEDS_TO_TRY = 64
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def check_answers(
    target: Executor, seeds: Seeds, space: Space, settings: Settings
) -> NDArray[np.bool_]:
    """Which seeds the model answers well enough to be fuzzed."""
    normalised = (
        "with no normalisation"
        if target.feed.normalisation == (None, None)
        else "and is then normalised"
    )
    advice = (
        f"Each seed is {space}, {normalised}. Check --mean and --std against its training, that "
        "its weights are loaded, and that the labels are in its order (--classes)."
    )
    if seeds.scores.isnan().any(1).all():
        raise InputError("the model returns NaN for every seed.", advice)
    if not seeds.scores.amax(1).isfinite().any():
        raise InputError("the model returns NaN or infinity for every seed.", advice)
    if seeds.task == "regression":
        return _check_values(seeds.scores, seeds.labels, advice).cpu().numpy()
    answers = classes_of(seeds.scores)
    _check_range(seeds.labels, answers, target, seeds.scores.shape[1])
    if seeds.labelled:
        # The check of accuracy goes first, since it may know the cure.
        _check_accuracy(target, seeds, answers, advice, settings.force)
        require_several_classes(answers, seeds.labels, advice)
    elif len(seeds) >= _FEWEST_SEEDS and len(answers.unique()) == 1:
        log.warning(f"the model gives all {len(seeds):,} seeds one class, {answers[0]}.\n{advice}")
    return (answers == seeds.labels).cpu().numpy()


def require_several_classes(answers: Tensor, expected: Tensor, advice: str = "") -> None:
    """Refuse a model that gives all seeds one class, where the `expected` classes are several.

    Nothing can break such a model, so it would look perfectly robust. Both are `[seeds]` classes,
    as `classes_of` gives them. `expected` are the labels, or an earlier model's answers.
    """
    if _are_several(expected) and (answers >= 0).any() and not _are_several(answers):
        raise InputError(
            f"the model gives all {len(answers):,} seeds one class, {answers.max()}, "
            f"where they have {len(expected[expected >= 0].unique()):,}.",
            advice or "Check that its weights are loaded, and its --mean, --std and --threshold.",
        )


def _are_several(classes: Tensor) -> bool:
    return len(classes[classes >= 0].unique()) > 1


def _from_one(classes: int) -> str:
    return f"The labels seem to start at 1. Pass --classes 1..{classes}, or number them from 0."


def _check_range(labels: Tensor, answers: Tensor, target: Executor, classes: int) -> None:
    if labels.max() < classes:
        return
    hint = (
        "Number the labels from 0, in the order of the model's outputs, or list them in that order "
        "with --classes. If they are values that it predicts, pass --task regression."
    )
    has = (
        "a single output, for classes 0 and 1"
        if target.outputs.cut
        else f"{classes} classes, 0 to {classes - 1}"
    )
    raise InputError(
        f"the labels run from {labels.min()} to {labels.max()}, but the model has {has}.",
        _from_one(classes) if labels.min() >= 1 and labels.max() == classes else hint,
    )


def _check_accuracy(
    target: Executor, seeds: Seeds, answers: Tensor, advice: str, force: bool
) -> None:
    labels, classes, count = seeds.labels, seeds.scores.shape[1], len(seeds)
    accuracy = float((answers == labels).float().mean())
    shares = [row.clamp(min=0).bincount(minlength=classes) / count for row in (labels, answers)]
    # Where nearly all seeds have one class, so have the answers of a good model.
    chance = float(shares[0] @ shares[1]) if shares[0].max() <= 0.9 else 1 / classes
    is_chance = accuracy - chance < _LEAST_SKILL * (1 - chance)
    if accuracy >= _DOUBTFUL and not is_chance:
        return
    cause = (
        f"the model gets only {accuracy:.1%} of the {count:,} seeds right (chance is {chance:.1%})"
    )
    hint = _other_labels(labels, answers, classes) or _other_preprocessing(target, seeds, answers)
    if not accuracy:
        raise InputError(f"the model gets none of the {count:,} seeds right.", hint or advice)
    require_several_classes(answers, labels, f"So {cause}.\n{hint or advice}")
    if count >= _FEWEST_SEEDS and (is_chance or hint) and not force:
        raise InputError(f"{cause}.", f"{hint or advice}\nTo fuzz it as it is, pass --force.")
    if accuracy < 0.5 or hint:
        log.warning(f"{cause}, so its findings may mean little.\n{hint or advice}")


def _other_labels(labels: Tensor, answers: Tensor, classes: int) -> str | None:
    """The cure, if the model tells the classes apart well but numbers them otherwise."""
    accuracy = float((answers == labels).float().mean())
    if labels.min() >= 1 and (answers == labels - 1).float().mean() >= accuracy + _REAL_GAIN:
        return _from_one(classes)
    if len(labels) < 3 * len(labels.unique()):
        return None
    usual = {
        label: int(answers[labels == label].mode().values) for label in labels.unique().tolist()
    }
    mapped = torch.tensor([usual[label] for label in labels.tolist()], device=labels.device)
    is_one_to_one = len(set(usual.values())) == len(usual) > 1
    if not is_one_to_one or (answers == mapped).float().mean() < max(0.7, accuracy + _REAL_GAIN):
        return None
    moved = [f"{label} as {answer}" for label, answer in usual.items() if label != answer]
    return (
        f"The labels seem to be in another order than its classes: it sees {', '.join(moved[:4])}. "
        "List them in the model's order with --classes."
    )


class _Guess(NamedTuple):
    advice: str
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    is_bgr: bool = False


def _guesses(target: Executor, shape: Sequence[int]) -> Iterator[_Guess]:
    def flags(mean: Sequence[float], std: Sequence[float]) -> _Guess:
        texts = (",".join(f"{value:.4g}" for value in values) for values in (mean, std))
        return _Guess("Pass --mean {} --std {}".format(*texts), mean, std)

    mean, std = target.feed.normalisation
    if len(shape) == 3 and mean and max(mean) > _LEAST_MEAN_IN_LEVELS:
        yield flags([value / 255 for value in mean], [value / 255 for value in std or [1]])
    if mean or std:
        yield _Guess("It seems to be normalised twice, or not to need it. Pass --mean 0 --std 1")
    if len(shape) != 3:
        return
    yield flags(*_IMAGENET) if shape[0] == 3 else flags([0.1307], [0.3081])
    yield flags([0.5], [0.5])
    yield _Guess("It seems to take 0..255. Pass --mean 0 --std 1/255", std=[1 / 255])
    if shape[0] == 3:
        yield _Guess(
            "Red and blue seem to be swapped. Swap them in the seeds or in the model",
            mean,
            std,
            True,
        )


def _other_preprocessing(target: Executor, seeds: Seeds, answers: Tensor) -> str | None:
    """The usual mistakes, tried out, where queries are cheap."""
    ids, own = seeds.some(_SEEDS_TO_TRY), target.feed.normalisation
    guesses = list(_guesses(target, seeds.compact.shape[1:]))
    if target.opaque or target.throttle or target.queries_left < 2 * len(ids) * len(guesses):
        return None
    inputs, labels, best = seeds.inputs(ids), seeds.labels[ids], (0.0, "")
    for guess in guesses:
        target.feed.normalise(guess.mean, guess.std)
        with suppress(RunError):
            tried = classes_of(target(inputs.flip(1) if guess.is_bgr else inputs))
            if (accuracy := float((tried == labels).float().mean())) > best[0] + _CLEAR_LEAD:
                best = accuracy, guess.advice
    target.feed.normalise(*own)
    if best[0] < max(0.5, float((answers[ids] == labels).float().mean()) + _REAL_GAIN):
        return None
    return f"{best[1]}: then it gets {best[0]:.0%} of {len(ids)} seeds right."


def _check_values(scores: Tensor, labels: Tensor, advice: str) -> Tensor:
    if labels.shape != scores.shape:
        raise InputError(
            f"this is taken for a regression, where the model's {scores.shape[1]} outputs need "
            f"as many values for each seed, but the labels have {labels.shape[1]}.",
            "Save one column of y for each output. For a classifier, save class numbers from 0.",
        )
    if not (is_finite := scores.isfinite().all(1)).any():
        raise InputError("the model returns NaN or infinity for every seed.", advice)
    scores, labels = scores[is_finite].double(), labels[is_finite].double()
    errors, spreads = (scores - labels).square().mean(0), labels.var(0, correction=0)
    if len(useless := ((errors > spreads) & (spreads > 0)).nonzero()):
        output = int(useless[0])
        log.warning(
            f"the model's output {output} has a mean squared error of {errors[output]:.3g} on the "
            f"seeds, and a constant would have {spreads[output]:.3g}, so its findings may mean "
            f"little.\n{advice} They must be in its units, too."
        )
    return is_finite
