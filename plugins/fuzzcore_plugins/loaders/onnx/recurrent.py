"""Converters for the recurrent operators: LSTM, GRU and RNN.

The usual forms become torch's own layers. The others, such as those with peepholes or with a length
for each row, run step by step.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fuzzcore_plugins.loaders.onnx.layers import Adapted
from fuzzcore_plugins.loaders.onnx.node import Function, Node, Unsupported

_ACTIVATIONS: dict[str, Function] = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "softplus": nn.functional.softplus,
    "softsign": nn.functional.softsign,
    "tanh": torch.tanh,
}
#: The positions of the inputs that only the step-by-step form takes.
_LENGTHS, _PEEPHOLES = 4, 7


class _Cell(NamedTuple):
    """What one direction needs for a step, besides its input and its state."""

    weight: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: list[Function]


#: Takes a cell, the input's share of the gates and the state, and returns the next state.
_Step = Callable[[_Cell, Tensor, Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class _Recurrence:
    """The attributes that all recurrent operators have."""

    direction: str
    is_batch_first: bool
    #: The names of the activations of all directions, one direction after the other.
    activations: list[str]
    clip: float | None

    @classmethod
    def of(cls, node: Node, default_activations: list[str]) -> "_Recurrence":
        node.returns_tuple = True
        node.attribute("hidden_size")  # The weights show it too.
        direction = node.choice("direction", "forward", "reverse", "bidirectional")
        given = [name.decode().lower() for name in node.attribute("activations", [])]
        if unknown := set(given) - set(_ACTIVATIONS):
            raise Unsupported(f"has the activation {min(unknown)}")
        count = len(default_activations) * (2 if direction == "bidirectional" else 1)
        names = (given or default_activations * 2)[:count]
        return cls(direction, bool(node.attribute("layout", 0)), names, node.attribute("clip"))

    def fits_torch(self, node: Node, activations: list[str]) -> bool:
        """Return whether the node is what a torch layer with these activations computes."""
        has_extras = self.clip is not None or {_LENGTHS, _PEEPHOLES} & set(node.inputs)
        has_activations = self.activations in (activations, activations * 2)
        is_usual = has_activations and self.direction != "reverse" and not has_extras
        return is_usual and node.has_weights(1, 2, 3)

    def time_first(self, x: Tensor) -> Tensor:
        """Swap the first two axes of an input or a state, if the node has its rows first."""
        return x.transpose(0, 1) if self.is_batch_first else x

    def start(self, given: Tensor | None, x: Tensor, size: int) -> Tensor:
        """Return a `[directions, rows, size]` first state for `[steps, rows, features]` inputs."""
        shape = (2 if self.direction == "bidirectional" else 1, x.shape[1], size)
        if given is None:
            return x.new_zeros(shape)
        # A file with a fixed batch of 1 has a constant state, which then serves every row.
        return self.time_first(given).expand(shape).contiguous()

    def results(self, outputs: Tensor, states: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return `[steps, directions, rows, size]` outputs and the states in the node's layout."""
        outputs = outputs.permute(2, 0, 1, 3) if self.is_batch_first else outputs
        return outputs, *map(self.time_first, states)


def lstm(node: Node) -> Function:
    node.require("input_forget", 0)
    usual = ["sigmoid", "tanh", "tanh"]
    recurrence = _Recurrence.of(node, usual)
    if recurrence.fits_torch(node, usual):
        return _torch_layer(node, recurrence, nn.LSTM, gate_order=[0, 2, 3, 1])
    return node.with_gaps(partial(_run_steps, recurrence, _lstm_step, 2), 8)


def gru(node: Node) -> Function:
    resets_last, usual = bool(node.attribute("linear_before_reset", 0)), ["sigmoid", "tanh"]
    recurrence = _Recurrence.of(node, usual)
    if resets_last and recurrence.fits_torch(node, usual):
        return _torch_layer(node, recurrence, nn.GRU, gate_order=[1, 0, 2])
    return node.with_gaps(partial(_run_steps, recurrence, partial(_gru_step, resets_last), 1), 8)


def rnn(node: Node) -> Function:
    recurrence = _Recurrence.of(node, ["tanh"])
    for name in ("tanh", "relu"):
        if recurrence.fits_torch(node, [name]):
            return _torch_layer(node, recurrence, partial(nn.RNN, nonlinearity=name), [0])
    return node.with_gaps(partial(_run_steps, recurrence, _rnn_step, 1), 8)


