"""An ONNX file run by onnxruntime, and so without gradients and without layers."""

import hashlib
import os
from typing import Any

import onnx
import torch
from torch import Tensor, nn


class Runtime(nn.Module):
    def __init__(self, proto: onnx.ModelProto) -> None:
        """Raises ImportError without onnxruntime."""
        super().__init__()
        self._graph = proto.SerializeToString(deterministic=True)
        self._open()
        self._input = self._session.get_inputs()[0]
        #: The rows of one call, where the file fixes them, or where they bear on each other.
        self.rows: int | None = None
        # There are no weights to see, so this is how a corpus knows the model again.
        digest = hashlib.sha256(self._graph).digest()
        self.register_buffer("digest", torch.tensor(list(digest), dtype=torch.uint8, device="cpu"))

    def _open(self) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read on import
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # its errors are raised as well
        # Its idle threads would spin, and take the cores from torch's.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.intra_op_num_threads = self._threads = torch.get_num_threads()
        providers = ["CPUExecutionProvider"]
        self._session: Any = onnxruntime.InferenceSession(self._graph, options, providers)

    def forward(self, inputs: Tensor) -> Tensor:
        if self._threads != torch.get_num_threads():  # --threads applies after loading
            self._open()
        dtype = {"tensor(float16)": torch.float16, "tensor(double)": torch.float64}
        host = inputs.detach().to("cpu", dtype.get(self._input.type, torch.float32)).contiguous()
        parts = [self._run(part) for part in host.split(self.rows or len(host))]
        return torch.cat(parts).to(inputs.device)

    def _run(self, part: Tensor) -> Tensor:
        filled = part[torch.arange(self.rows or len(part), device="cpu") % len(part)]
        (scores,) = self._session.run(None, {self._input.name: filled.numpy()})
        return torch.from_numpy(scores).reshape(len(filled), -1)[: len(part)]
