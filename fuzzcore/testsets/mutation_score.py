"""The model-level mutation score: how often a test set notices a fault in a trained model.

This is the mutation score of DeepMutation (Ma et al. 2018), with its eight operators for a trained
model. In this module, a mutant is not an input: it is the model with one random fault. A test set
kills a class of a mutant if the mutant gets an input of that class wrong, although the model gets
that input right. The score is the mean share of classes that are killed.

All mutants share one copy of the model, which is changed and then changed back. Two operators edit
the weights. The other six intercept the model's calls of activations and layers, so they work
whether or not those are modules.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fuzzcore.campaign.build import generator
from fuzzcore.campaign.harness import Harness, open_harness
from fuzzcore.campaign.loading import load_models, model_name
from fuzzcore.contracts.task import Task
from fuzzcore.errors import InputError, ModelRaised, describe, log
from fuzzcore.registry.discovery import Registry
from fuzzcore.settings.declarations import Settings
from fuzzcore.target.hooks import function_name, is_activation
from fuzzcore.util.result import Progress, Result

#: A mutant that gets more than this share of the inputs wrong is broken, and does not count.
_MAX_ERROR_RATE = 0.2
#: By operator: each mutant's number of killed classes, or None for a broken mutant.
Kills = dict[str, list[int | None]]


@dataclass(frozen=True)
class Adequacy(Result):
    """The result of `adequacy`. Each attribute is a key of the JSON output."""

    #: The model's name.
    model: str
    #: The number of inputs that the model gets right. Only these can kill a mutant.
    inputs: int
    #: The number of classes.
    classes: int
    #: The random seed that chose the mutants.
    rng: int
    #: The share of all pairs of a mutant and a class in which the mutant gets an input of the class
    #: wrong. It is None if every mutant is broken.
    score: float | None
    #: The number of mutants that count for the score, which are those that are not broken.
    mutants: int
    #: How many of those mutants get at least one input wrong.
    killed: int
    #: The number of mutants that raise, or that get more than a fifth of the inputs wrong.
    broken: int
    #: For each mutation operator, its `score`, `mutants`, `killed` and `broken`.
    operators: dict[str, dict[str, Any]]


def model_level_score(settings: Settings, count: int, share: float, progress: Progress) -> Adequacy:
    """Return a test set's mutation score, from up to `count` faulty models for each operator.

    A fault changes `share` of the weights or the neurons.
    """
    with open_harness(settings, load_models(Registry(settings.plugin), settings)) as harness:
        _require_mutable_classifier(harness)
        kills = _try_mutants(harness, count, share, progress)
    return summarise(harness, int(harness.table.usable.sum()), kills, share)


def summarise(harness: Harness, inputs: int, kills: Kills, share: float) -> Adequacy:
    """Return the score that `inputs` inputs have earned, and warn if most mutants are broken."""
    all_kills = [classes for by_mutant in kills.values() for classes in by_mutant]
    if 2 * all_kills.count(None) > len(all_kills):
        log.warning(
            "most mutants are simply broken, so the score rests on few.\n"
            f"Make them milder, as with --share {10 * share:g}%."
        )
    return Adequacy(
        model=model_name(harness.settings.model),
        inputs=inputs,
        classes=harness.setup.outputs,
        rng=harness.settings.rng or 0,
        **_totals(all_kills, harness.setup.outputs),
        operators={name: _totals(kills[name], harness.setup.outputs) for name in kills},
    )


def require_classes(task: Task) -> None:
    """Raise unless the task has classes."""
    if not task.has_classes:
        raise InputError(
            f"the mutation score is by class, and the task is {task.name}.", "Try `coverage`."
        )


def _require_mutable_classifier(harness: Harness) -> None:
    """Raise unless the model is a deterministic classifier with weights that can be changed."""
    traits = harness.target.traits
    if traits.opaque:
        raise InputError("a black box has no weights to mutate.", "Name a torch module, or ONNX.")
    require_classes(harness.setup.task_plugin)
    if traits.nondeterministic:
        raise InputError(
            "the model's answers change by themselves, so every mutant would look noticed.",
            "Make it deterministic.",
        )


def _try_mutants(harness: Harness, count: int, share: float, progress: Progress) -> Kills:
    """Run the test set on each faulty model.

    The harness's target keeps running the mutable copy of the model afterwards.
    """
    ids = torch.from_numpy(harness.table.usable.nonzero()[0]).to(harness.setup.device)
    harness.target.module = model = MutableModel(harness.target.module)
    harness.target.reference = None
    harness.target.run(harness.setup.seeds.inputs(ids[:1]))  # This finds its layers.
    rng = generator(torch.device("cpu"), harness.settings.rng or 0)
    by_operator = MutationOperators(model, rng, share).mutations(count)
    if not (total := sum(map(len, by_operator.values()))):
        raise InputError("the model shows no weights and no layers.", "Export it to ONNX.")
    kills: Kills = {name: [] for name in by_operator}
    for name, mutations in by_operator.items():
        for mutation in mutations:
            progress("Trying mutants", sum(map(len, kills.values())), total)
            with model.mutated(mutation):
                kills[name].append(killed_classes(harness, ids))
    return kills


def killed_classes(harness: Harness, ids: Tensor) -> int | None:
    """Return in how many classes the faulty model gets one of the seeds `ids` wrong.

    Return None if that model is broken: it raises, or gets over `_MAX_ERROR_RATE` of them wrong.
    """
    seeds, missed_labels = harness.setup.seeds, ids[:0]
    for batch in ids.split(harness.target.batch_size):
        try:
            answer = harness.target.run(seeds.inputs(batch))
        except ModelRaised:
            return None
        is_right = (answer.predicted == seeds.labels[batch]) & answer.scores.amax(1).isfinite()
        missed_labels = torch.cat([missed_labels, seeds.labels[batch][~is_right]])
        if len(missed_labels) > _MAX_ERROR_RATE * len(ids):
            return None
    return len(missed_labels.unique())


def _totals(kills: Sequence[int | None], classes: int) -> dict[str, Any]:
    """Return `score`, `mutants`, `killed` and `broken`, given each mutant's killed classes."""
    valid = [count for count in kills if count is not None]
    return {
        "score": sum(valid) / len(valid) / classes if valid else None,
        "mutants": len(valid),
        "killed": sum(count > 0 for count in valid),
        "broken": len(kills) - len(valid),
    }


