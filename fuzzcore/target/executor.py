"""Running a model: in batches, with its preprocessing, and with every query counted.

An `Executor` does the running. It has the model's `ModelTraits`, and a `QueryBudget`.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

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
from fuzzcore.inputs.scores import LEAST_FLOAT
from fuzzcore.inputs.space import Space
from fuzzcore.target.calls import WatchedCall
from fuzzcore.target.hooks import ActivationRecorder, ForwardHooks
from fuzzcore.target.layers import LayerMap, Reading
from fuzzcore.target.model import Model
from fuzzcore.target.outputs import Answer, Decoded, Decoder, Output, join_answers
from fuzzcore.target.preprocess import Preprocessor
from fuzzcore.target.queries import OutOfQueries, QueryBudget
from fuzzcore.target.reference import Reference
from fuzzcore.target.straight_through import StraightThrough
from fuzzcore.target.torch_state import set_layout
from fuzzcore.util.parsing import shape_text

#: What messages call the model under test, as against those of --against and --surrogate.
TARGET = "the model"


@dataclass(frozen=True)
class ModelTraits:
    """Facts about a model: those that its source declares, and those that running it has shown.

    An instance never changes. `Executor.learn` puts a new one in its place.
    """

    #: What messages call the model.
    role: str
    #: Whether only its outputs are used, because of --black-box or because it is opaque.
    black_box: bool
    #: Whether the model itself offers no gradients and no layers, with or without --black-box.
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
    #: Whether its conversion was dropped, because it differed from its reference.
    conversion_dropped: bool = False

    @property
    def batch_sensitive(self) -> bool:
        """Whether a batch's other rows may change an answer enough to make or undo a failure."""
        return self.gives_labels or self.nondeterministic or self.low_precision

    @property
    def repeatable(self) -> bool:
        """Whether a failure is certain to happen again, so that it needs no second run."""
        return self.declared_repeatable and not self.batch_sensitive


#: Maps a batch's logits, and the slice of the inputs that the batch is, to one value for each row.
Objective = Callable[[Tensor, slice], Tensor]
#: The same from the answers of several models: the target's first, and then those of --against.
JointObjective = Callable[[Sequence[Answer], slice], Tensor]

T = TypeVar("T")

_SHORTEST_PAUSE_SECONDS = 0.001
_RETRIES_IF_FLAKY = 6


def default_batch_size(input_size: int, device: torch.device) -> int:
    """Return the rows for one call of a model whose inputs have this many values.

    The size comes from a formula and not from timing, so that runs repeat. On a CPU, activations
    should fit the cache.
    """
    values, most = (2**19, 512) if device.type == "cpu" else (2**24, 8192)
    return min(most, max(4, 2 ** round(math.log2(max(1, values / input_size)))))


def _default_step_rows(batch_size: int, weights: int, device: torch.device) -> int:
    """Return the rows for one step of the loop: a few batches, which share the step's fixed costs.

    Models with many `weights` and huge inputs get short steps, so that a campaign can stop
    promptly.
    """
    affordable = (2**30 if device.type == "cpu" else 2**36) // max(1, weights)
    wanted = max(4 * batch_size, 128 if batch_size >= 16 else 16)
    return max(16, min(wanted, affordable))


