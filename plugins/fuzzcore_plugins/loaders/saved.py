"""Loaders for the files that torch saves, and advice for model files that cannot be run.

A program from `torch.export` becomes a module that takes batches of any size.
"""

import copy
import logging
import warnings
import zipfile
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

_BLACK_BOX = "wrap it in a function from a NumPy batch to scores, and pass FILE.py:FUNCTION"
# Each refusal is a cause and a hint.
_KERAS = (
    "is a Keras or TensorFlow model",
    f'Export it to ONNX, with model.export("net.onnx", format="onnx") or tf2onnx. Or {_BLACK_BOX}.',
)
_PICKLE = (
    "is a pickle, which is never loaded, as that runs code",
    f"Load it yourself, {_BLACK_BOX}.",
)
_WEIGHTS = (
    "holds weights, such as a state dict or a checkpoint, and not a network that can run",
    "Name the code that builds the network, and load them into it: FILE.py:NAME --weights {path}. "
    "If it is a whole pickled module, load it in that function.",
)
_REFUSALS = {
    **dict.fromkeys((".h5", ".hdf5", ".keras", ".pb", ".tflite"), _KERAS),
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), _PICKLE),
    **dict.fromkeys((".safetensors", ".ckpt", ".bin", ".tar"), _WEIGHTS),
}


def _refusal(path: Path, cause: str, hint: str) -> fuzzcore.InputError:
    return fuzzcore.InputError(f"{path} {cause}.", hint.replace("{path}", str(path)))


class TorchFile(fuzzcore.Loader):
    """Loads a file from `torch.export.save` or `torch.jit.save`. Either may run code."""

    form = "FILE.pt2, or FILE.pt with TorchScript"

    def accepts(self, source: str) -> bool:
        return source.lower().endswith((".pt2", ".pt", ".pth", ".ts", ".jit", ".torchscript"))

    def load(self, source: str) -> fuzzcore.Model:
        path, names = fuzzcore.existing_file(source, "model file"), []
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                names = [name.rpartition("/")[2] for name in archive.namelist()]
        if "archive_format" in names or "serialized_exported_program.json" in names:
            return _load_exported(path)
        if "constants.pkl" in names:
            with warnings.catch_warnings(action="ignore"):  # torch warns that it is deprecated.
                return fuzzcore.Model(torch.jit.load(path, map_location="cpu"), file=path)
        with path.open("rb") as file:
            if "data.pkl" in names or file.read(1) == b"\x80":  # A pickle starts with this byte.
                raise _refusal(path, *_WEIGHTS)
        raise _refusal(path, "is cut short, or is no file of torch's", "Save or download it again.")


class OtherFile(fuzzcore.Loader):
    """Refuses Keras files, pickles and bare weights, and says what to do instead."""

    form = ""

    def accepts(self, source: str) -> bool:
        return Path(source).suffix.lower() in _REFUSALS or Path(source, "saved_model.pb").is_file()

    def load(self, source: str) -> fuzzcore.Model:
        if Path(source).is_dir():
            raise _refusal(Path(source), *_KERAS)
        path = fuzzcore.existing_file(source, "model file")
        raise _refusal(path, *_REFUSALS[path.suffix.lower()])


class Exported(nn.Module):
    """An exported program as a module.

    Give `rows` if the program takes only batches of that size. Each batch is then split up and
    padded to that size, and the result is a tuple of `[batch, values]` tensors.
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


def _load_exported(path: Path) -> fuzzcore.Model:
    """Load a .pt2 file as a model that takes batches of any size.

    A graph with a fixed batch size is rewritten, if a test shows that its rows stay independent.
    Otherwise the original graph runs on padded batches of that size, which is slow.
    """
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
    module = Exported(_on_any_device(_with_free_batch(graph, batch)))
    if batch and not rows_are_independent(lambda x: module(x.to(example.dtype)), batch, shape):
        logging.getLogger("fuzzcore").info(
            f"{path.name} works only on batches of {batch}, which is slow, and hides its layers.\n"
            "Export it in eval mode, with dynamic_shapes for the batch."
        )
        module = Exported(_on_any_device(program.module()), batch)
    return fuzzcore.Model(module, tuple(shape), path)


def _on_any_device(module: fx.GraphModule) -> nn.Module:
    """Make a graph create its tensors on its input's device, and return it on the CPU.

    An exported graph names the device on which it was exported.
    """
    graph = module.graph
    (inputs,) = graph.find_nodes(op="placeholder")
    with graph.inserting_after(inputs):
        device = graph.call_function(getattr, (inputs, "device"))

    def replaced(argument: Any) -> Any:
        return device if isinstance(argument, torch.device) else argument

    for node in graph.nodes:
        node.args = tuple(map(replaced, node.args))
        node.kwargs = {name: replaced(value) for name, value in node.kwargs.items()}
    if not device.users:
        graph.erase_node(device)
    module.recompile()
    # Constants become buffers, since only those move with the weights.
    for layer in module.modules():
        for name, value in list(vars(layer).items()):
            if isinstance(value, Tensor):
                delattr(layer, name)
                layer.register_buffer(name, value, persistent=False)
    return module.cpu()


def _with_free_batch(module: fx.GraphModule, batch: int | None) -> fx.GraphModule:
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
