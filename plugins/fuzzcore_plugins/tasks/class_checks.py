"""Checking that a classifier, its preprocessing and its labels fit together.

If they do not, nearly every mutant fails, and the campaign would look like a success.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.tasks import class_reading
from fuzzcore_plugins.tasks.embedding.signs import EMBEDDING_HINT, refuse_embedding

#: Fewer seeds than this say too little to refuse a model for its accuracy.
FEWEST_SEEDS = 30
#: A model counts as guessing if Cohen's kappa is below this. Kappa is 0 for the accuracy of chance,
#: and 1 for a model that is always right.
LEAST_KAPPA = 0.1
#: Below the first accuracy, other class numberings and other preprocessing are tried. A fix is
#: advised if it raises the accuracy by at least the second number.
_DOUBTFUL_ACCURACY, _LEAST_ACCURACY_GAIN = 0.8, 0.2
#: A later guess at the preprocessing is less likely, so its accuracy must be this much higher.
_CLEAR_LEAD = 0.05
#: A mean above this is meant for pixels from 0 to 255.
_LEAST_MEAN_IN_LEVELS = 16
_SEEDS_TO_TRY = 64
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_CAFFE_MEAN = [0.4076, 0.458, 0.485]
_MNIST = [0.1307], [0.3081]
#: If one output's spread is this many times another's, the two probably have different units.
_UNLIKE_SPREADS = 30
_FEWEST_SEEDS_FOR_SPREADS = 8
#: A softmax in half precision adds up to 1 within this.
_SUM_ERROR = 0.02
#: A sigmoid comes this near to 0 and to 1, on the seeds or on a few that are magnified so much.
_NEAR_END, _ROWS_TO_MAGNIFY, _MAGNIFICATION = 0.1, 2, 1e4
#: Probabilities are often rounded to decimals, or quantised to 8 bits. The coarsest step is first.
_USUAL_STEPS = (0.1, 0.01, 1 / 255, 1 / 256, 0.001)
_STILL_FAILING = (
    "The seeds are exported findings, and this model still fails on them. To count those that it "
    "has fixed, run `fuzzcore replay CORPUS --model MODEL`."
)


def classes_of(scores: Tensor) -> Tensor:
    """Return each row's class with the highest score, or -1 if that score is not finite."""
    top, classes = scores.max(-1)
    return classes.masked_fill_(~top.isfinite(), -1)


def require_class_scores(model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds, scores: Tensor) -> None:
    """Raise if a model's outputs on unlabelled seeds look like embeddings or regression values.

    Otherwise note that they are taken for class scores, unless they are probabilities. Sigmoids are
    refused too.
    """
    if fuzzcore.are_probabilities(scores) or not scores.isfinite().all(1).any():
        return
    scores, sign = scores[scores.isfinite().all(1)].double(), None
    if class_reading.lie_in_unit_range(scores) and not _totals_of_sigmoids(scores):
        return  # It is a softmax that was rounded.
    refuse_sigmoids(model, seeds, scores)
    refuse_embedding(scores)
    if len(scores) >= _FEWEST_SEEDS_FOR_SPREADS:
        spreads, tops = scores.std(0), scores.argmax(1)
        spreads = spreads[spreads > 0]
        if len(spreads) and spreads.max() > _UNLIKE_SPREADS * spreads.min():
            sign = "vary on very different scales" if (tops == tops[0]).all() else None
    if sign:
        raise fuzzcore.InputError(
            f"the model's {scores.shape[1]} outputs {sign}, "
            "and without labels it is not plain that they are the scores of classes.",
            "Pass --task regression if they are values, or --task classification. "
            "If each is a tag, pass --task multilabel.",
        )
    fuzzcore.log.info(
        f"the model's {scores.shape[1]} outputs are taken for the scores of classes. "
        "If each is a tag of its own, pass --task multilabel. "
        "Otherwise pass --task regression for values, or --task embedding."
    )


