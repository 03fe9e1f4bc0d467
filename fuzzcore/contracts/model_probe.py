"""What a task may ask of its model while a campaign starts."""

from torch import Tensor

from fuzzcore.inputs.space import Space
from fuzzcore.target.executor import Executor
from fuzzcore.target.outputs import Answer
from fuzzcore.target.preprocess import Normalisation


class ModelProbe:
    """A task's view of its model while a campaign starts."""

    def __init__(self, executor: Executor, space: Space, least_outputs: int = 0) -> None:
        self._executor = executor
        #: The inputs that the model may be given.
        self.space = space
        #: The number of outputs that the corpus or a model of --surrogate has, or 0. It helps
        #: to count the classes of a model that returns bare labels.
        self.least_outputs = least_outputs
        #: What messages call the model.
        self.role = executor.traits.role
        #: The most rows that the model is given in one call.
        self.batch_size = executor.batch_size
        #: The mean and the standard deviation with which inputs are normalised. Each may be None.
        self.normalisation = executor.preprocess.normalisation
        #: Whether it is given blue first, because of --bgr.
        self.bgr = executor.preprocess.bgr
        #: Whether its queries may be slow or paid for, so that no check should spend many.
        self.is_expensive = executor.traits.opaque or bool(executor.budget.rows_per_call)
        #: What a user should check if the model's answers for the seeds look wrong.
        self.advice = (
            f"Each seed is {space}, "
            + ("and is then normalised" if any(self.normalisation) else "with no normalisation")
            + ". Check --mean and --std against its training, that its weights are loaded, and "
            "that the labels are in its order (--classes)."
        )

    @property
    def queries_left(self) -> float:
        """The number of queries that are left for the start-up. It is infinite without a limit."""
        return self._executor.budget.left

    def run(self, inputs: Tensor, normalisation: Normalisation | None = None) -> Answer:
        """Run the model. Each row is a query.

        Args:
            inputs: `[rows, *shape]`.
            normalisation: A mean and a standard deviation to try in place of the model's.

        Raises:
            RunError: The model raised, or its output cannot be decoded.
        """
        with self._executor.preprocess.normalising(normalisation or self.normalisation):
            return self._executor.run(inputs)
