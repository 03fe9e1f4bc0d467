"""The model under test as a function from inputs to scores, with every query counted."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fuzzcore.errors import (
    PLUGIN_ERRORS,
    ModelError,
    ModelRaised,
    OutOfMemory,
    Retry,
    describe,
    is_out_of_memory,
    log,
)
from fuzzcore.target.budget import Throttle, wait
from fuzzcore.target.calls import WatchedCall
from fuzzcore.target.hooks import ActivationRecorder, ForwardHooks
from fuzzcore.target.layers import LayerMap, Reading
from fuzzcore.target.model import Model
from fuzzcore.target.outputs import BinaryThreshold, Outputs, one_hot
from fuzzcore.target.preprocess import Preprocessor
from fuzzcore.target.torch_state import set_layout
from fuzzcore.util.parsing import shape_text

#: From a batch's logits, and which of the rows it is, to one value for each.
Objective = Callable[[Tensor, slice], Tensor]
#: The same from every model's answer: the target's, and then those of its rivals.
JointObjective = Callable[[Sequence["Answer"], slice], Tensor]

T = TypeVar("T")

TARGET = "the model"
_LEAST_FLOAT = 2.0**-149
_SHORTEST_PAUSE = 0.001
_RETRIES_IF_FLAKY = 6
#: More rows mean small inputs, and fewer cannot be spared.
_CACHE_FILLING_ROWS = range(32, 512)


class OutOfQueries(BaseException):
    """The budget cannot pay for a call. It is no fault, so it passes what catches a plugin's."""


class Answer(NamedTuple):
    """What one model gives for a batch."""

    #: `[rows, outputs]`: what the model returned, and that without a final softmax.
    scores: Tensor
    logits: Tensor
    #: `[rows, neurons]` each.
    readings: dict[Reading, Tensor]
    #: `[rows]`, from a model that returns bare labels. Its scores are then one-hot.
    labels: Tensor | None = None


def _joined(parts: Sequence[Answer]) -> Answer:
    """One answer from those for the pieces of a batch, without their gradients."""

    def join(tensors: Sequence[Tensor]) -> Tensor:
        return (tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))).detach()

    scores, logits, read, labels = zip(*parts, strict=True)
    readings = {reading: join([part[reading] for part in read]) for reading in read[0]}
    return Answer(join(scores), join(logits), readings, None if labels[0] is None else join(labels))


def default_batch_size(input_size: int, device: torch.device) -> int:
    """By rule, not by a timer, so that runs repeat. On a CPU, activations should fit the cache."""
    values, most = (2**19, 512) if device.type == "cpu" else (2**24, 8192)
    return min(most, max(4, 2 ** round(math.log2(max(1, values / input_size)))))


def _step_rows(batch_size: int, weights: int, device: torch.device) -> int:
    """A few batches share a step's fixed costs. A heavy model gets fewer, so that it can stop."""
    affordable = (2**30 if device.type == "cpu" else 2**36) // max(1, weights)
    wanted = max(4 * batch_size, 128 if batch_size >= 16 else 16)  # huge inputs get short steps
    return max(16, min(wanted, affordable))


