"""The geometry of the sliding window of a convolution or a pool."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fuzzcore_plugins.loaders.onnx.node import Node, Unsupported


def torch_pads(pads: Sequence[int]) -> list[int]:
    """Reorder ONNX's pads for torch.

    ONNX lists all starts and then all ends. torch lists pairs, beginning with the last dimension.
    """
    half = len(pads) // 2
    return [pads[axis + side] for axis in reversed(range(half)) for side in (0, half)]


def window_attributes(node: Node) -> dict[str, Any]:
    """Take the attributes of a node's window, except the kernel's size."""
    attributes = {name: node.attribute(name) for name in ("strides", "dilations", "pads")}
    if min(attributes["pads"] or [0]) < 0:
        raise Unsupported("has negative pads")
    auto_pad = node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")
    return attributes | {"auto_pad": auto_pad}


@dataclass(frozen=True)
class Window:
    """A sliding window. Its sizes are given for each axis after the channels."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    #: The padding at the start of each axis, and then that at the end of each.
    pads: tuple[int, ...]
    auto_pad: str

    @classmethod
    def of(cls, attributes: Mapping[str, Any], kernel: Sequence[int]) -> "Window":
        """Return the window that has this kernel, and the attributes from `window_attributes`."""
        rank = len(kernel)
        if not 1 <= rank <= 3:
            raise Unsupported(f"has a window of {rank} dimensions")
        return cls(
            tuple(kernel),
            tuple(attributes["strides"] or [1] * rank),
            tuple(attributes["dilations"] or [1] * rank),
            tuple(attributes["pads"] or [0] * 2 * rank),
            attributes["auto_pad"],
        )

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def spans(self) -> list[int]:
        """The distance that the dilated kernel covers along each axis."""
        pairs = zip(self.kernel, self.dilations, strict=True)
        return [(size - 1) * step + 1 for size, step in pairs]

    @property
    def is_same(self) -> bool:
        """Whether the padding follows from the input's size, and not from `pads`."""
        return self.auto_pad.startswith("SAME")

    @property
    def is_upper(self) -> bool:
        """Whether the larger half of an odd padding goes at the end."""
        return self.auto_pad == "SAME_UPPER"

    @property
    def is_even(self) -> bool:
        """Whether the padding is fixed and the same on both sides, as in torch's layers."""
        return not self.is_same and self.pads[: self.rank] == self.pads[self.rank :]

    def arguments(self, with_padding: bool) -> dict[str, Any]:
        """Return the arguments that give a torch layer this window, with or without its padding."""
        geometry = {"kernel_size": self.kernel, "stride": self.strides, "dilation": self.dilations}
        return geometry | {"padding": self.pads[: self.rank]} if with_padding else geometry

    def pads_for(self, sizes: Sequence[int]) -> list[int]:
        """Return the padding of an input of these sizes, in the order of `pads`."""
        if not self.is_same:
            return list(self.pads)
        totals = [
            max(0, (size - 1) // stride * stride + span - size)
            for size, span, stride in zip(sizes, self.spans, self.strides, strict=True)
        ]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        return less + more if self.is_upper else more + less
