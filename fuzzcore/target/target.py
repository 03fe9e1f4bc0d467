"""The model under test as a function from inputs to scores, with every query counted."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fuzzcore.errors import FOREIGN_FAULTS, InputError, ModelError, describe, log
from fuzzcore.target.anatomy import Anatomy, Reading
from fuzzcore.target.borrow import set_layout
from fuzzcore.target.meter import Meter
from fuzzcore.target.model import Model
from fuzzcore.target.outputs import checked, one_hot
from fuzzcore.target.taps import Watcher
from fuzzcore.units import shape_text

#: From a batch's logits, and which of the rows it is, to one value for each.
Objective = Callable[[Tensor, slice], Tensor]
#: The same from every model's answer: the target's, and then those of its rivals.
JointObjective = Callable[[Sequence["Answer"], slice], Tensor]

_LEAST_FLOAT = 2.0**-149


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


class Target:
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
        role: str = "the model",
    ) -> None:
        """Images are resized to `size` by `size` first. Messages call the model by its `role`."""
        self.role = role
        #: The models of --against. Their rows are not queries.
        self.rivals: Sequence[Target] = ()
        #: Those of --surrogate, likewise.
        self.surrogates: Sequence[Target] = ()
        #: Whether it was seen to return bare labels, and how many classes its scores then have.
        self.gives_labels, self.classes = False, 2
        self._queries = 0
        #: The queries that may still be made.
        self.allowance = math.inf
        self.black_box = black_box
        #: Empty until some component needs a survey.
        self.anatomy = Anatomy()
        self._warned_of_silence = False
        self._repeatable = model.repeatable
        self.module = model.module
        if size and len(shape) != 3:
            raise InputError(f"{role} has a size, but the seeds are no images.", "Leave size= out.")
        self._size = size
        self._shape = _shape_for(model.input_shape, (shape[0], size, size) if size else shape, role)
        values = max(math.prod(shape), math.prod(self._shape))
        self.batch_size = min(default_batch_size(values, device), batch_size or 2**31)
        weights = sum(parameter.numel() for parameter in model.module.parameters())
        self.step_rows = _step_rows(self.batch_size, weights, device)
        #: A rough measure of the work for one row. It is 0 where the model is closed.
        self.bulk = weights * math.prod(self._shape)
        self._mean = _per_channel("--mean", mean, shape, device)
        self._std = _per_channel("--std", std, shape, device)
        floats = (p.dtype for p in model.module.parameters() if p.is_floating_point())
        self._dtype = next(floats, torch.float32)
        self._layout = torch.contiguous_format

    @property
    def repeatable(self) -> bool:
        """A bare label has no margin, so the least rounding may change it."""
        return self._repeatable and not self.gives_labels

    @property
    def channels_last(self) -> bool:
        """Whether convolutions run in the layout that is faster, but that `view` may refuse."""
        return self._layout == torch.channels_last

    @channels_last.setter
    def channels_last(self, wanted: bool) -> None:
        possible = wanted and len(self._shape) == 3
        self._layout = torch.channels_last if possible else torch.contiguous_format
        set_layout(self.module, self._layout)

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
        parts = self._batches(inputs, alone and not self.repeatable)
        with torch.no_grad():
            return _joined([self._answer(part, readings) for part in parts])

    def against(self, inputs: Tensor, alone: bool = False) -> Tensor | None:
        """`[rows, rivals, outputs]` scores, if there are rivals."""
        scores = [rival.run(inputs, alone=alone).scores for rival in self.rivals]
        return torch.stack(scores, 1) if scores else None

    def logits(self, inputs: Tensor) -> Tensor:
        """With their graph, if `inputs` require gradients."""
        if inputs.requires_grad and self.black_box and torch.is_grad_enabled():
            raise ModelError(f"the gradients of {self.role} were asked for, despite --black-box.")
        parts = [self._answer(part, ()).logits for part in self._batches(inputs)]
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
        return self._ascend([self, *self.rivals], inputs, objective, readings)

    def _ascend(
        self,
        models: Sequence["Target"],
        inputs: Tensor,
        objective: JointObjective,
        readings: Collection[Reading],
    ) -> tuple[list[Answer], Tensor]:
        answers: list[list[Answer]] = []
        gradients: list[Tensor] = []
        start = 0
        for part in self._batches(inputs):
            with torch.enable_grad():
                leaf = part.detach().requires_grad_()
                answers.append([model._answer(leaf, readings) for model in models])
                total = objective(answers[-1], slice(start, start := start + len(part))).sum()
            try:
                gradients += torch.autograd.grad(total, leaf)
            except FOREIGN_FAULTS as error:
                raise ModelError(
                    f"the model's gradient cannot be taken. {describe(error)}", "Pass --black-box."
                ) from error
        joined = [_joined(parts) for parts in zip(*answers, strict=True)]
        return joined, torch.cat(gradients).nan_to_num_(0, 0, 0)

    def _batches(self, inputs: Tensor, alone: bool = False) -> Sequence[Tensor]:
        if len(inputs) > self.allowance:
            raise OutOfQueries
        size = 1 if alone else self.batch_size
        return [inputs] if len(inputs) <= size else torch.split(inputs, size)

    def _answer(self, inputs: Tensor, readings: Collection[Reading]) -> Answer:
        outputs, meter = self.anatomy.outputs, None
        if readings or outputs == "softmax":
            meter = Meter(self.anatomy, readings, len(inputs))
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

    def forward(self, inputs: Tensor, watcher: Watcher | None = None) -> Tensor:
        """The scores of one batch, or its bare labels."""
        if self._size:
            inputs = interpolate(inputs, self._size, mode="bilinear", antialias=True)
        if self._mean is not None:
            inputs = inputs - self._mean
        if self._std is not None:
            inputs = inputs / self._std
        # Always a copy: a model may work in place, and what we store must be what it was given.
        inputs = inputs.reshape(-1, *self._shape).to(
            self._dtype, memory_format=self._layout, copy=True
        )
        self._queries += len(inputs)
        self.allowance -= len(inputs)
        try:
            with watcher.watching(self.module) if watcher else nullcontext():
                output = self.module(inputs)
        except FOREIGN_FAULTS as error:
            raise ModelError(
                f"{self.role} raised on a batch of {shape_text(tuple(inputs.shape))}. "
                + describe(error)
            ) from error
        scores = checked(output, len(inputs), self.role)
        self.gives_labels = not scores.is_floating_point()
        return scores


def _shape_for(
    declared: tuple[int | None, ...] | None, shape: tuple[int, ...], role: str
) -> tuple[int, ...]:
    """The seeds' shape as the model takes it. Only dimensions of size 1 may come or go."""
    if declared is None:
        return shape
    if len(declared) == len(shape) and all(
        d in (None, s) for d, s in zip(declared, shape, strict=True)
    ):
        return shape
    if [size for size in declared if size != 1] == [size for size in shape if size != 1]:
        return tuple(size or 1 for size in declared)
    cure = "Pass seeds of the model's shape, or the model that was made for these."
    if len(shape) == 3 and declared == (*shape[1:], shape[0]):
        cure = "Images reach the model channels first. Export it for channels-first input."
    raise InputError(
        f"{role} takes inputs of shape {shape_text(declared)}, "
        f"but each seed has the shape {shape_text(shape)}.",
        cure,
    )


def _per_channel(
    flag: str, values: Sequence[float] | None, shape: tuple[int, ...], device: torch.device
) -> Tensor | None:
    if values is None:
        return None
    if len(values) not in (1, shape[0]):
        part = "channel" if len(shape) == 3 else "feature"
        raise InputError(
            f"{flag} has {len(values)} values, but the seeds have the shape {shape_text(shape)}.",
            f"Pass one value, or one per {part} ({shape[0]}).",
        )
    return torch.tensor(values, dtype=torch.float32, device=device).view(
        -1, *[1] * (len(shape) - 1)
    )