def refuse_sigmoids(model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds, scores: Tensor) -> None:
    """Raise if `[seeds, outputs]` scores are probabilities, but not of one class among many."""
    if (totals := _totals_of_sigmoids(scores)) and _saturates(model, seeds, scores):
        raise fuzzcore.InputError(
            f"the model's {scores.shape[1]} outputs lie in 0..1 but add up to {totals}, "
            "so they are not the probabilities of one class among many.",
            "Pass --task multilabel if each is a tag of its own. If only the highest counts, label "
            "the seeds or pass --task classification. "
            "Otherwise pass --task regression for values, or --task embedding.",
        )


def _saturates(model: fuzzcore.ModelProbe, seeds: fuzzcore.Seeds, scores: Tensor) -> bool:
    """Return whether outputs that lie in 0..1 near both ends, and never pass them, as sigmoids do.

    Small logits may lie in that range by chance, but leave it when the inputs are magnified.
    """
    values, inputs = scores[scores.isfinite()], seeds.inputs(slice(_ROWS_TO_MAGNIFY))
    if model.queries_left > 4 * len(inputs):
        middle = float(inputs.mean())
        with suppress(fuzzcore.RunError):  # A model need not take such inputs.
            for std in (1 / _MAGNIFICATION, -1 / _MAGNIFICATION):
                far = model.run(inputs, ([middle], [std])).scores
                values = torch.cat([values, far[far.isfinite()].to(values)])
    low, high = values.aminmax()
    return bool(-_SUM_ERROR <= low < _NEAR_END and 1 - _NEAR_END < high <= 1 + _SUM_ERROR)


def note_sigmoids(scores: Tensor) -> None:
    """Say that only the highest output counts, if the model gives some seed several tags."""
    if _totals_of_sigmoids(scores) and ((scores > 0.5).sum(1) > 1).any():
        fuzzcore.log.info(
            "the model gives some seeds several outputs above 0.5, and only the highest counts, "
            "since each label is one class. To keep every tag, pass --task multilabel."
        )


def _totals_of_sigmoids(scores: Tensor) -> str | None:
    """Return the rows' sums in words, if all scores lie in 0..1 and cannot be a rounded softmax."""
    scores = scores[scores.isfinite().all(1)].double()
    if not (len(scores) and class_reading.lie_in_unit_range(scores)):
        return None
    totals, step = scores.sum(1), _rounding_step(scores)
    # Rounding may take a whole step from every score, but adds to none that is still 0.
    is_low = totals < 1 - _SUM_ERROR - step * scores.shape[1]
    is_high = totals > 1 + _SUM_ERROR + step * (scores > 0).sum(1) / 2
    if not (is_low | is_high).any():
        return None
    return " to ".join(dict.fromkeys(f"{end:.3g}" for end in totals.aminmax()))


def _rounding_step(scores: Tensor) -> float:
    """Return the step to which probabilities were rounded or quantised, or 0."""
    least = float(scores.where(scores > 0, 1).min())
    for step in (*_USUAL_STEPS, min(least, _USUAL_STEPS[1])):
        if ((scores / step - (scores / step).round()).abs() < 1e-3).all():
            return step
    return 0


def check_labels(
    model: fuzzcore.ModelProbe,
    seeds: fuzzcore.Seeds,
    answers: Tensor,
    has_single_output: bool,
    options: fuzzcore.TaskOptions,
) -> None:
    """Raise if the labels do not fit the model's `[seeds]` answers, or warn if they fit poorly.

    `options.force` turns the refusal of a low accuracy into a warning. `has_single_output` only
    changes the wording of an error.
    """
    labels, classes = seeds.labels, seeds.scores.shape[1]
    if seeds.labelled and not options.is_named and _accuracy(answers, labels) < 0.5:
        refuse_embedding(seeds.scores)
    if labels.max() >= classes:
        hint = (
            "Number the labels from 0, in the order of the model's outputs, or list them in that "
            "order with --classes. If they are values that it predicts, pass --task regression.\n"
            + EMBEDDING_HINT
        )
        has = f"{classes} classes, 0 to {classes - 1}"
        raise fuzzcore.InputError(
            f"the labels run from {labels.min()} to {labels.max()}, but the model has "
            f"{'a single output, for classes 0 and 1' if has_single_output else has}.",
            _start_at_one(classes) if labels.min() >= 1 and labels.max() == classes else hint,
        )
    if seeds.labelled:
        # The check of accuracy goes first, since it may know what is wrong.
        _check_accuracy(model, seeds, answers, options)
        require_several_classes(answers, labels, model.advice)
    elif len(seeds) >= FEWEST_SEEDS and len(answers.unique()) == 1:
        fuzzcore.log.warning(
            f"the model gives all {len(seeds):,} seeds one class, {answers[0]}.\n{model.advice}"
        )


