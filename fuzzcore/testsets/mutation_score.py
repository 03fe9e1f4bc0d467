"""A test set's mutation score: how often it notices a small fault in the model.

The eight operators of DeepMutation (Ma et al. 2018) that mutate a trained model.

`mutation_score` counts how many of these mutants a test set tells apart from the model. A mutant is
a context manager, which changes one copy of the model and then changes it back. Two operators edit
the weights. The other six intercept the model's calls of activations and layers, so they work
whether or not those are modules.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fuzzcore.campaign.build import generator
from fuzzcore.campaign.flag_groups import TEST_SET
from fuzzcore.campaign.harness import open_harness
from fuzzcore.campaign.loading import load_models, model_name
from fuzzcore.campaign.settings import Settings, parse_for_command
from fuzzcore.contracts.task import Task
from fuzzcore.errors import InputError, ModelRaised, describe, log
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.registry.discovery import Registry
from fuzzcore.target.executor import Executor
from fuzzcore.target.hooks import function_name, is_activation
from fuzzcore.util.parsing import parse_count, parse_share
from fuzzcore.util.result import Progress, Result, no_progress

#: A mutant that gets more than this share of the inputs wrong is simply broken.
_MOST_ERRORS = 0.2


@dataclass(frozen=True)
class Adequacy(Result):
    model: str
    #: Those that the model gets right. The others can notice nothing.
    inputs: int
    classes: int
    rng: int
    #: The share of (mutant, class) in which an input of the class notices the mutant.
    score: float | None
    #: Those that count; that any input notices; that are left out.
    mutants: int
    killed: int
    broken: int
    #: The last four by operator.
    operators: dict[str, dict[str, Any]]


def adequacy(
    flags: Mapping[str, Any], mutants: object, share: object, progress: Progress = no_progress
) -> Adequacy:
    settings, count = (
        Settings(**parse_for_command("adequacy", (*TEST_SET, "rng"), flags)),
        _count(mutants),
    )
    part = _share(share)
    with open_harness(settings, load_models(Registry(settings.plugin), settings)) as harness:
        target, seeds, classes = harness.target, harness.setup.seeds, harness.setup.outputs
        _require_fit(target, harness.setup.task_plugin)
        ids = torch.from_numpy(harness.table.usable.nonzero()[0]).to(harness.setup.device)
        target.module = model = MutableModel(target.module)
        target.run(seeds.inputs(ids[:1]))
        rng = generator(torch.device("cpu"), settings.rng or 0)
        by_operator = MutationOperators(model, rng, part).mutants(count)
        if not (total := sum(map(len, by_operator.values()))):
            raise InputError("the model shows no weights and no layers.", "Export it to ONNX.")
        kills: dict[str, list[int | None]] = {name: [] for name in by_operator}
        for name, own in by_operator.items():
            for mutant in own:
                progress("Trying mutants", sum(map(len, kills.values())), total)
                with mutant():
                    kills[name].append(_killed_classes(target, seeds, ids))
    if 2 * sum(own.count(None) for own in kills.values()) > total:
        log.warning(
            "most mutants are simply broken, so the score rests on few.\n"
            f"Make them milder, as with --share {10 * part:g}%."
        )
    return Adequacy(
        *(model_name(settings.model), len(ids), classes, settings.rng or 0),
        **_scored([kill for own in kills.values() for kill in own], classes),
        operators={name: _scored(own, classes) for name, own in kills.items()},
    )


def _count(mutants: object) -> int:
    try:
        if 0 < (count := parse_count(mutants)) <= 10**6:
            return count
    except ValueError:
        pass
    raise InputError(f"--mutants cannot be {mutants!r}.", "Write a whole number from 1.")


def _share(share: object) -> float:
    try:
        return parse_share(share)
    except ValueError as error:
        raise InputError(f"--share cannot be {share!r}.", f"{error}.".capitalize()) from None


def _require_fit(target: Executor, task: Task) -> None:
    if target.traits.opaque:
        raise InputError("a black box has no weights to mutate.", "Name a torch module, or ONNX.")
    if not task.has_classes:
        raise InputError(
            f"the mutation score is by class, and the task is {task.name}.", "Try `coverage`."
        )
    if target.traits.nondeterministic:
        raise InputError(
            "the model's answers change by themselves, so every mutant would look noticed.",
            "Make it deterministic.",
        )


def _killed_classes(target: Executor, seeds: Seeds, ids: Tensor) -> int | None:
    """None if the mutant is broken."""
    wrong = ids[:0]
    for part in ids.split(target.batch_size):
        try:
            labels, answer = seeds.labels[part], target.run(seeds.inputs(part))
            is_right = (answer.predicted == labels) & answer.scores.amax(1).isfinite()
            wrong = torch.cat([wrong, labels[~is_right]])
        except ModelRaised:
            return None
        if len(wrong) > _MOST_ERRORS * len(ids):
            return None
    return len(wrong.unique())


def _scored(kills: Sequence[int | None], classes: int) -> dict[str, Any]:
    sound = [kill for kill in kills if kill is not None]
    return {
        "score": sum(sound) / len(sound) / classes if sound else None,
        "mutants": len(sound),
        "killed": sum(map(bool, sound)),
        "broken": len(kills) - len(sound),
    }


_LAYERS = ("linear", "conv1d", "conv2d", "conv3d", "batch_norm", "layer_norm")

_Function = Callable[[Tensor], Tensor]
#: Takes the place of one call. It receives the function that was to be called, and its input.
_Replacement = Callable[[_Function, Tensor], Tensor]
Mutant = AbstractContextManager[object]


class _Interceptor(TorchFunctionMode):
    """Numbers the calls of activations and layers in a forward pass, and replaces some of them."""

    def __init__(self, replacements: Mapping[int, _Replacement]) -> None:
        super().__init__()
        self._replacements, self.call_count = replacements, 0
        #: The number of neurons of each activation, by the number of its call.
        self.activations: dict[int, int] = {}
        #: The calls of layers that keep their input's shape, and so can be skipped or repeated.
        self.layers: list[int] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, function_name(func)
        activates = is_activation(name, args, kwargs)
        if not (args and (activates or name in _LAYERS) and getattr(args[0], "ndim", 0) > 1):
            return func(*args, **kwargs)

        def call(inputs: Tensor) -> Tensor:
            return func(inputs, *args[1:], **kwargs)  # type: ignore[no-any-return]

        number, self.call_count = self.call_count, self.call_count + 1
        replacement = self._replacements.get(number)
        result = replacement(call, args[0]) if replacement else call(args[0])
        if activates:
            self.activations[number] = result.shape[_neuron_axis(result)]
        elif result.shape == args[0].shape:
            self.layers.append(number)
        return result


class MutableModel(nn.Module):
    """A deep copy of a model, which mutants may change."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        try:
            self.inner = copy.deepcopy(module)
        except Exception as error:
            raise InputError(
                f"the model cannot be copied. {describe(error)}",
                "Export it to ONNX, and name that.",
            ) from error
        self.interceptor = _Interceptor({})

    def forward(self, inputs: Tensor) -> object:
        self.interceptor.call_count = 0
        with self.interceptor:
            return self.inner(inputs)


