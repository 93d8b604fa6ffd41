"""Random layers. Each function in `LAYERS` fills a `Trial`."""

import math

# Tails on either side of every vector width, and enough channels to fill a register tile.
CHANNELS = (1, 2, 3, 5, 7, 8, 12, 16, 17, 24, 31, 32, 33, 48, 64, 67, 96, 130)
_ACTIVATIONS = (None, "relu", "relu6", "relu_n1_to_1", (-0.5, 1.25))
_UNARY = ("relu", "relu6", "sigmoid", "tanh", "silu", "hard_swish", "hard_sigmoid", "gelu", "absolute", "elu")
_BINARY = ("add", "subtract", "multiply", "minimum", "maximum")


def random_image(trial, axes=2, channels=None, smallest=1):
    largest = {1: 70, 2: trial.random.choice([6, 15, 15, 30, 30, 70]), 3: 7}[axes]
    extent = [trial.random.randint(smallest, max(largest, smallest)) for _ in range(axes)]
    return trial.image(
        extent, channels or trial.random.choice(CHANNELS[: 13 if math.prod(extent) > 900 else None])
    )


def random_tensor(trial, rank=None):
    rank = rank or trial.random.randint(1, 5)
    shape = [trial.random.randint(1, 6) for _ in range(rank - 1)] + [trial.random.choice(CHANNELS[:16])]
    return trial.input(shape, [axis for axis in range(rank) if trial.chance(0.4)])


def any_axis(trial, rank):
    return trial.random.randrange(rank) - rank * trial.chance(0.5)


