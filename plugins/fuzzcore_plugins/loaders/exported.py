"""Loading a program from `torch.export` as a module that takes batches of any size."""

import copy
import logging
import warnings
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

import fuzzcore
from fuzzcore_plugins.loaders.batches import (
    FreeReshape,
    cat_with_constants,
    rows_are_independent,
    tensors_in,
)

_RESHAPES = ("view", "reshape", "_unsafe_view", "unflatten")


class Exported(nn.Module):
    """An exported program as a module.

    If the program takes only batches of `rows`, each batch is split up and padded to that size.
    """

    def __init__(self, program: nn.Module, rows: int | None = None) -> None:
        super().__init__()
        self.program, self.rows = program, rows

    def train(self, mode: bool = True) -> Self:
        """Do nothing. The mode is fixed in the program, which raises if it is asked to switch."""
        return self

    def forward(self, inputs: Tensor) -> Any:
        if self.rows is None:
            return self.program(inputs)
        parts = []
        for part in inputs.split(self.rows):
            filled = part[torch.arange(self.rows, device=part.device) % len(part)].contiguous()
            outputs = tensors_in(self.program(filled))
            parts.append([output.reshape(self.rows, -1)[: len(part)] for output in outputs])
        return tuple(torch.cat(outputs) for outputs in zip(*parts, strict=True))


def load_exported(path: Path) -> fuzzcore.Model:
    """Load a .pt2 file, and free it from a fixed batch size if that keeps its outputs."""
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        program = torch.export.load(file)
    names = program.graph_signature.user_inputs
    if len(names) != 1:
        raise fuzzcore.InputError(
            f"{path} takes {len(names)} inputs.", "Export it with the batch as its only input."
        )
    example = next(node for node in program.graph.nodes if node.name == names[0]).meta["val"]
    batch, *shape = [size if isinstance(size, int) else None for size in example.shape]
    graph: Any = program.module(check_guards=False)
    module = Exported(_with_free_batch(graph, batch))
    if batch and not rows_are_independent(lambda x: module(x.to(example.dtype)), batch, shape):
        logging.getLogger("fuzzcore").info(
            f"{path.name} works only on batches of {batch}, which is slow, and hides its layers.\n"
            "Export it in eval mode, with dynamic_shapes for the batch."
        )
        module = Exported(program.module(), batch)
    return fuzzcore.Model(module, tuple(shape), path)


def _with_free_batch(module: fx.GraphModule, batch: int | None) -> nn.Module:
    """Return a copy of the graph that does not check its input, and takes any number of rows.

    `batch` is the batch size that the graph was exported for, or None if that is dynamic.
    """
    with warnings.catch_warnings(action="ignore"):  # torch warns about its own deprecated classes.
        graph = copy.deepcopy(module.graph)
    freed = fx.GraphModule(module, graph)
    for node in list(graph.nodes):
        name = getattr(node.target, "__name__", "").partition(".")[0]
        if node.op != "call_function":
            continue
        if name in ("view", "_unsafe_view") and not batch:  # `view` fails on channels-last.
            node.target = torch.reshape
        elif name == "_assert_tensor_metadata":
            graph.erase_node(node)
        elif name == "cat" and batch:
            node.target = cat_with_constants
        elif name in _RESHAPES and batch:
            freed.add_module(f"{node.name}_", FreeReshape(node.meta["val"].shape, batch))
            node.op, node.target, node.args = "call_module", f"{node.name}_", node.args[:1]
    freed.recompile()
    return freed
