"""Loaders for the files that torch saves, and advice for model files that cannot be run."""

import warnings
import zipfile
from pathlib import Path

import torch

import fuzzcore
from fuzzcore_plugins.loaders.exported import load_exported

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
            return load_exported(path)
        if "constants.pkl" in names:
            with warnings.catch_warnings(action="ignore"):  # torch warns that it is deprecated.
                return fuzzcore.Model(torch.jit.load(path, map_location="cpu"), file=path)
        with path.open("rb") as file:
            if "data.pkl" in names or file.read(1) == b"\x80":  # A pickle starts with it.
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
