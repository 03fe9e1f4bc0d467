"""Draws random forms of ONNX operators, to compare the converter with onnxruntime.

Each function in `FORMS` takes a `Draw`, and returns a model of one node and its inputs.
"""

import random

import numpy as np

from fuzzcore_plugins.loaders.onnx.operators import OPERATORS
from support_onnx_nodes import one_node

FORMS = {}


def form(function):
    FORMS[function.__name__] = function
    return function


class Draw(random.Random):
    """A seeded source of attributes and tensors."""

    def one_of(self, *values):
        return self.choice(values)

    def flag(self):
        return self.randint(0, 1)

    def sizes(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def axis(self, rank):
        return self.randrange(-rank, rank)

    def axes(self, rank, count):
        return [axis - rank * self.flag() for axis in self.sample(range(rank), count)]

    def floats(self, *shape):
        return np.random.default_rng(self.getrandbits(32)).normal(size=shape).astype(np.float32)

    def whole(self, shape, low, high, dtype=np.int64):
        values = np.random.default_rng(self.getrandbits(32)).integers(low, high + 1, shape)
        return values.astype(dtype)

    def maybe(self, value):
        return self.one_of(value, None)

    def window(self, kernel, has_dilations=True):
        """Return the strides, dilations and padding of a window."""
        rank, attributes = len(kernel), {"strides": self.sizes(len(kernel), 1, 3)}
        if self.random() < 0.3:  # onnxruntime has no dilations with this padding.
            return attributes | {"auto_pad": self.one_of("SAME_UPPER", "SAME_LOWER", "VALID")}
        starts, ends = ([self.randrange(size) for size in kernel] for _ in range(2))
        dilations = self.maybe(self.sizes(rank, 1, 2)) if has_dilations else None
        return attributes | {"pads": starts + self.one_of(starts, ends), "dilations": dilations}


def _pool(draw, kind, opset, has_dilations, **attributes):
    kernel = draw.sizes(draw.randint(1, 3), 1, 3)
    attributes |= draw.window(kernel, has_dilations)
    if "auto_pad" in attributes:  # With larger strides, onnxruntime pads by less than nothing.
        attributes["strides"] = list(map(min, kernel, attributes["strides"]))
    if opset >= 10:
        attributes["ceil_mode"] = draw.flag()
    x = draw.floats(2, 2, *draw.sizes(len(kernel), 5, 8))
    return one_node(kind, [x], opset, kernel_shape=kernel, **attributes)


@form
def max_pool(draw):
    opset = draw.one_of(7, 10, 12, 22)
    return _pool(draw, "MaxPool", opset, opset >= 10)


@form
def average_pool(draw):
    opset = draw.one_of(7, 10, 11, 19, 22)
    return _pool(draw, "AveragePool", opset, opset >= 19, count_include_pad=draw.flag())


@form
def conv(draw):
    kernel, groups = draw.sizes(draw.randint(1, 3), 1, 3), draw.randint(1, 2)
    x, weight = draw.floats(2, 4, *draw.sizes(len(kernel), 5, 7)), draw.floats(6, 4, *kernel)
    inputs = [x, weight[:, : 4 // groups], draw.maybe(draw.floats(6))]
    return one_node("Conv", inputs, draw.one_of(7, 22), group=groups, **draw.window(kernel))


@form
def conv_transpose(draw):
    kernel, groups = draw.sizes(draw.randint(1, 3), 1, 3), draw.randint(1, 2)
    sizes, window = draw.sizes(len(kernel), 3, 5), draw.window(kernel)
    window["output_padding"] = draw.maybe([draw.randrange(step) for step in window["strides"]])
    if draw.random() < 0.3:
        pairs = zip(sizes, window["strides"], strict=True)
        window["output_shape"] = [size * step - draw.flag() for size, step in pairs]
    weights = draw.floats(4, 3, *kernel), draw.maybe(draw.floats(3 * groups))
    inputs = [draw.floats(2, 4, *sizes), *weights]
    return one_node("ConvTranspose", inputs, draw.one_of(11, 22), group=groups, **window)


@form
def gemm(draw):
    a, b, flips = draw.floats(3, 4), draw.floats(4, 5), [draw.flag(), draw.flag()]
    c = draw.floats(*draw.one_of((), (1,), (5,), (1, 5), (3, 1), (3, 5), (1, 1)))
    inputs = [a.T.copy() if flips[0] else a, b.T.copy() if flips[1] else b, draw.maybe(c)]
    alpha, beta = (draw.one_of(None, 0.0, 0.3, -2.0) for _ in range(2))
    return one_node("Gemm", inputs, 13, alpha=alpha, beta=beta, transA=flips[0], transB=flips[1])


@form
def resize(draw):
    opset, mode = draw.one_of(11, 13, 19), draw.one_of("nearest", "linear", "cubic")
    grids = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    if opset == 11:
        grids.append("tf_half_pixel_for_nn")
    if opset == 19 and mode != "nearest":  # Its places on a pixel's edge may round either way.
        grids.append("half_pixel_symmetric")
    attributes = {"mode": mode, "coordinate_transformation_mode": draw.choice(grids)}
    if mode == "nearest":
        attributes["nearest_mode"] = draw.one_of(None, "round_prefer_ceil", "floor", "ceil")
    elif opset == 19:
        attributes["antialias"] = draw.flag()
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": draw.maybe(-0.5), "exclude_outside": draw.flag()}
    rank = 2 if mode == "cubic" else draw.one_of(2, 2, 1, 3)
    x, empty = draw.floats(2, 2, *draw.sizes(rank, 4, 10)), np.float32([])
    scales = [draw.one_of(0.3, 0.5, 0.7, 1, 1.05, 1.5, 2, 3) for _ in range(rank)]
    by_sizes = [empty if opset == 11 else None, np.int64([2, 2, *draw.sizes(rank, 1, 14)])]
    inputs = [x, empty, *draw.one_of([np.float32([1, 1, *scales])], by_sizes)]
    return one_node("Resize", inputs, opset, **attributes)


@form
def old_resize(draw):
    kind, opset = draw.one_of(("Upsample", 7), ("Upsample", 9), ("Resize", 10))
    choices = [1.0, 1.5, 2.0, 3.0, 3.3] + [0.3, 0.5, 0.7] * (kind == "Resize")
    scales = [1.0, 1.0, draw.choice(choices), draw.choice(choices)]
    x, mode = draw.floats(2, 2, *draw.sizes(2, 4, 10)), draw.one_of("nearest", "linear")
    if opset == 7:
        return one_node(kind, [x], opset, mode=mode, scales=scales)
    return one_node(kind, [x, np.float32(scales)], opset, mode=mode)


@form
def grid_sample(draw):
    opset = draw.one_of(16, 20)
    rank = 2 if opset == 16 else draw.randint(2, 3)
    modes = ["bilinear", "bicubic"] if opset == 16 else ["linear", "cubic"][: 4 - rank]
    return one_node(
        "GridSample",
        [draw.floats(2, 2, *draw.sizes(rank, 2, 5)), draw.floats(2, *[3] * rank, rank)],
        opset,
        mode=draw.one_of("nearest", *modes),
        padding_mode=draw.one_of("zeros", "border", "reflection"),
        align_corners=draw.flag(),
    )


@form
def pad(draw):
    rank, mode = draw.randint(1, 4), draw.one_of("constant", "reflect", "edge", "wrap")
    x, count = draw.floats(*draw.sizes(rank, 5, 6)), draw.randint(1, rank)
    axes = draw.maybe(np.int64(draw.axes(rank, count)))
    pads = np.int64(draw.sizes(2 * (rank if axes is None else count), draw.one_of(0, -1), 2))
    return one_node("Pad", [x, pads, draw.maybe(draw.floats()), axes], 19, mode=mode)


@form
def slices(draw):
    ends = [draw.one_of(draw.randint(-7, 7), -(2**63), 2**40) for _ in range(2)]
    steps = [draw.one_of(1, 2, -1, -3, 2**40) for _ in range(2)]
    settings = map(np.int64, (draw.sizes(2, -7, 7), ends, draw.axes(3, 2), steps))
    return one_node("Slice", [draw.floats(4, 5, 3), *settings], 13)


@form
def softmax(draw):
    kind, opset = draw.one_of("Softmax", "LogSoftmax"), draw.one_of(7, 11, 13)
    return one_node(kind, [draw.floats(2, 3, 4)], opset, axis=draw.maybe(draw.axis(3)))


@form
def reduction(draw):
    name = draw.choice([kind.removeprefix("Reduce") for kind in OPERATORS if "Reduce" in kind])
    x, attributes = draw.floats(2, 3, 4), {"keepdims": draw.maybe(0)}
    if "Log" in name:
        x = abs(x)
    elif draw.flag():
        x = draw.whole(x.shape, -2, 2, draw.one_of(np.int32, np.int64))
    axes = draw.axes(3, draw.randint(0, 3))
    if draw.flag():
        return one_node(f"Reduce{name}", [x], 11, axes=axes or None, **attributes)
    attributes["noop_with_empty_axes"] = draw.flag()
    return one_node(f"Reduce{name}", [x, draw.maybe(np.int64(axes))], 18, **attributes)


@form
def ties(draw):
    x, axis = draw.whole((4, 20, 5), 0, 2, np.float32), draw.axis(3)
    if draw.flag():
        kind, flags = draw.one_of("ArgMax", "ArgMin"), {"select_last_index": draw.flag()}
        return one_node(kind, [x], 13, axis=axis, keepdims=draw.flag(), **flags)
    count = np.int64([draw.randint(1, 4)])
    if draw.flag():
        return one_node("TopK", [x], 9, outputs=2, axis=axis, k=count.item())
    return one_node("TopK", [x, count], 11, outputs=2, axis=axis, largest=draw.flag())


@form
def whole_numbers(draw):
    kind = draw.one_of("Div", "Mod", "Pow", "Max", "Min", "Mul", "Sub", "Less", "MatMul")
    dtype = draw.one_of(np.int32, np.int64, np.uint8, np.uint32)
    low = -9 if np.dtype(dtype).kind == "i" else 0
    x, y = draw.whole((4, 4), low, 9, dtype), draw.whole((4, 4), low, 9, dtype)
    y = abs(y) if kind == "Pow" else np.where(y == 0, dtype(1), y)
    return one_node(kind, [x, y], 15, fmod=draw.flag() if kind == "Mod" else None)


@form
def not_finite(draw):
    x = np.float32([np.nan, np.inf, -np.inf, 0, 1, -2])
    if draw.flag():
        kind = draw.one_of("Add", "Div", "Equal", "LessOrEqual", "Max", "Min", "Mul", "Pow")
        return one_node(kind, [x[:, None], x], 22)
    kinds = "Abs Ceil Elu Erf Exp IsInf IsNaN LeakyRelu Log Relu Round Selu Softplus Sqrt"
    return one_node(draw.choice(kinds.split()), [x], 22)


@form
def layer_norm(draw):
    x, axis = draw.floats(2, 3, 3, 4), draw.axis(4)

    def weight():
        shape = x.shape[axis:]
        return draw.floats(*[draw.one_of(n, n, 1) for n in shape[draw.randrange(len(shape)) :]])

    if draw.random() < 0.3:
        return one_node("RMSNormalization", [x, weight()], 23, axis=axis)
    return one_node("LayerNormalization", [x, weight(), draw.maybe(weight())], 17, axis=axis)


@form
def channel_norm(draw):
    x, weights = draw.floats(2, 6, *draw.sizes(draw.randint(1, 3), 2, 3)), abs(draw.floats(4, 6))
    return draw.one_of(
        one_node("BatchNormalization", [x, *weights], draw.one_of(7, 9, 15), epsilon=0.1),
        one_node("InstanceNormalization", [x, *weights[:2]], epsilon=0.1),
        one_node("GroupNormalization", [x, *weights[:2]], 21, num_groups=draw.randint(1, 3)),
        one_node("GroupNormalization", [x, *weights[:2, :3]], 18, num_groups=3),
        one_node("LpNormalization", [x], axis=draw.axis(3), p=draw.randint(1, 2)),
    )


@form
def recurrent(draw):
    kind, gates = draw.one_of(("LSTM", 4), ("GRU", 3), ("RNN", 1))
    direction = draw.one_of("forward", "reverse", "bidirectional")
    sides, attributes = 1 + (direction == "bidirectional"), {"direction": direction}
    weights = [draw.floats(sides, 3 * gates, size) for size in (4, 3)]
    states = [draw.maybe(draw.floats(sides, 2, 3)) for _ in range(1 + (kind == "LSTM"))]
    inputs = [draw.floats(5, 2, 4), *weights, draw.maybe(draw.floats(sides, 6 * gates)), None]
    inputs += states
    if kind == "GRU":
        attributes["linear_before_reset"] = draw.flag()
    if draw.flag():
        inputs[4] = draw.maybe(draw.whole(2, 0, 5, np.int32))
        inputs += [draw.maybe(draw.floats(sides, 9))] * (kind == "LSTM")
        names = [draw.one_of("Relu", "Tanh", "Sigmoid") for _ in range(max(1, gates - 1) * sides)]
        attributes |= {"clip": draw.maybe(0.7), "activations": draw.maybe(names)}
    return one_node(kind, inputs, draw.one_of(7, 22), 1 + len(states), hidden_size=3, **attributes)


@form
def attention(draw):
    heads, attributes = draw.one_of(1, 2, 4), {"is_causal": draw.flag()}
    inputs = [draw.floats(2, 4, 3, 6), draw.floats(2, heads, 5, 6), draw.floats(2, heads, 5, 2)]
    if draw.flag():
        inputs = [x.swapaxes(1, 2).reshape(2, x.shape[2], -1) for x in inputs]
        attributes |= {"q_num_heads": 4, "kv_num_heads": heads}
    mask = draw.floats(*draw.one_of((), (2, 1), (2, 4)), 3, 5)
    inputs.append(draw.one_of(None, mask, mask > 0))
    attributes |= {"scale": draw.maybe(0.3), "softcap": draw.maybe(1.5)}
    return one_node("Attention", inputs, 23, **attributes)


@form
def indices(draw):
    x, axis, shared = draw.floats(3, 4, 5), draw.axis(3), draw.flag()
    places = draw.whole((3, 2, 2), -3, 2)
    reduction = draw.one_of("add", "mul", "max", "min")
    return draw.one_of(
        one_node("Gather", [x, draw.one_of(places, np.int32(-1))], axis=axis),
        one_node("GatherElements", [x, places], axis=axis),
        one_node("GatherND", [x, places], batch_dims=shared),
        one_node("ScatterND", [x, places, draw.floats(3, 2, 5)], reduction=reduction),
        one_node("ScatterElements", [x, places, x[:, :2, :2]], axis=axis, reduction=reduction),
        one_node("CumSum", [x, np.int64(axis)], exclusive=draw.flag(), reverse=draw.flag()),
        one_node("Trilu", [x, draw.maybe(np.int64(axis))], upper=draw.flag()),
    )


@form
def rearrangement(draw):
    x, axis = draw.floats(2, 8, 4, 6), draw.axis(4)
    return draw.one_of(
        one_node("DepthToSpace", [x], blocksize=2, mode=draw.one_of("DCR", "CRD")),
        one_node("SpaceToDepth", [x], blocksize=2),
        one_node("Flatten", [x], axis=draw.randint(-4, 4)),
        one_node("Split", [x], 18, outputs=3, axis=1, num_outputs=3),
        one_node("Split", [x], 11, outputs=2, axis=axis),
        one_node("Unsqueeze", [x, np.int64(draw.axes(6, 2))]),
        one_node("Expand", [x[:, :1], np.int64(draw.one_of([1], [3, 1, 1], [2, 1, 5, 4, 1]))]),
        one_node("Clip", [x, draw.maybe(draw.floats()), draw.maybe(draw.floats())]),
    )
