"""How far an ONNX file may expand. The limits grow with the file, so real models stay far below."""

from dataclasses import dataclass
from pathlib import Path

import fuzzcore

_MIB = 2**20
#: Any file may use this much memory.
_FREE_BYTES = 256 * _MIB
#: Weights of 4 bits take 8 times their size as floats, and a graph may copy them a few times.
_PER_FILE_BYTE = 32
#: The tensors of a wide network at full resolution take some hundreds of times the input's size.
_PER_INPUT_BYTE, _MOST_FOR_INPUT = 1024, 16 * 1024 * _MIB
_FREE_NODES, _PER_STORED_NODE = 20_000, 20
#: Any node may take this many operations. A real one uses each weight about once for each pixel.
_FREE_OPERATIONS = 2**32
_HINT = "No trained model expands so far. Check where the file came from, or export it again."


@dataclass(frozen=True)
class Limits:
    """The limits of one file. Each check raises an `InputError` that states the limit."""

    path: Path
    #: The size of the file and of its external weights.
    file_bytes: int

    @property
    def _most_bytes(self) -> int:
        return _FREE_BYTES + _PER_FILE_BYTE * self.file_bytes

    def check_nodes(self, nodes: int, stored: int) -> None:
        """Check the number of nodes that inlining makes of the file's `stored` nodes."""
        if nodes > (limit := _FREE_NODES + _PER_STORED_NODE * stored):
            raise fuzzcore.InputError(
                f"{self.path} has functions that expand to {nodes:,} nodes, "
                f"and the limit for a file of its size is {limit:,}.",
                _HINT,
            )

    def check_input(self, size: int) -> None:
        """Check the bytes of one batch of the input, as the file declares it."""
        if size > (limit := self._most_bytes):
            raise fuzzcore.InputError(
                f"one batch of the input of {self.path} takes {_text(size)}, "
                f"and the limit for a file of its size is {_text(limit)}.",
                "Export it with a smaller batch, or with free sizes.",
            )

    def check_constants(self, size: int, step: str) -> None:
        """Check the bytes of all stored and computed constants, after a step that adds to them."""
        if size > (limit := self._most_bytes):
            raise fuzzcore.InputError(
                f"{self.path} expands too far: {step} brings its constants to {_text(size)}, "
                f"and the limit for a file of its size is {_text(limit)}.",
                _HINT,
            )

    def check_memory(self, size: int, input_bytes: int, step: str) -> None:
        """Check the bytes of all tensors that exist at one step of a run."""
        for_input = min(_PER_INPUT_BYTE * input_bytes, _MOST_FOR_INPUT)
        if size > (limit := self._most_bytes + for_input):
            raise fuzzcore.InputError(
                f"{self.path} expands too far: {step} needs {_text(size)} while it runs, "
                f"and the limit for a file and an input of their sizes is {_text(limit)}.",
                _HINT,
            )

    def check_work(self, operations: int, input_bytes: int, step: str) -> None:
        """Check the number of operations that one step takes for one batch."""
        if operations > (limit := _FREE_OPERATIONS + self.file_bytes * input_bytes):
            raise fuzzcore.InputError(
                f"{self.path} expands too far: {step} takes {operations:,} operations, "
                f"and the limit for a file and an input of their sizes is {limit:,}.",
                _HINT,
            )


def _text(size: int) -> str:
    return (
        f"{size // _MIB:,} MiB" if size < 2**70 else f"over 10^{len(f'{size:b}') * 3 // 10} bytes"
    )