def _window(trial, x, sizes=(3, 3, 5, 1, 2, 7), is_pool=False):
    """A window's size and its options. Half are the square, dense forms that kernels are tuned for."""
    random, extent = trial.random, trial.extent(x)
    if trial.chance(0.5):
        size = [random.choice(sizes) for _ in extent]
        stride, dilation = ([random.choice([1, 1, 2, 3]) for _ in extent] for _ in range(2))
    else:
        size, stride, dilation = (
            [value] * len(extent) for value in (random.choice(sizes[:3]), random.choice([1, 1, 2]), 1)
        )
    if is_pool:
        # Each window must hold a pixel.
        dilation = [step if step <= length else 1 for step, length in zip(dilation, extent)]
    spans = [(taps - 1) * step + 1 for taps, step in zip(size, dilation)]
    widths = [[random.randint(0, taps - is_pool) for _ in range(2)] for taps in size]
    centred = [[span // 2, (span - 1) // 2] for span in spans]
    padding = random.choice(["same", "valid", widths, centred])
    room = [
        length + (0 if isinstance(padding, str) else sum(padding[axis])) for axis, length in enumerate(extent)
    ]
    if any(length < span for length, span in zip(room, spans)):
        padding = "same"
    return size, {"stride": stride, "dilation": dilation, "padding": padding}


def _weight_layout(trial):
    layout = trial.random.choice(["NHWC", "NCHW"])
    return layout, {} if layout == trial.layout else {"weight_layout": layout}


def depthwise(trial, x, size=None, multiplier=None, **options):
    if size is None:
        size, options = _window(trial, x)
    channels = trial.channels(x) * (multiplier or trial.random.choice([1, 1, 1, 1, 2, 3, 8]))
    layout, extra = _weight_layout(trial)
    shape, axis = ((1, *size, channels), 3) if layout == "NHWC" else ((channels, 1, *size), 0)
    options.setdefault("activation", trial.random.choice(_ACTIVATIONS))
    return trial.call("depthwise_conv2d", x, *trial.weights(shape, axis), **options, **extra)


def convolution(trial, x, size=None, channels=None, groups=1, **options):
    if size is None:
        size, options = _window(trial, x, (1, 3, 3, 5, 2, 7))
    channels = channels or groups * trial.random.choice(CHANNELS[: 10 if groups > 1 else None])
    layout, extra = _weight_layout(trial)
    depth = trial.channels(x) // groups
    shape = (channels, *size, depth) if layout == "NHWC" else (channels, depth, *size)
    options.setdefault("activation", trial.random.choice(_ACTIVATIONS))
    layer = "conv2d" if len(size) == 2 else "conv"
    return trial.call(layer, x, *trial.weights(shape, 0), groups=groups, **options, **extra)


def transposed(trial, x, groups=1):
    random = trial.random
    size, stride = ([random.choice(choices) for _ in range(2)] for choices in ((2, 3, 4, 1), (2, 2, 1, 3)))
    widths = [[random.randint(0, (taps - 1) // 2) for _ in range(2)] for taps in size]
    outputs, depth = random.choice(CHANNELS[:13]), trial.channels(x)
    layout, extra = _weight_layout(trial)
    shape, axis = (
        ((outputs * groups, *size, depth // groups), 0) if layout == "NHWC" else ((depth, outputs, *size), 1)
    )
    return trial.call(
        "conv2d_transpose",
        x,
        *trial.weights(shape, axis, outputs * groups),
        stride=stride,
        padding=random.choice(["same", "valid", widths]),
        output_padding=[random.randrange(step) for step in stride],
        dilation=random.choice([1, 1, [2, 1]]),
        groups=groups,
        activation=random.choice(_ACTIVATIONS),
        **extra,
    )


def dense(trial, x):
    weights = trial.weights((trial.random.choice((*CHANNELS, 200)), x.shape[-1]), 0)
    return trial.call("fully_connected", x, *weights, activation=trial.random.choice(_ACTIVATIONS))


def pool(trial, x, layers=("max_pool", "average_pool")):
    layer = trial.random.choice(layers)
    size, options = _window(trial, x, (2, 3, 3, 1, 4), is_pool=True)
    if layer != "max_pool":
        options["count_padding"] = trial.chance(0.5)
    ceil = options["padding"] != "same" and trial.chance(0.5)
    return trial.call(layer, x, size, ceil=ceil, is_exact=layer != "l2_pool", **options)


def resize(trial, x, modes=("nearest", "linear")):
    random, extent = trial.random, trial.extent(x)
    options = {"mode": random.choice(modes)}
    conventions = ["half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel", "half_pixel_symmetric"]
    if options["mode"] == "nearest":
        options["rounding"] = random.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
        conventions.append("tf_half_pixel_for_nn")
    elif "cubic" in modes:
        options["antialias"] = trial.chance(0.3)
    if trial.chance(0.5):
        options["size"] = [random.randint(1, 2 * length + 1) for length in extent]
    else:
        options["scale"] = [random.choice([2, 1, 1.5, 3] + [0.5, 0.6] * (length > 1)) for length in extent]
    is_exact = options["mode"] != "cubic" and not options.get("antialias")
    return trial.call("resize", x, coordinates=random.choice(conventions), is_exact=is_exact, **options)


def pad(trial, x, axes=None):
    axes = range(len(x.shape)) if axes is None else axes
    mode = trial.random.choice(["constant", "constant", "reflect", "symmetric", "edge"])
    reach = [
        min(3, size - 1 if mode == "reflect" else size) * (axis in axes) for axis, size in enumerate(x.shape)
    ]
    widths = [[trial.random.randint(0, most) for _ in range(2)] for most in reach]
    return trial.call("pad", x, widths, mode, trial.random.choice([0, 0, 0.75]))


def cut(trial, x, axes=None):
    axes = range(len(x.shape)) if axes is None else axes
    start = [trial.random.randrange((size + 1) // 2) * (axis in axes) for axis, size in enumerate(x.shape)]
    if trial.chance(0.5):
        return trial.call("crop", x, [[first, trial.random.randint(0, first)] for first in start])
    step = [trial.random.choice([1, 1, 2]) if axis in axes else 1 for axis in range(len(start))]
    return trial.call("slice", x, start, [-1] * len(start), step)


def batch_norm(trial, x):
    shape = (trial.channels(x),)
    parameters = [trial.vector(shape) for _ in range(3)] + [trial.vector(shape, 0.5, 2)]
    return trial.call("batch_norm", x, *parameters)


def unary(trial, x):
    return (
        trial.call("leaky_relu", x, 0.2) if trial.chance(0.1) else trial.call(trial.random.choice(_UNARY), x)
    )


def binary(trial, x, y):
    operands = (y, x) if trial.chance(0.5) else (x, y)
    return trial.call(
        trial.random.choice(_BINARY), *operands, activation=trial.random.choice([None, *_ACTIVATIONS])
    )


def _depthwise_layers(trial):
    trial.output(*(depthwise(trial, random_image(trial)) for _ in range(3)))


def _convolutions(trial):
    groups = trial.random.choice([2, 3, 4])
    trial.output(convolution(trial, random_image(trial)), convolution(trial, random_image(trial)))
    trial.output(
        convolution(trial, random_image(trial, 2, groups * trial.random.choice(CHANNELS[:9])), groups=groups)
    )
    trial.output(
        convolution(
            trial, random_image(trial, trial.random.choice([1, 3]), trial.random.choice(CHANNELS[:9]))
        )
    )


def _transposed_and_dense(trial):
    groups = trial.random.choice([1, 1, 2, 3])
    trial.output(
        transposed(trial, random_image(trial, 2, groups * trial.random.choice(CHANNELS[:13])), groups)
    )
    leading = [trial.random.choice([1, 2, 7, 19, 33]) for _ in range(trial.random.randint(0, 2))]
    x = trial.input([*leading, trial.random.choice((*CHANNELS, 515))], range(len(leading)))
    trial.output(dense(trial, x))
    batch, rows, inner, columns = (trial.random.choice(CHANNELS[:count]) for count in (3, 13, 16, 16))
    right = trial.input([batch, inner, columns][trial.random.randint(0, 1) :])
    trial.output(trial.call("matmul", trial.input([batch, rows, inner], [1]), right))


def _stacks(trial):
    random = trial.random
    for layer in ("stack", "concat"):
        first, is_shared = random_tensor(trial, random.randint(1, 4)), trial.chance(0.4)
        axis = any_axis(trial, len(first.shape) + (layer == "stack"))
        parts = [first]
        for _ in range(random.choice([1, 2, 0, 8])):
            shape = list(first.shape)
            if layer == "concat":
                shape[axis] = random.randint(1, 19)
            part = trial.input(shape, like=first if is_shared else None)
            # A producer that can write in place, a repeat, or a plain input.
            parts.append(random.choice([part, first, None]) or trial.call("relu", part, keeps=True))
        trial.output(trial.call(layer, parts, axis, keeps=is_shared))
    x = trial.input([random.randint(1, 4) for _ in range(random.randint(1, 4))])
    trial.output(*trial.call("unstack", x, any_axis(trial, len(x.shape))))
    sizes, shape = [random.randint(1, 18) for _ in range(random.randint(1, 3))], [2, 3, 5]
    axis = any_axis(trial, 3)
    shape[axis] = sum(sizes)
    trial.output(*trial.call("split", trial.input(shape), sizes, axis))


def _movements(trial):
    random, x = trial.random, random_tensor(trial)
    order = random.sample(range(len(x.shape)), len(x.shape))
    trial.output(trial.call(random.choice(["transpose", "permute"]), x, order), pad(trial, x), cut(trial, x))
    block, channels = [random.randint(1, 3) for _ in range(2)], random.choice(CHANNELS[:11])
    x = random_image(trial, 2, channels)
    widths = [
        [before := random.randint(0, 2), -(length + before) % size]
        for length, size in zip(trial.extent(x), block)
    ]
    trial.output(trial.call("space_to_batch", x, block, widths))
    x = trial.image([3, 4], channels, math.prod(block) * random.randint(1, 2))
    trial.output(
        trial.call("batch_to_space", x, block, [[random.randint(0, 1) for _ in range(2)] for _ in block])
    )
    size = random.randint(2, 3)
    x = trial.image([size * random.randint(1, 4), size * random.randint(1, 4)], size * size * channels)
    layer = random.choice(["space_to_depth", "depth_to_space"])
    trial.output(trial.call(layer, x, size, channel_major=trial.chance(0.5)))


def _pools(trial):
    for layer in ("max_pool", "average_pool", "l2_pool"):
        trial.output(pool(trial, random_image(trial, trial.random.choice([2, 2, 3, 1])), [layer]))
    layer = trial.random.choice(["global_average_pool", "global_max_pool"])
    trial.output(
        trial.call(layer, random_image(trial, trial.random.choice([2, 3])), keep_axes=trial.chance(0.5))
    )


def _resizes(trial):
    for modes in (["nearest"], ["linear"], ["linear", "cubic"]):
        x = random_image(trial, trial.random.choice([2, 2, 1]), trial.random.choice(CHANNELS[:13]))
        trial.output(resize(trial, x, modes))


def _reductions(trial):
    random = trial.random
    for layer in ("mean", "sum", random.choice(["max", "min"])):
        x = random_tensor(trial)
        axes = tuple(random.sample(range(-len(x.shape), 0), random.randint(1, len(x.shape))))
        trial.output(trial.call(layer, x, axes, keep_axes=trial.chance(0.5)))
    x = random_tensor(trial, random.randint(1, 4))
    trial.output(trial.call("softmax", x, any_axis(trial, len(x.shape))))


def _normalizations(trial):
    random, groups = trial.random, trial.random.randint(1, 3)
    x = random_image(trial, 2, groups * random.choice(CHANNELS[2:11]), smallest=3)
    scale, bias = (trial.vector([trial.channels(x)]) for _ in range(2))
    options = {"bias": 2.0, "alpha": 0.3, "beta": random.choice([0.5, 0.75, 0.6])}
    trial.output(trial.call("local_response_norm", x, random.randint(0, 5), is_exact=False, **options))
    trial.output(batch_norm(trial, x))
    layer, *operands = random.choice(
        [
            ("instance_norm", scale, bias),
            ("group_norm", groups, scale, bias),
            ("layer_norm", trial.vector(x.shape[-1:])),
            ("rms_norm",),
            ("l2_normalize", any_axis(trial, 4)),
        ]
    )
    trial.output(trial.call(layer, x, *operands, is_exact=False))


def _elementwise(trial):
    for _ in range(3):
        shape = [trial.random.randint(2, 6) for _ in range(trial.random.randint(0, 3))] + [
            trial.random.choice(CHANNELS)
        ]
        left, right = ([1 if trial.chance(0.3) else size for size in shape] for _ in range(2))
        right = right[trial.random.randint(0, len(right)) :]
        other = trial.constant(right) if trial.chance(0.3) else trial.input(right)
        trial.output(
            binary(trial, trial.input(left, [axis for axis, size in enumerate(left) if size > 1]), other)
        )
    x = random_tensor(trial)
    trial.output(unary(trial, x))
    if trial.is_quantised:
        trial.output(trial.call("quantize", x, dtype=trial.random.choice(["int8", "uint8"])))


LAYERS = {
    "depthwise": _depthwise_layers,
    "convolution": _convolutions,
    "transposed_and_dense": _transposed_and_dense,
    "stack": _stacks,
    "movement": _movements,
    "pooling": _pools,
    "resize": _resizes,
    "reduction": _reductions,
    "normalization": _normalizations,
    "elementwise": _elementwise,
}