class Executor:
    """Runs a module that is already in eval mode on `device`."""

    def __init__(
        self,
        model: Model,
        shape: tuple[int, ...],
        device: torch.device,
        *,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        batch_size: int | None = None,
        black_box: bool = False,
        size: int | None = None,
        output: str | None = None,
        threshold: float | None = None,
        rate: float | None = None,
        for_gradients: bool = False,
        role: str = TARGET,
    ) -> None:
        """Images are resized to `size` by `size` first. Messages call the model by its `role`."""
        self.module, self.role = model.module, role
        #: The models of --against, and those of --surrogate. Their rows are not queries.
        self.against_models: Sequence[Executor] = ()
        self.surrogates: Sequence[Executor] = ()
        self._queries = 0
        #: The queries that may still be made.
        self.queries_left = math.inf
        #: Whether only its outputs are used, and whether it has nothing else to give.
        self.black_box, self.opaque = black_box or model.black_box, model.black_box
        #: Empty until some component needs a survey.
        self.anatomy = LayerMap()
        self._warned_of_silence = self._has_retried = False
        self._repeatable = model.repeatable
        #: Whether it was seen to answer otherwise in another call or batch.
        self.is_unsteady = False
        #: Whether it was seen to raise at times. A call that raises is then made again.
        self.is_flaky = False
        #: Whether it was seen to return bare labels, and how many classes its scores then have.
        self.gives_labels, self.classes = False, 2
        #: --bfloat16, and whether that is in force now.
        self.bfloat16 = self._in_low_precision = False
        self.threshold = threshold
        self.outputs = Outputs(role, output)
        own_size = model.fit.result if len(shape) == 3 and role != TARGET else None
        mean, std = model.mean if mean is None else mean, model.std if std is None else std
        self.feed = Preprocessor(
            model, shape, device, mean, std, (size, size) if size else own_size, role
        )
        self.throttle = Throttle(rate) if rate else None
        #: Called while a black box is waited for.
        self.tick: Callable[[], None] = lambda: None

        values = max(math.prod(shape), math.prod(self.feed.shape))
        weights = sum(parameter.numel() for parameter in model.module.parameters())
        rows = default_batch_size(values, device)
        if for_gradients and values < 2**18 and weights < 2**26:
            rows = max(rows, 8)  # a tenth faster than 4, and still short enough to stop between
        self.batch_size = min(rows, batch_size or 2**31)
        self.step_rows = _step_rows(self.batch_size, weights, device)
        if (
            device.type == "cpu"
            and rows in _CACHE_FILLING_ROWS
            and not (self.opaque or for_gradients)
        ):
            self.batch_size = min(self.batch_size, rows // 2)  # a tenth faster, in the same steps
        if self.throttle:
            self.slow_to(self.throttle.most_rows)
        #: A rough measure of the work for one row. It is 0 where the model is closed.
        self.row_cost = weights * math.prod(self.feed.shape)

    def habits(self) -> dict[str, Any]:
        """What the start of a campaign learnt about the model, as JSON."""
        names = "gives_labels", "is_unsteady", "classes", "step_rows", "channels_last"
        of_outputs = {"cut": self.outputs.cut, "are_whole": self.outputs.are_whole}
        return {name: getattr(self, name) for name in names} | of_outputs

    def recall(self, habits: Mapping[str, Any]) -> None:
        self.gives_labels, self.is_unsteady = habits["gives_labels"], habits["is_unsteady"]
        self.classes, self.channels_last = habits.get("classes", 2), habits["channels_last"]
        self.outputs.cut = BinaryThreshold(*habits["cut"]) if habits.get("cut") else None
        self.outputs.are_whole = habits.get("are_whole", False)
        if self.opaque and not self.throttle:
            self.slow_to(habits["step_rows"])

    def share_cache(self) -> None:
        """For one of several processes on a CPU. Batches that fill its cache evict each other."""
        if not self.opaque and self.batch_size in _CACHE_FILLING_ROWS:
            self.batch_size //= 2

    def slow_to(self, rows: int) -> None:
        """No step, and so no call, is to have more."""
        self.batch_size, self.step_rows = min(self.batch_size, rows), min(self.step_rows, rows)

    @property
    def repeatable(self) -> bool:
        return self._repeatable and not self.batch_sensitive

    @property
    def batch_sensitive(self) -> bool:
        """Whether batch-mates may move its answer by more than a finding's margin."""
        return self.gives_labels or self.is_unsteady or self.feed.dtype.itemsize < 4

    @property
    def channels_last(self) -> bool:
        """Whether convolutions run in the layout that is faster, but that `view` may refuse."""
        return self.feed.layout == torch.channels_last

    @channels_last.setter
    def channels_last(self, wanted: bool) -> None:
        possible = wanted and len(self.feed.shape) == 3 and not self.opaque
        self.feed.layout = torch.channels_last if possible else torch.contiguous_format
        set_layout(self.module, self.feed.layout)

    @contextmanager
    def low_precision(self) -> Iterator[None]:
        """Around a search's own calls. What is stored must be run again outside."""
        self._in_low_precision = self.bfloat16
        try:
            yield
        finally:
            self._in_low_precision = False

    def take_queries(self) -> int:
        """The rows that the model has run since this was last asked."""
        queries, self._queries = self._queries, 0
        return queries

    def __call__(self, inputs: Tensor) -> Tensor:
        """`[rows, *shape]` inputs to `[rows, outputs]` float32 scores."""
        return self.run(inputs).scores

    def run(
        self, inputs: Tensor, readings: Collection[Reading] = (), alone: bool = False
    ) -> Answer:
        """`alone` keeps the rows from bearing on each other, as they do in dynamic quantisation."""
        alone = alone and not self.repeatable
        with torch.no_grad():
            return _joined(self._in_batches(inputs, lambda x, _: self._answer(x, readings), alone))

    def against(self, inputs: Tensor, alone: bool = False) -> Tensor | None:
        """`[rows, against_models, outputs]` scores, if there are rivals."""
        scores = [rival.run(inputs, alone=alone).scores for rival in self.against_models]
        return torch.stack(scores, 1) if scores else None

    def logits(self, inputs: Tensor) -> Tensor:
        """With their graph, if `inputs` require gradients."""
        if inputs.requires_grad and self.black_box and torch.is_grad_enabled():
            raise ModelError(f"the gradients of {self.role} were asked for, despite --black-box.")
        parts = self._in_batches(inputs, lambda x, _: self._answer(x, ()).logits)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def gradient(self, inputs: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
        """The logits, and the gradient of `objective` for each input. One query a row."""
        (answer,), gradient = self._ascend(
            [self], inputs, lambda answers, rows: objective(answers[0].logits, rows), ()
        )
        return answer.logits, gradient

    def joint_gradient(
        self, inputs: Tensor, objective: JointObjective, readings: Collection[Reading] = ()
    ) -> tuple[list[Answer], Tensor]:
        """The same through the rivals too."""
        return self._ascend([self, *self.against_models], inputs, objective, readings)

    def _ascend(
        self,
        models: Sequence["Executor"],
        inputs: Tensor,
        objective: JointObjective,
        readings: Collection[Reading],
    ) -> tuple[list[Answer], Tensor]:
        def climb(part: Tensor, rows: slice) -> tuple[list[Answer], Tensor]:
            with torch.enable_grad():
                leaf = part.detach().requires_grad_()
                answers = [model._answer(leaf, readings) for model in models]
                total = objective(answers, rows).sum()
            try:
                with WatchedCall(self.role):
                    return answers, torch.autograd.grad(total, leaf)[0]
            except PLUGIN_ERRORS as error:
                cause = f"the model's gradient cannot be taken. {describe(error)}"
                kind = OutOfMemory if is_out_of_memory(error) else ModelError
                raise kind(cause, "Pass --black-box.") from error

        answers, gradients = zip(*self._in_batches(inputs.detach(), climb), strict=True)
        joined = [_joined(parts) for parts in zip(*answers, strict=True)]
        return joined, torch.cat(gradients).nan_to_num_(0, 0, 0)

    def _in_batches(
        self, inputs: Tensor, work: Callable[[Tensor, slice], T], alone: bool = False
    ) -> list[T]:
        """A batch that does not fit in memory is no query. It is halved, as are all after it."""
        if len(inputs) > self.queries_left:
            raise OutOfQueries
        results: list[T] = []
        start = retries = 0
        while start < len(inputs) or not results:
            count = min(len(inputs) - start, 1 if alone else self.batch_size)
            rows = slice(start, start + count)
            try:
                results.append(work(inputs if count == len(inputs) else inputs[rows], rows))
                start, retries = start + count, 0
            except OutOfMemory:
                if count == 1 or inputs.requires_grad:  # the graphs of all batches stay
                    raise
                self._count(-count)
                self.batch_size = count // 2
                log.info(f"{self.role} ran out of memory on {count} rows, and now gets half.")
            except ModelRaised:
                retries += 1
                is_affordable = len(inputs) - start <= self.queries_left
                if not (self.is_flaky and is_affordable and retries <= _RETRIES_IF_FLAKY):
                    raise
        return results

    def _answer(self, inputs: Tensor, readings: Collection[Reading]) -> Answer:
        outputs, meter = self.anatomy.outputs, None
        if readings or outputs == "softmax":
            meter = ActivationRecorder(self.anatomy, readings, len(inputs))
        logits = scores = self.forward(inputs, meter)
        labels = None if scores.is_floating_point() else scores
        if labels is not None:
            logits = scores = one_hot(labels, self.classes)
        if outputs == "probabilities":
            logits = scores.clamp(min=_LEAST_FLOAT).log()
        if meter is None:
            return Answer(scores, logits, {}, labels)
        if outputs == "softmax" and meter.softmax and meter.softmax[0].numel() == scores.numel():
            logits = meter.softmax[0].reshape(scores.shape).to(torch.float32, copy=True)
        read, silent = meter.finish(logits)
        if silent and not self._warned_of_silence:
            self._warned_of_silence = True
            log.warning(
                f"the layer {min(silent)} did not run on every row of a batch, "
                "and covers nothing in such batches.\nChoose layers that always run with --layers."
            )
        return Answer(scores, logits, read, labels)

    def forward(self, inputs: Tensor, watcher: ForwardHooks | None = None) -> Tensor:
        """The scores of one batch, or its bare labels."""
        if self.opaque:
            self.tick()
        output = self._call(inputs, watcher)
        scores = self.outputs(output, len(inputs))
        self.gives_labels = not scores.is_floating_point()
        return scores.to(inputs.device) if self.opaque else scores

    def _count(self, queries: int) -> None:
        self._queries += queries
        self.queries_left -= queries

    def _call(self, inputs: Tensor, watcher: ForwardHooks | None) -> object:
        while True:
            if self.throttle:
                self.throttle.admit(len(inputs), self.tick)
            fed, pause = self.feed(inputs), None
            try:
                with (
                    WatchedCall(self.role),
                    watcher.watching(self.module) if watcher else nullcontext(),
                    torch.autocast(fed.device.type, torch.bfloat16)
                    if self._in_low_precision
                    else nullcontext(),
                ):
                    return self.module(fed)
            except Retry as retry:
                pause = retry.seconds
            except PLUGIN_ERRORS as error:
                raised = (OutOfMemory if is_out_of_memory(error) else ModelRaised)(
                    f"{self.role} raised on a batch of {shape_text(tuple(fed.shape))}. "
                    + describe(error)
                )
                raised.role = self.role
                raise raised from error
            finally:
                if pause is None:  # a call that was put off is no query
                    self._count(len(inputs))
            if not self._has_retried:
                self._has_retried = True
                log.info(f"{self.role} asks to be called again in {pause:g} s, and will be.")
            wait(max(_SHORTEST_PAUSE, pause), self.tick)
