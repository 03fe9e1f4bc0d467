"""Facts about a model: those that its source declares, and those that its first run shows."""

from dataclasses import dataclass

#: What messages call the model under test, as against those of --against and --surrogate.
TARGET = "the model"


@dataclass(frozen=True)
class ModelTraits:
    """It never changes. `Executor.learn` puts a new one in its place."""

    #: What messages call the model.
    role: str
    #: Whether only its outputs are used, because of --black-box or because it is opaque.
    black_box: bool
    #: Whether it has nothing but outputs to give: no gradients and no layers.
    opaque: bool
    #: Whether its loader vouches that a row's answer depends on that row alone.
    declared_repeatable: bool
    #: Whether its weights have fewer than 32 bits.
    low_precision: bool
    #: A rough measure of the work for one input. It is 0 for an opaque model.
    row_cost: int
    #: Whether it was seen to return bare labels, and no scores.
    gives_labels: bool = False
    #: Whether it was seen to answer one input differently in another call or batch.
    nondeterministic: bool = False
    #: Whether it was seen to raise at times, whatever the input. A failed call is then repeated.
    flaky: bool = False

    @property
    def batch_sensitive(self) -> bool:
        """Whether the other rows of a batch may move an answer by more than a finding's margin."""
        return self.gives_labels or self.nondeterministic or self.low_precision

    @property
    def repeatable(self) -> bool:
        """Whether a failure is certain to happen again, so that it needs no second run."""
        return self.declared_repeatable and not self.batch_sensitive