def require_several_classes(answers: Tensor, expected: Tensor, advice: str = "") -> None:
    """Refuse a model that gives all seeds one class, where the `expected` classes are several.

    Nothing can break such a model, so it would look perfectly robust. `expected` are the labels,
    or an earlier model's answers.
    """
    given, wanted = (len(classes[classes >= 0].unique()) for classes in (answers, expected))
    if given == 1 and wanted > 1:
        raise fuzzcore.InputError(
            f"the model gives all {len(answers):,} seeds one class, {answers.max()}, "
            f"where they have {wanted:,}.",
            advice or "Check that its weights are loaded, and its --mean, --std and --threshold.",
        )


def _start_at_one(classes: int) -> str:
    return f"The labels seem to start at 1. Pass --classes 1..{classes}, or number them from 0."


def _accuracy(answers: Tensor, labels: Tensor) -> float:
    return float((answers == labels).float().mean())


def _check_accuracy(
    model: fuzzcore.ModelProbe,
    seeds: fuzzcore.Seeds,
    answers: Tensor,
    options: fuzzcore.TaskOptions,
) -> None:
    """Raise if the model does no better than guessing, or if a usual mistake explains its errors.

    With --force or with few seeds, at most warn. A model that gets no seed right, or that wrongly
    gives all seeds one class, is always refused.
    """
    labels, classes, count = seeds.labels, seeds.scores.shape[1], len(seeds)
    accuracy = _accuracy(answers, labels)
    shares = [row.clamp(min=0).bincount(minlength=classes) / count for row in (labels, answers)]
    # This is the accuracy of chance. If nearly all seeds have one class, so have a good model's
    # answers, and chance is then taken to be a uniform guess.
    guessing = float(shares[0] @ shares[1]) if shares[0].max() <= 0.9 else 1 / classes
    is_guessing = accuracy - guessing < LEAST_KAPPA * (1 - guessing)
    if accuracy >= _DOUBTFUL_ACCURACY and not is_guessing:
        return
    cause = f"the model gets only {accuracy:.1%} of the {count:,} seeds right"
    cause += f" (chance is {guessing:.1%})"
    # Findings are wrong on purpose, so their errors say nothing about how the labels are numbered.
    are_findings = options.classes.are_exported
    fix = None if are_findings else _fix_for_labels(labels, answers, classes)
    if accuracy or not are_findings:
        fix = fix or fix_for_preprocessing(
            model,
            seeds,
            lambda scores, labels: _accuracy(classes_of(scores), labels),
            "it gets {score:.0%} of {seeds} seeds right",
        )
    hint = fix or (_STILL_FAILING if are_findings else f"{model.advice}\n{EMBEDDING_HINT}")
    if not accuracy:
        raise fuzzcore.InputError(f"the model gets none of the {count:,} seeds right.", hint)
    require_several_classes(answers, labels, f"So {cause}.\n{hint}")
    if count >= FEWEST_SEEDS and (is_guessing or fix) and not options.force:
        raise fuzzcore.InputError(f"{cause}.", f"{hint}\nTo fuzz it as it is, pass --force.")
    if accuracy < 0.5 or fix:
        fuzzcore.log.warning(f"{cause}, so its findings may mean little.\n{hint}")