def _neuron_axis(tensor: Tensor) -> int:
    """Return the axis of the neurons: the channels of an image, or else the last axis."""
    return 1 if tensor.ndim > 3 else tensor.ndim - 1


def _block(neurons: Tensor, activation: _Function, inputs: Tensor) -> Tensor:
    """Set the outputs of some neurons to 0."""
    return activation(inputs).index_fill_(_neuron_axis(inputs), neurons.to(inputs.device), 0)


def _invert(neurons: Tensor, activation: _Function, inputs: Tensor) -> Tensor:
    """Negate the inputs of some neurons."""
    axis, neurons = _neuron_axis(inputs), neurons.to(inputs.device)
    return activation(inputs.index_copy(axis, neurons, -inputs.index_select(axis, neurons)))


def _reorder(order: Tensor, activation: _Function, inputs: Tensor) -> Tensor:
    """Put the outputs of the neurons in another order."""
    outputs = activation(inputs)
    return outputs.copy_(outputs.index_select(_neuron_axis(inputs), order.to(inputs.device)))


class MutationOperators:
    """Makes random mutants of a model."""

    def __init__(self, model: MutableModel, rng: torch.Generator, share: float) -> None:
        """`model` must have run once. A mutant changes `share` of the weights or the neurons."""
        self._model, self._rng, self._share = model, rng, share
        self._weights: list[Tensor] = [
            tensor.data
            for name, tensor in model.state_dict(keep_vars=True).items()
            if name.endswith("weight")
            and torch.is_tensor(tensor)
            and tensor.ndim > 1
            and tensor.is_floating_point()
        ]
        self._activations, self._layers = model.interceptor.activations, model.interceptor.layers

    def mutants(self, count: int) -> dict[str, list[Callable[[], Mutant]]]:
        """Return, by operator, up to `count` functions that each make a mutant.

        An operator on a whole layer or activation changes each of them at most once.
        """
        weight_mutants = count if self._weights else 0
        neuron_mutants = count if self._activations else 0

        def one_call_each(calls: Sequence[int], change: _Replacement) -> list[Callable[[], Mutant]]:
            chosen = torch.randperm(len(calls), generator=self._rng)[:count].tolist()
            return [partial(self._replacing_calls, {calls[n]: change}) for n in chosen]

        return {
            "gaussian_noise": [self._add_noise] * weight_mutants,
            "weight_shuffle": [self._shuffle_weights] * weight_mutants,
            "neuron_block": [partial(self._change_neurons, _block)] * neuron_mutants,
            "neuron_invert": [partial(self._change_neurons, _invert)] * neuron_mutants,
            "neuron_switch": [self._switch_neurons] * neuron_mutants,
            "layer_skip": one_call_each(self._layers, lambda layer, x: x.clone()),
            "layer_repeat": one_call_each(self._layers, lambda layer, x: layer(layer(x))),
            "activation_removal": one_call_each(list(self._activations), lambda activation, x: x),
        }

    @contextmanager
    def _add_noise(self) -> Iterator[None]:
        """Add Gaussian noise to some weights, with the standard deviation of their tensor."""
        with self._restoring_weights():
            chosen = self._sample([weight.numel() for weight in self._weights])
            for weight, indices in zip(self._weights, chosen, strict=True):
                noise = torch.zeros(weight.numel())
                noise[indices] = torch.randn(len(indices), generator=self._rng)
                weight += noise.view(weight.shape).to(weight) * weight.std(correction=0)
            yield

    @contextmanager
    def _shuffle_weights(self) -> Iterator[None]:
        """Shuffle the incoming weights of some neurons."""
        with self._restoring_weights():
            chosen = self._sample([len(weight) for weight in self._weights])
            for weight, neurons in zip(self._weights, chosen, strict=True):
                for incoming in (weight[neuron] for neuron in neurons.tolist()):
                    order = torch.randperm(incoming.numel(), generator=self._rng).to(weight.device)
                    incoming.copy_(incoming.flatten()[order].view(incoming.shape))
            yield

    def _change_neurons(self, change: Callable[[Tensor, _Function, Tensor], Tensor]) -> Mutant:
        """Apply `change` to some neurons."""
        chosen = self._sample_neurons()
        return self._replacing_calls({call: partial(change, chosen[call]) for call in chosen})

    def _switch_neurons(self) -> Mutant:
        """Swap the outputs of some neurons, each with another neuron of the same activation."""
        replacements = {}
        for call, neurons in self._sample_neurons().items():
            size = self._activations[call]
            order = torch.arange(size)
            for neuron in neurons.tolist():
                distance = 1 + int(torch.randint(max(1, size - 1), (), generator=self._rng))
                other = (neuron + distance) % size
                order[[neuron, other]] = order[[other, neuron]]
            replacements[call] = partial(_reorder, order)
        return self._replacing_calls(replacements)

    def _sample(self, sizes: Sequence[int]) -> list[Tensor]:
        """Draw a share of the items in groups of these sizes, and at least one item.

        Return the indices that were drawn in each group.
        """
        count = max(1, round(self._share * sum(sizes)))
        drawn = torch.randint(sum(sizes), (count,), generator=self._rng).unique()
        starts = torch.tensor([0, *sizes]).cumsum(0)
        groups = drawn.tensor_split(torch.searchsorted(drawn, starts[1:-1]))
        return [group - start for group, start in zip(groups, starts, strict=False)]

    def _sample_neurons(self) -> dict[int, Tensor]:
        """Draw a share of all neurons, and return them by their activation's call."""
        chosen = zip(self._activations, self._sample(list(self._activations.values())), strict=True)
        return {call: neurons for call, neurons in chosen if len(neurons)}

    @contextmanager
    def _restoring_weights(self) -> Iterator[None]:
        saved = [weight.clone() for weight in self._weights]
        try:
            yield
        finally:
            for weight, before in zip(self._weights, saved, strict=True):
                weight.copy_(before)

    @contextmanager
    def _replacing_calls(self, replacements: Mapping[int, _Replacement]) -> Iterator[None]:
        self._model.interceptor = _Interceptor(replacements)
        try:
            yield
        finally:
            self._model.interceptor = _Interceptor({})
