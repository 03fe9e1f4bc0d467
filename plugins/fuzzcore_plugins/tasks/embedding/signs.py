"""Telling an embedding from the scores of classes, where --task is not given."""

from torch import Tensor

import fuzzcore

EMBEDDING_HINT = (
    "If the model returns a vector and the labels are identities, pass --task embedding."
)
#: Feature vectors usually have a multiple of this width, and numbers of classes seldom do.
_USUAL_WIDTH = 128
#: Fewer values than this may have the length 1, or be partly 0, by accident.
_FEWEST_VALUES = 16
#: After a ReLU, at least this share of a model's features is usually 0.
_LEAST_ZEROS, _FEWEST_FEATURES = 0.1, 32


def refuse_embedding(scores: Tensor) -> None:
    """Raise `InputError` if a model's `[seeds, outputs]` scores are plainly feature vectors."""
    scores, width = scores[scores.isfinite().all(1)].double(), scores.shape[1]
    are_whole = not (scores % 1).any()  # Such as votes, or one-hot classes.
    if scores.numel() < _FEWEST_VALUES or are_whole or fuzzcore.are_probabilities(scores):
        return
    if ((scores.norm(dim=1) - 1).abs() < 1e-3).all():
        sign = "have the length 1"
    elif (scores.exp().sum(1) - 1).abs().max() < 1e-2:  # These are logarithms of probabilities.
        return
    elif width % _USUAL_WIDTH == 0:
        sign = f"number a multiple of {_USUAL_WIDTH}"
    elif (
        width >= _FEWEST_FEATURES
        and scores.min() == 0
        and scores.max() > 1  # Otherwise they may be shares or votes.
        and (scores == 0).double().mean() > _LEAST_ZEROS
    ):
        sign = "are often 0 and never negative"
    else:
        return
    raise fuzzcore.InputError(
        f"the model's {width:,} outputs {sign}, as in embeddings, so it is not plain that they are "
        "the scores of classes.",
        "Pass --task embedding, or else --task regression for values, or --task classification.",
    )
