"""The one rule that says whether a model is the model that a corpus tests."""

from enum import Enum
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from fuzzcore.corpus.schema.header import Fingerprint, Header, digest
from fuzzcore.corpus.schema.seeds import same_scores


class Identity(Enum):
    SAME = "same"
    CHANGED = "changed"
    #: Only the model's answers for the seeds can tell.
    UNKNOWN = "unknown"


class ModelDigests(NamedTuple):
    """What can be known of a model without running it."""

    weights: str
    #: Of its layers and its code. A harmless edit changes it too.
    definition: str
    #: Of its file, if that file alone decides what the model is.
    fingerprint: Fingerprint | None

    @classmethod
    def of(cls, header: Header) -> Self:
        return cls(header.weights_digest, header.definition_digest, header.fingerprint)

    def is_same_file(self, header: Header) -> bool:
        return self.fingerprint is not None and self.fingerprint == header.fingerprint

    def definition_in(self, header: Header) -> str:
        """Return the definition's digest in the terms of this corpus.

        For the same file that is the stored digest, since a later release may convert the file to
        other layers. But a file may keep its weights in another file, which can change by itself.
        """
        if not self.is_same_file(header):
            return self.definition
        if self.weights == header.weights_digest:
            return header.definition_digest
        return digest(header.definition_digest, self.weights)


def identify(
    header: Header,
    model: ModelDigests,
    opaque: bool = False,
    scores: tuple[NDArray[Any], NDArray[Any]] | None = None,
) -> Identity:
    """Compare a model with the one that a corpus tests.

    Other weights make another model. With the same weights, the answers for the seeds decide. They
    are needed unless the code is the same too, and the model is no black box.

    Args:
        header: The corpus's.
        model: The digests of the model at hand.
        opaque: Whether it is a black box, whose digests may hide a change.
        scores: Its `[seeds, outputs]` scores for some seeds, and the stored scores for those.
    """
    has_same_weights = model.weights == header.weights_digest
    if not (has_same_weights or model.is_same_file(header)):
        return Identity.CHANGED
    if scores is not None:
        now, stored = scores
        is_same = now.shape == stored.shape and (
            header.is_nondeterministic or same_scores(now, stored).all()
        )
        return Identity.SAME if is_same else Identity.CHANGED
    has_same_code = model.definition_in(header) == header.definition_digest
    return Identity.SAME if has_same_weights and has_same_code and not opaque else Identity.UNKNOWN