#: The torch functions that count as layers.
_LAYERS = ("linear", "conv1d", "conv2d", "conv3d", "batch_norm", "layer_norm")

_Function = Callable[[Tensor], Tensor]
#: Takes the place of one call. It receives the function that was to be called, and its input.
_Replacement = Callable[[_Function, Tensor], Tensor]
#: Draws one fault. It either edits the weights, or returns replacements by the number of the call.
_Mutation = Callable[[], Mapping[int, _Replacement] | None]


class Interceptor(TorchFunctionMode):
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
    """A deep copy of a model, which can be mutated and restored."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        try:
            self.inner = copy.deepcopy(module)
        except Exception as error:
            raise InputError(
                f"the model cannot be copied. {describe(error)}",
                "Export it to ONNX, and name that.",
            ) from error
        self.interceptor = Interceptor({})
        #: The weights of its layers, without biases and normalisation.
        self.weights: list[Tensor] = [
            tensor.data
            for name, tensor in self.state_dict(keep_vars=True).items()
            if name.endswith("weight")
            and torch.is_tensor(tensor)
            and tensor.ndim > 1
            and tensor.is_floating_point()
        ]

    def forward(self, inputs: Tensor) -> object:
        self.interceptor.call_count = 0
        with self.interceptor:
            return self.inner(inputs)

    @contextmanager
    def mutated(self, mutation: _Mutation) -> Iterator[None]:
        """Apply a mutation inside the `with` block. It is undone unless the block raises."""
        saved_weights = [weight.clone() for weight in self.weights]
        self.interceptor = Interceptor(mutation() or {})
        yield
        self.interceptor = Interceptor({})
        for weight, saved in zip(self.weights, saved_weights, strict=True):
            weight.copy_(saved)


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
    """Makes random faults for a model, by DeepMutation's eight operators."""

    def __init__(self, model: MutableModel, rng: torch.Generator, share: float) -> None:
        """`model` must have run once. A mutant changes `share` of the weights or the neurons."""
        self._weights, self._rng, self._share = model.weights, rng, share
        self._activations, self._layers = model.interceptor.activations, model.interceptor.layers

    def mutations(self, count: int) -> dict[str, list[_Mutation]]:
        """Return, by operator, up to `count` mutations for `MutableModel.mutated`.

        An operator on a whole layer or activation changes each of them at most once.
        """
        weight_mutants = count if self._weights else 0
        neuron_mutants = count if self._activations else 0

        def one_call_each(calls: Sequence[int], change: _Replacement) -> list[_Mutation]:
            chosen = torch.randperm(len(calls), generator=self._rng)[:count].tolist()
            return [partial(dict, {calls[n]: change}) for n in chosen]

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

    def _add_noise(self) -> None:
        """Add Gaussian noise to some weights, with the standard deviation of their tensor."""
        chosen = self._sample([weight.numel() for weight in self._weights])
        for weight, indices in zip(self._weights, chosen, strict=True):
            noise = torch.zeros(weight.numel())
            noise[indices] = torch.randn(len(indices), generator=self._rng)
            weight += noise.view(weight.shape).to(weight) * weight.std(correction=0)

    def _shuffle_weights(self) -> None:
        """Shuffle the incoming weights of some neurons."""
        chosen = self._sample([len(weight) for weight in self._weights])
        for weight, neurons in zip(self._weights, chosen, strict=True):
            for incoming in (weight[neuron] for neuron in neurons.tolist()):
                order = torch.randperm(incoming.numel(), generator=self._rng).to(weight.device)
                incoming.copy_(incoming.flatten()[order].view(incoming.shape))

    def _change_neurons(self, change: Callable[..., Tensor]) -> Mapping[int, _Replacement]:
        """Return replacement calls that apply `_block` or `_invert` to random neurons."""
        return {call: partial(change, neurons) for call, neurons in self._sample_neurons().items()}

    def _switch_neurons(self) -> Mapping[int, _Replacement]:
        """Return replacement calls that swap random neurons' outputs with others in their layer."""
        replacements = {}
        for call, neurons in self._sample_neurons().items():
            size = self._activations[call]
            order = torch.arange(size)
            for neuron in neurons.tolist():
                distance = 1 + int(torch.randint(max(1, size - 1), (), generator=self._rng))
                other = (neuron + distance) % size
                order[[neuron, other]] = order[[other, neuron]]
            replacements[call] = partial(_reorder, order)
        return replacements

    def _sample(self, sizes: Sequence[int]) -> list[Tensor]:
        """Draw about `share` of all items, and at least one, from groups of these sizes.

        Return the distinct indices that were drawn, as one tensor for each group.
        """
        count = max(1, round(self._share * sum(sizes)))
        drawn = torch.randint(sum(sizes), (count,), generator=self._rng).unique()
        starts = torch.tensor([0, *sizes]).cumsum(0)
        groups = drawn.tensor_split(torch.searchsorted(drawn, starts[1:-1]))
        return [group - start for group, start in zip(groups, starts, strict=False)]

    def _sample_neurons(self) -> dict[int, Tensor]:
        """Return about `share` of all neurons, at random, by their activation's call number."""
        chosen = zip(self._activations, self._sample(list(self._activations.values())), strict=True)
        return {call: neurons for call, neurons in chosen if len(neurons)}
