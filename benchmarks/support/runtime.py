"""A second opinion on a model's answers, from onnxruntime."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def onnx_classifier(model: Path) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """Return a function from a batch of inputs to the classes that onnxruntime gives them."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    name = session.get_inputs()[0].name
    return lambda inputs: session.run(None, {name: inputs.astype(np.float32)})[0].argmax(1)