def _torch_layer(
    node: Node, recurrence: _Recurrence, kind: Callable[..., nn.RNNBase], gate_order: list[int]
) -> nn.Module:
    """Return the node as a torch layer. `gate_order` has ONNX's number of each of torch's gates."""
    weights = {"weight_ih": node.constant(1), "weight_hh": node.constant(2)}
    if (biases := node.optional_constant(3)) is not None:
        weights["bias_ih"], weights["bias_hh"] = biases.chunk(2, 1)
    size = weights["weight_hh"].shape[2]
    layer = kind(
        weights["weight_ih"].shape[2],
        size,
        bias=biases is not None,
        bidirectional=recurrence.direction == "bidirectional",
        device="meta",
    )
    for name, directions in weights.items():
        for suffix, gates in zip(("_l0", "_l0_reverse"), directions, strict=False):
            ordered = gates.unflatten(0, (-1, size))[gate_order].flatten(0, 1)
            setattr(layer, name + suffix, nn.Parameter(ordered))
    in_position = node.with_gaps(lambda *inputs: inputs, 7)

    def run(layer: nn.RNNBase, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, *_, first_output, first_memory = in_position(*inputs)
        x = recurrence.time_first(x)
        state: Any = recurrence.start(first_output, x, size)
        if isinstance(layer, nn.LSTM):
            state = state, recurrence.start(first_memory, x, size)
        # cuDNN refuses the backward pass of a recurrent layer in eval mode.
        avoids_cudnn = x.is_cuda and torch.is_grad_enabled()
        with torch.backends.cudnn.flags(enabled=False) if avoids_cudnn else nullcontext():
            outputs, state = layer(x, state)
        outputs = outputs.unflatten(2, (-1, size)).transpose(1, 2)
        return recurrence.results(outputs, state if isinstance(state, tuple) else [state])

    return Adapted(layer, run)


def _run_steps(
    recurrence: _Recurrence,
    step: _Step,
    state_count: int,
    x: Tensor,
    input_weights: Tensor,
    state_weights: Tensor,
    biases: Tensor | None,
    lengths: Tensor | None,
    first_output: Tensor | None,
    first_memory: Tensor | None,
    peepholes: Tensor | None,
) -> tuple[Tensor, ...]:
    """Compute any recurrent operator. The arguments from `x` on are the node's inputs."""
    x, (directions, width, size) = recurrence.time_first(x), state_weights.shape
    biases = x.new_zeros(directions, 2 * width) if biases is None else biases
    starts = [recurrence.start(each, x, size) for each in (first_output, first_memory)]
    per_direction = len(recurrence.activations) // directions
    all_outputs, last_states = [], []
    for side in range(directions):
        names = recurrence.activations[side * per_direction :][:per_direction]
        activations = [_ACTIVATIONS[name] for name in names]
        # The clip does not apply to an LSTM's third activation, which reads its memory.
        activations[:2] = [_clipped(each, recurrence.clip) for each in activations[:2]]
        input_bias, state_bias = biases[side].chunk(2)
        own_peepholes = None if peepholes is None else peepholes[side]
        cell = _Cell(state_weights[side], state_bias, own_peepholes, activations)
        # `verify` refuses `einsum`, and must: a runtime adds the terms of a step in other orders.
        gates = torch.einsum("trf,gf->trg", x, input_weights[side]) + input_bias
        is_reversed = side == 1 or recurrence.direction == "reverse"
        state = [start[side] for start in starts[:state_count]]
        outputs, last = _run_direction(partial(step, cell), gates, state, lengths, is_reversed)
        all_outputs.append(outputs)
        last_states.append(last)
    states = [torch.stack(parts) for parts in zip(*last_states, strict=True)]
    return recurrence.results(torch.stack(all_outputs, 1), states)


def _run_direction(
    step: Function, gates: Tensor, state: list[Tensor], lengths: Tensor | None, is_reversed: bool
) -> tuple[Tensor, list[Tensor]]:
    """Return one direction's `[steps, rows, size]` outputs, and its last state."""
    outputs, times = {}, list(enumerate(gates))
    for time, own_gates in reversed(times) if is_reversed else times:
        new_state = step(own_gates, state)
        if lengths is None:
            state, outputs[time] = new_state, new_state[0]
        else:  # A row keeps its state beyond its length, and its outputs are zero there.
            is_active = (time < lengths)[:, None]
            state = [new.where(is_active, old) for new, old in zip(new_state, state, strict=True)]
            outputs[time] = new_state[0].where(is_active, 0)
    if lengths is not None:  # onnxruntime gives zeros for an empty row, and not its first state.
        state = [part.where(lengths[:, None] > 0, 0) for part in state]
    return torch.stack([outputs[time] for time in sorted(outputs)]), state


def _clipped(activation: Function, limit: float | None) -> Function:
    return activation if limit is None else lambda x: activation(x.clamp(-limit, limit))


def _lstm_step(cell: _Cell, gates: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
    (output, memory), (gate, squash_input, squash_memory) = state, cell.activations
    gates = gates + nn.functional.linear(output, cell.weight, cell.bias)
    write, read, keep, candidate = gates.chunk(4, 1)
    if cell.peepholes is not None:
        to_write, to_read, to_keep = cell.peepholes.chunk(3)
        write, keep = write + to_write * memory, keep + to_keep * memory
    memory = gate(keep) * memory + gate(write) * squash_input(candidate)
    if cell.peepholes is not None:
        read = read + to_read * memory
    return gate(read) * squash_memory(memory), memory


def _gru_step(
    resets_last: bool, cell: _Cell, gates: Tensor, state: Sequence[Tensor]
) -> Sequence[Tensor]:
    (output,), (gate, squash) = state, cell.activations
    split = 2 * output.shape[1]
    recurrent = nn.functional.linear(output, cell.weight[:split], cell.bias[:split])
    keep, reset = gate(gates[:, :split] + recurrent).chunk(2, 1)
    project = partial(nn.functional.linear, weight=cell.weight[split:], bias=cell.bias[split:])
    remembered = reset * project(output) if resets_last else project(reset * output)
    return [torch.lerp(squash(gates[:, split:] + remembered), output, keep)]


def _rnn_step(cell: _Cell, gates: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
    return [cell.activations[0](gates + nn.functional.linear(state[0], cell.weight, cell.bias))]