def _fix_for_labels(labels: Tensor, answers: Tensor, classes: int) -> str | None:
    """Return advice if the model tells the classes apart well, but numbers them differently."""
    needed = _accuracy(answers, labels) + _LEAST_ACCURACY_GAIN
    if labels.min() >= 1 and _accuracy(answers, labels - 1) >= needed:
        return _start_at_one(classes)
    if labels.max() < classes - 1 and _accuracy(answers, labels + 1) >= needed:
        return (
            "Its answers are one above the labels, as if its first class were a background. "
            f"Pass --classes=-1..{classes - 2}, or add 1 to the labels."
        )
    if len(labels) < 3 * len(labels.unique()):
        return None
    usual = {
        label: int(answers[labels == label].mode().values) for label in labels.unique().tolist()
    }
    renumbered = torch.tensor([usual[label] for label in labels.tolist()], device=labels.device)
    is_one_to_one = len(set(usual.values())) == len(usual) > 1
    if not is_one_to_one or _accuracy(answers, renumbered) < max(0.7, needed):
        return None
    moved = [f"{label} as {answer}" for label, answer in usual.items() if label != answer]
    return (
        f"The labels seem to be in another order than its classes: it sees {', '.join(moved[:4])}. "
        "List them in the model's order with --classes."
    )


class _Guess(NamedTuple):
    """Preprocessing that the model may have been trained with."""

    advice: str
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    #: Whether red and blue are swapped, compared with what the model gets now.
    is_swapped: bool = False


def _guesses(model: fuzzcore.ModelProbe) -> Iterator[_Guess]:
    """Yield the usual kinds of preprocessing, the likeliest first."""

    def by_flags(mean: Sequence[float], std: Sequence[float]) -> _Guess:
        means, stds = (",".join(f"{value:.4g}" for value in values) for values in (mean, std))
        return _Guess(f"Pass --mean {means} --std {stds}", mean, std)

    (mean, std), is_image = model.normalisation, model.space.kind == "image"
    if is_image and mean and max(mean) > _LEAST_MEAN_IN_LEVELS:
        yield by_flags([value / 255 for value in mean], [value / 255 for value in std or [1]])
    if mean or std:
        yield _Guess("It seems to be normalised twice, or not to need it. Pass --mean 0 --std 1")
    if not is_image:
        return
    is_colour = model.space.shape[0] == 3
    yield by_flags(*(_IMAGENET if is_colour else _MNIST))
    yield by_flags([0.5], [0.5])
    yield _Guess("It seems to take 0..255. Pass --mean 0 --std 1/255", std=[1 / 255])
    if is_colour:
        advice = "Leave --bgr out" if model.bgr else "Pass --bgr"
        yield _Guess(f"Red and blue seem to be swapped. {advice}", mean, std, is_swapped=True)
        caffe = f"--mean {','.join(map(str, _CAFFE_MEAN))} --std 1/255"
        advice = f"It seems to take what Caffe gives. Pass --bgr {caffe}"
        yield _Guess(advice, _CAFFE_MEAN, [1 / 255], is_swapped=not model.bgr)
    if is_colour and not model.bgr:
        advice = "It seems to take what OpenCV gives. Pass --bgr --mean 0 --std 1/255"
        yield _Guess(advice, std=[1 / 255], is_swapped=True)


def fix_for_preprocessing(
    model: fuzzcore.ModelProbe,
    seeds: fuzzcore.Seeds,
    measure: Callable[[Tensor, Tensor], float],
    wording: str,
) -> str | None:
    """Run some seeds with each usual preprocessing, and return advice if one does much better.

    `measure(scores, labels)` is a share such as the accuracy, and `wording` puts it into words.
    Nothing is tried on an expensive model, and at most half of the queries are spent.
    """
    if model.is_expensive:
        return None
    ids, guesses = seeds.some(_SEEDS_TO_TRY), list(_guesses(model))
    guesses = guesses[: int(min(len(guesses), model.queries_left / (2 * len(ids))))]
    inputs, labels, best, advice = seeds.inputs(ids), seeds.labels[ids], 0.0, ""
    for guess in guesses:
        with suppress(fuzzcore.RunError):
            batch = inputs.flip(1) if guess.is_swapped else inputs
            accuracy = measure(model.run(batch, (guess.mean, guess.std)).scores, labels)
            if accuracy > best + _CLEAR_LEAD:
                best, advice = accuracy, guess.advice
    if best < max(0.5, measure(seeds.scores[ids], labels) + _LEAST_ACCURACY_GAIN):
        return None
    return f"{advice}: then {wording.format(score=best, seeds=len(ids))}."