class Executor:
    """Turns inputs into the answers of one model, whose module is in eval mode on `device`."""

    def __init__(
        self,
        model: Model,
        task: Decoder,
        space: Space,
        device: torch.device,
        *,
        role: str = TARGET,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        bgr: bool = False,
        size: int | None = None,
        output: str | None = None,
        batch_size: int | None = None,
        rate: float | None = None,
        black_box: bool = False,
        bfloat16: bool = False,
        is_surrogate: bool = False,
        against_models: Sequence["Executor"] = (),
        surrogates: Sequence["Executor"] = (),
    ) -> None:
        """The keywords are the settings of those names. `size` resizes images to a square."""
        self.module, self.task, self.space = model.module, task, space
        #: The model as its user runs it, if `module` is a conversion of that.
        self.reference = None if model.reference is None else Reference(model.reference)
        self.output_key, self.bfloat16 = output, bfloat16
        #: The other models of the campaign. Their rows do not count as queries.
        self.against_models, self.surrogates = against_models, surrogates
        self.budget = QueryBudget(rate)
        #: The model's layers. The map is empty until a component needs layers or gradients.
        self.layer_map = LayerMap()
        #: Whether a gradient has been passed straight through a step of the model.
        self.has_met_step = False
        # The seeds have the target's size already. Another model may need its own.
        resize_to = model.fit.result if space.kind == "image" and role != TARGET else None
        self.preprocess = Preprocessor(
            model, space, device, mean, std, bgr, (size, size) if size else resize_to, role
        )
        weights = sum(parameter.numel() for parameter in model.module.parameters())
        self.traits = ModelTraits(
            role=role,
            black_box=black_box or model.black_box,
            opaque=model.black_box,
            declared_repeatable=model.repeatable,
            low_precision=self.preprocess.dtype.itemsize < 4,
            row_cost=weights * math.prod(self.preprocess.shape),
        )
        values = max(space.size, math.prod(self.preprocess.shape))
        rows = default_batch_size(values, device)
        if is_surrogate and values < 2**18 and weights < 2**26:
            rows = max(rows, 8)  # A backward pass has a higher fixed cost to share.
        #: The most rows in one call of the model, and in one step of the loop.
        self.batch_size = min(rows, batch_size or rows, model.batch_size or rows)
        self.step_rows: int = min(
            [_default_step_rows(self.batch_size, weights, device)]
            + [other.step_rows for other in against_models]
        )
        if self.budget.rows_per_call:
            self.limit_rows(self.budget.rows_per_call)
        self._in_low_precision = self._has_warned_of_idle_layer = self._has_logged_retry = False
        self._is_on_reference = self._is_comparing = False

    def learn(self, **traits: Any) -> None:
        """Replace these fields of `traits`, after running the model has shown their values."""
        self.traits = replace(self.traits, **traits)

    def traits_json(self) -> dict[str, Any]:
        """Return what the start of a campaign learnt about the model, for its corpus to store."""
        return {
            "gives_labels": self.traits.gives_labels,
            "is_unsteady": self.traits.nondeterministic,
            "step_rows": self.step_rows,
            "channels_last": self.preprocess.layout == torch.channels_last,
            "conversion_dropped": self.traits.conversion_dropped,
            "own_normalisation": self.preprocess.has_own_normalisation,
        }

    def restore_traits(self, stored: Mapping[str, Any]) -> None:
        """Restore the traits and the memory layout that `traits_json` returned.

        An opaque model without --rate also gets its stored limit on the rows of a step.
        """
        self.learn(gives_labels=stored["gives_labels"], nondeterministic=stored["is_unsteady"])
        if stored.get("conversion_dropped"):
            self.drop_conversion()
        self.use_channels_last(stored["channels_last"])
        if self.traits.opaque and not self.budget.rows_per_call:
            self.limit_rows(stored["step_rows"])

    def limit_rows(self, rows: int) -> None:
        """Lower `batch_size` and `step_rows` to at most `rows`."""
        self.batch_size, self.step_rows = min(self.batch_size, rows), min(self.step_rows, rows)

    def use_channels_last(self, wanted: bool) -> bool:
        """Choose the memory layout of images, and return whether it is channels-last.

        Convolutions are faster in that layout, but a model that calls `view` may refuse it.
        """
        is_used = wanted and self.preprocess.gives_images and not self.traits.opaque
        self.preprocess.layout = torch.channels_last if is_used else torch.contiguous_format
        set_layout(self.module, self.preprocess.layout)
        return is_used

    @contextmanager
    def low_precision(self) -> Iterator[None]:
        """Apply --bfloat16 within the block. Whatever is stored must be run again outside it."""
        self._in_low_precision = self.bfloat16
        try:
            yield
        finally:
            self._in_low_precision = False

    @contextmanager
    def on_reference(self) -> Iterator[None]:
        """Have `run` take its answers from the reference within the block, if there is one.

        The same holds for the models of --against. Layers are still read from the conversion.
        """
        with ExitStack() as stack:
            for model in (self, *self.against_models):
                stack.callback(setattr, model, "_is_on_reference", model._is_on_reference)
                model._is_on_reference = True
            yield

    @contextmanager
    def comparing(self) -> Iterator[None]:
        """Compare every batch that is run within the block with the reference, if there is one."""
        self._is_comparing = True
        try:
            yield
        finally:
            self._is_comparing = False

    def compare_with_reference(self, inputs: Tensor) -> None:
        """Run these inputs on the conversion and on the reference, which records any difference.

        That costs no queries. An input for which both raise is left to a counted call to report.
        """
        if self.reference and not self.reference.difference:
            for batch in inputs.split(self.batch_size):
                with torch.no_grad(), WatchedCall(self.traits.role), suppress(Exception):
                    self.reference.compare(self.module, self.preprocess(batch))

    def check_conversion(self, inputs: Tensor) -> bool:
        """Compare the conversion with the reference, and return whether they newly differ.

        If so, warn. From then on, `run` takes all its answers from the reference.
        """
        if not self.reference or self.reference.difference:
            return False
        self.compare_with_reference(inputs)
        if self.reference.difference:
            log.warning(
                f"the conversion of {self.traits.role} to torch {self.reference.difference}.\n"
                f"From now on {self.reference.name} gives every answer, "
                "and the conversion only guides the search."
            )
        return bool(self.reference.difference)

    def drop_conversion(self) -> None:
        """Go on with the reference alone, as a black box."""
        if self.reference:
            self.module, self.reference = self.reference.module, None
            self.learn(
                black_box=True, opaque=True, declared_repeatable=False, conversion_dropped=True
            )
            self.use_channels_last(False)

    def run(
        self,
        inputs: Tensor,
        readings: Collection[Reading] = (),
        alone: bool = False,
        held: Tensor | None = None,
    ) -> Answer:
        """Return the answer for `[rows, *shape]` inputs, without gradients.

        The answer has these `readings` of the layers. `alone` runs each row by itself, unless the
        model is repeatable, so that rows cannot affect each other as in dynamic quantisation.
        `held` is `[rows, neurons]`: the values at which neurons are held, or NaN for a free one.
        """

        def answer(batch: Tensor, rows: slice) -> Answer:
            if self.reference and (self._is_on_reference or self.reference.difference):
                return self._answer_by_reference(batch, readings)
            return self._answer(batch, readings, None if held is None else held[rows])

        with torch.no_grad():
            parts = self._in_batches(inputs, answer, alone and not self.traits.repeatable)
        return join_answers(parts)

    def run_with_graph(self, inputs: Tensor, readings: Collection[Reading]) -> list[Answer]:
        """Return the answer for each batch of the inputs, with its graph if they need gradients."""
        return self._in_batches(inputs, lambda batch, _: self._answer(batch, readings))

    def known_answer(self, scores: Tensor) -> Answer:
        """Return the answer that has these scores, without a query. It has no readings."""
        return Answer(scores, self._as_logits(scores), {}, None, self.task.predict(Decoded(scores)))

    def run_against(self, inputs: Tensor, alone: bool = False) -> list[Answer]:
        """Return the answer of each model of --against."""
        return [model.run(inputs, alone=alone) for model in self.against_models]

    def logits(self, inputs: Tensor) -> Tensor:
        """Return `[rows, outputs]` logits, with their graph if `inputs` require gradients."""
        if inputs.requires_grad and self.traits.black_box and torch.is_grad_enabled():
            raise ModelError(
                f"the gradients of {self.traits.role} were asked for, despite --black-box."
            )
        parts = self._in_batches(inputs, lambda batch, _: self._answer(batch, ()).logits)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def gradient(self, inputs: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
        """Return the logits, and the gradient of `objective` for each input."""
        (answer,), gradient = self.joint_gradient(
            inputs, lambda answers, rows: objective(answers[0].logits, rows), with_against=False
        )
        return answer.logits, gradient

    def joint_gradient(
        self,
        inputs: Tensor,
        objective: JointObjective,
        readings: Collection[Reading] = (),
        with_against: bool = True,
    ) -> tuple[list[Answer], Tensor]:
        """Return each model's answer, and the gradient of `objective` through all of them.

        Each row is one query. NaN and infinity in the gradient become 0.
        """
        models = [self, *self.against_models] if with_against else [self]

        def differentiate(batch: Tensor, rows: slice) -> tuple[list[Answer], Tensor]:
            with torch.enable_grad():
                leaf = batch.detach().requires_grad_()
                answers = [model._answer(leaf, readings) for model in models]
                total = objective(answers, rows).sum()
            try:
                with WatchedCall(self.traits.role):
                    return answers, torch.autograd.grad(total, leaf)[0]
            except PLUGIN_ERRORS as error:
                cause = f"the model's gradient cannot be taken. {describe(error)}"
                kind = OutOfMemory if is_out_of_memory(error) else ModelError
                raise kind(cause, "Pass --black-box.") from error

        answers, gradients = zip(*self._in_batches(inputs.detach(), differentiate), strict=True)
        joined = [join_answers(parts) for parts in zip(*answers, strict=True)]
        return joined, torch.cat(gradients).nan_to_num_(0, 0, 0)

    def forward(self, inputs: Tensor, hooks: ForwardHooks | None = None) -> Decoded:
        """Run one batch under these hooks, and let the task decode the output."""
        if self.traits.opaque:
            self.budget.on_wait()
        model: Callable[[Tensor], object] = self.module
        if self.reference and self._is_comparing:
            model = partial(self.reference.compare, self.module)
        steps = self.layer_map.steps
        if steps == "none" or not inputs.requires_grad:
            return self._decode(self._call(model, inputs, hooks), inputs)
        with StraightThrough(steps == "all", steps == "dead_zones") as passing:
            output = self._call(model, inputs, hooks)
        decoded = self._decode(output, inputs)
        self.has_met_step |= passing.finish(decoded)
        return decoded

    def _decode(self, output: object, inputs: Tensor) -> Decoded:
        role, shape = self.traits.role, self.space.shape
        decoded = self.task.decode(Output(output, len(inputs), role, self.output_key, shape))
        if self.traits.gives_labels != (decoded.labels is not None):
            self.learn(gives_labels=decoded.labels is not None)
        # A black box answers on the CPU, and a module may do so too.
        return Decoded._make(None if part is None else part.to(inputs.device) for part in decoded)

    def _in_batches(
        self, inputs: Tensor, work: Callable[[Tensor, slice], T], alone: bool = False
    ) -> list[T]:
        """Return `work(batch, rows)` for each batch of the inputs, or for each row if `alone`.

        Raise `OutOfQueries` first if the budget cannot pay for all rows. A batch that does not fit
        in memory costs no queries, and halves `batch_size` for good. If a flaky model raises, the
        batch is tried a few more times.
        """
        if len(inputs) > self.budget.left:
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
                # With gradients the graphs of all batches stay, so smaller ones would not help.
                if count == 1 or inputs.requires_grad:
                    raise
                self.budget.spend(-count)
                self.batch_size = count // 2
                log.info(
                    f"{self.traits.role} ran out of memory on {count} rows, and now gets half."
                )
            except ModelRaised:
                retries += 1
                is_affordable = len(inputs) - start <= self.budget.left
                if not (self.traits.flaky and is_affordable and retries <= _RETRIES_IF_FLAKY):
                    raise
        return results

    def _answer(
        self, inputs: Tensor, readings: Collection[Reading], held: Tensor | None = None
    ) -> Answer:
        """Run one batch, and read its logits and the layers' values."""
        score_kind, recorder = self.layer_map.outputs, None
        if readings or held is not None or score_kind == "softmax":
            recorder = ActivationRecorder(self.layer_map, readings, len(inputs), held)
        decoded = self.forward(inputs, recorder)
        scores = decoded.scores
        logits = scores if score_kind == "softmax" else self._as_logits(scores)
        values: dict[Reading, Tensor] = {}
        if recorder:
            softmax = recorder.softmax if score_kind == "softmax" else None
            if softmax and softmax[0].numel() == scores.numel():
                logits = softmax[0].reshape(scores.shape).to(torch.float32, copy=True)
            values, idle_layers = recorder.finish(logits)
            if idle_layers and not self._has_warned_of_idle_layer:
                self._has_warned_of_idle_layer = True
                log.warning(
                    f"the layer {min(idle_layers)} did not run on every row of a batch, and covers "
                    "nothing in such batches.\nChoose layers that always run with --layers."
                )
        predicted = self.task.predict(decoded)
        return Answer(scores, logits, values, decoded.labels, predicted, decoded.details)

    def _answer_by_reference(self, inputs: Tensor, readings: Collection[Reading]) -> Answer:
        """Like `_answer`, but only the layers' values come from the conversion."""
        assert self.reference
        decoded = self._decode(self._call(self.reference, inputs, None), inputs)
        scores, logits = decoded.scores, self._as_logits(decoded.scores)
        values: dict[Reading, Tensor] = {}
        if readings:
            # If only the conversion raises, the model has not failed, and no layer counts as run.
            recorder = ActivationRecorder(self.layer_map, readings, len(inputs))
            with self.budget.uncounted(), suppress(ModelRaised):
                self._call(self.module, inputs, recorder)
            values = recorder.finish(logits)[0]
        predicted = self.task.predict(decoded)
        return Answer(scores, logits, values, decoded.labels, predicted, decoded.details)

    def _as_logits(self, scores: Tensor) -> Tensor:
        is_logits = self.layer_map.outputs == "logits"
        return scores if is_logits else scores.clamp(min=LEAST_FLOAT).log()

    def _call(
        self, model: Callable[[Tensor], object], inputs: Tensor, hooks: ForwardHooks | None
    ) -> object:
        """Preprocess one batch, call the model, count the queries, and return the raw output.

        The call is repeated for as long as the module raises `Retry`. Any other exception becomes
        `ModelRaised`.
        """
        role = self.traits.role
        while True:
            self.budget.wait_for_rate(len(inputs))
            batch, pause = self.preprocess(inputs), None
            try:
                with (
                    WatchedCall(role),
                    hooks.attached_to(self.module) if hooks else nullcontext(),
                    torch.autocast(batch.device.type, torch.bfloat16)
                    if self._in_low_precision
                    else nullcontext(),
                ):
                    return model(batch)
            except Retry as retry:
                pause = retry.seconds
            except PLUGIN_ERRORS as error:
                raised = (OutOfMemory if is_out_of_memory(error) else ModelRaised)(
                    f"{role} raised on a batch of {shape_text(tuple(batch.shape))}. "
                    + describe(error)
                )
                raised.role = role
                raise raised from error
            finally:
                if pause is None:  # A call that raised `Retry` costs no queries.
                    self.budget.spend(len(inputs))
            if not self._has_logged_retry:
                self._has_logged_retry = True
                log.info(f"{role} asks to be called again in {pause:g} s, and will be.")
            self.budget.wait(max(_SHORTEST_PAUSE_SECONDS, pause))
