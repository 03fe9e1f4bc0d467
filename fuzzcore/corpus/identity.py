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
    #: A digest of the model's layers and code. A harmless edit changes it too.
    definition: str
    #: The hash and size of the model's file, if that file alone defines the model.
    fingerprint: Fingerprint | None
    #: The model's name, as in `Header.model`.
    name: str

    @classmethod
    def of(cls, header: Header) -> Self:
        return cls(
            header.weights_digest, header.definition_digest, header.fingerprint, header.model
        )

    def is_same_file(self, header: Header) -> bool:
        return self.fingerprint is not None and self.fingerprint == header.fingerprint

    def definition_in(self, header: Header) -> str:
        """Return the digest to compare with `header.definition_digest`, normally `definition`.

        For the corpus's own file, return the stored digest, since a later release may convert that
        file to other layers. If the weights differ all the same, as when a second file holds them,
        return a digest that covers the weights too. Two models of one Python file may have equal
        digests, so another NAME in FILE.py:NAME also changes the result.
        """
        if not self.is_same_file(header):
            ours, theirs = (name.partition(":")[2] for name in (self.name, header.model))
            is_renamed = ours and theirs and ours != theirs
            return digest(self.definition, ours) if is_renamed else self.definition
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

    Other weights in another file mean CHANGED. Otherwise `scores` decide, if they are given.
    Without them, equal weights and code mean SAME unless `opaque`, and anything else is UNKNOWN.

    Args:
        header: The corpus's header.
        model: The digests of the model at hand.
        opaque: Whether the model is a black box, whose digests may hide a change.
        scores: The model's `[seeds, outputs]` scores for some seeds, and their stored scores.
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
