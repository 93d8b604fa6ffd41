"""Random layers and networks. Each function in `FAMILIES` fills a `Trial`."""

import math

# Tails on either side of every vector width, and enough channels to fill a register tile.
_CHANNELS = (1, 2, 3, 5, 7, 8, 12, 16, 17, 24, 31, 32, 33, 48, 64, 67, 96, 130)
_ACTIVATIONS = (None, "relu", "relu6", "relu_n1_to_1", (-0.5, 1.25))
_UNARY = ("relu", "relu6", "sigmoid", "tanh", "silu", "hard_swish", "hard_sigmoid", "gelu", "absolute", "elu")
_BINARY = ("add", "subtract", "multiply", "minimum", "maximum")


def _image(trial, axes=2, channels=None, smallest=1):
    largest = {1: 70, 2: trial.random.choice([6, 15, 15, 30, 30, 70]), 3: 7}[axes]
    extent = [trial.random.randint(smallest, max(largest, smallest)) for _ in range(axes)]
    return trial.image(
        extent, channels or trial.random.choice(_CHANNELS[: 13 if math.prod(extent) > 900 else None])
    )


def _tensor(trial, rank=None):
    rank = rank or trial.random.randint(1, 5)
    shape = [trial.random.randint(1, 6) for _ in range(rank - 1)] + [trial.random.choice(_CHANNELS[:16])]
    return trial.input(shape, [axis for axis in range(rank) if trial.chance(0.4)])


def _any_axis(trial, rank):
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
    channels = channels or groups * trial.random.choice(_CHANNELS[: 10 if groups > 1 else None])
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
    outputs, depth = random.choice(_CHANNELS[:13]), trial.channels(x)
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
    weights = trial.weights((trial.random.choice((*_CHANNELS, 200)), x.shape[-1]), 0)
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
    trial.output(*(depthwise(trial, _image(trial)) for _ in range(3)))


def _convolutions(trial):
    groups = trial.random.choice([2, 3, 4])
    trial.output(convolution(trial, _image(trial)), convolution(trial, _image(trial)))
    trial.output(
        convolution(trial, _image(trial, 2, groups * trial.random.choice(_CHANNELS[:9])), groups=groups)
    )
    trial.output(
        convolution(trial, _image(trial, trial.random.choice([1, 3]), trial.random.choice(_CHANNELS[:9])))
    )


def _transposed_and_dense(trial):
    groups = trial.random.choice([1, 1, 2, 3])
    trial.output(transposed(trial, _image(trial, 2, groups * trial.random.choice(_CHANNELS[:13])), groups))
    leading = [trial.random.choice([1, 2, 7, 19, 33]) for _ in range(trial.random.randint(0, 2))]
    x = trial.input([*leading, trial.random.choice((*_CHANNELS, 515))], range(len(leading)))
    trial.output(dense(trial, x))
    batch, rows, inner, columns = (trial.random.choice(_CHANNELS[:count]) for count in (3, 13, 16, 16))
    right = trial.input([batch, inner, columns][trial.random.randint(0, 1) :])
    trial.output(trial.call("matmul", trial.input([batch, rows, inner], [1]), right))


def _stacks(trial):
    random = trial.random
    for layer in ("stack", "concat"):
        first, is_shared = _tensor(trial, random.randint(1, 4)), trial.chance(0.4)
        axis = _any_axis(trial, len(first.shape) + (layer == "stack"))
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
    trial.output(*trial.call("unstack", x, _any_axis(trial, len(x.shape))))
    sizes, shape = [random.randint(1, 18) for _ in range(random.randint(1, 3))], [2, 3, 5]
    axis = _any_axis(trial, 3)
    shape[axis] = sum(sizes)
    trial.output(*trial.call("split", trial.input(shape), sizes, axis))


def _movements(trial):
    random, x = trial.random, _tensor(trial)
    order = random.sample(range(len(x.shape)), len(x.shape))
    trial.output(trial.call(random.choice(["transpose", "permute"]), x, order), pad(trial, x), cut(trial, x))
    block, channels = [random.randint(1, 3) for _ in range(2)], random.choice(_CHANNELS[:11])
    x = _image(trial, 2, channels)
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
        trial.output(pool(trial, _image(trial, trial.random.choice([2, 2, 3, 1])), [layer]))
    layer = trial.random.choice(["global_average_pool", "global_max_pool"])
    trial.output(trial.call(layer, _image(trial, trial.random.choice([2, 3])), keep_axes=trial.chance(0.5)))


def _resizes(trial):
    for modes in (["nearest"], ["linear"], ["linear", "cubic"]):
        x = _image(trial, trial.random.choice([2, 2, 1]), trial.random.choice(_CHANNELS[:13]))
        trial.output(resize(trial, x, modes))


def _reductions(trial):
    random = trial.random
    for layer in ("mean", "sum", random.choice(["max", "min"])):
        x = _tensor(trial)
        axes = tuple(random.sample(range(-len(x.shape), 0), random.randint(1, len(x.shape))))
        trial.output(trial.call(layer, x, axes, keep_axes=trial.chance(0.5)))
    x = _tensor(trial, random.randint(1, 4))
    trial.output(trial.call("softmax", x, _any_axis(trial, len(x.shape))))


def _normalizations(trial):
    random, groups = trial.random, trial.random.randint(1, 3)
    x = _image(trial, 2, groups * random.choice(_CHANNELS[2:11]), smallest=3)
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
            ("l2_normalize", _any_axis(trial, 4)),
        ]
    )
    trial.output(trial.call(layer, x, *operands, is_exact=False))


def _elementwise(trial):
    for _ in range(3):
        shape = [trial.random.randint(2, 6) for _ in range(trial.random.randint(0, 3))] + [
            trial.random.choice(_CHANNELS)
        ]
        left, right = ([1 if trial.chance(0.3) else size for size in shape] for _ in range(2))
        right = right[trial.random.randint(0, len(right)) :]
        other = trial.constant(right) if trial.chance(0.3) else trial.input(right)
        trial.output(
            binary(trial, trial.input(left, [axis for axis, size in enumerate(left) if size > 1]), other)
        )
    x = _tensor(trial)
    trial.output(unary(trial, x))
    if trial.is_quantised:
        trial.output(trial.call("quantize", x, dtype=trial.random.choice(["int8", "uint8"])))


def _inverted_residuals(trial):
    """Expand, depthwise and project, in the variations that mobile networks have."""
    random = trial.random
    x = _image(trial, 2, random.choice(_CHANNELS[2:15]), smallest=2)
    if trial.chance(0.3):
        x = convolution(
            trial, _image(trial, 2, 3, 4), (3, 3), random.choice([8, 16, 24, 32]), stride=2, padding="same"
        )
    for _ in range(2):
        y, size, stride = x, random.choice([3, 3, 5]), random.choice([1, 1, 2])
        if trial.chance(0.8):
            y = convolution(trial, y, (1, 1), random.choice((*_CHANNELS[5:], 144, 192)))
            y = unary(trial, y) if trial.chance(0.25) else y
        y = depthwise(trial, y, (size, size), 1, stride=stride, padding=random.choice(["same", size // 2]))
        y = unary(trial, y) if trial.chance(0.25) else y
        if trial.chance(0.2):
            squeezed = convolution(trial, trial.call("global_average_pool", y, keep_axes=True), (1, 1), 8)
            gate = convolution(trial, squeezed, (1, 1), trial.channels(y), activation=None)
            y = trial.call("multiply", y, trial.call("sigmoid", gate))
        if trial.chance(0.15):
            trial.output(y)
        has_shortcut = stride == 1 and trial.chance(0.6)
        y = convolution(trial, y, (1, 1), trial.channels(x) if has_shortcut else None)
        x = trial.call("add", y, x) if has_shortcut else y
    trial.output(x)


def _next_layer(trial, x, earlier):
    random, axis = trial.random, trial.channel_axis
    spatial = (2, 3) if trial.layout == "NCHW" else (1, 2)
    twin = random.choice([other for other in earlier if other.value.shape == x.value.shape])
    is_small = x.real.size < 20_000 and trial.channels(x) <= 130

    def shuffled():
        parts = trial.call("split", x, [trial.channels(x) // 2, (trial.channels(x) + 1) // 2], axis)
        return trial.call("concat", [parts[1], unary(trial, parts[0])], axis)

    def refolded():
        flat = unary(trial, trial.call("flatten", x, random.randint(0, 2)))
        return trial.call("reshape", flat, [*x.shape[:-1], -1])

    def swapped():
        return trial.call("transpose", x, (0, 1, 3, 2) if trial.layout == "NCHW" else (0, 2, 1, 3))

    choices = [
        (3, lambda: unary(trial, x)),
        (3, lambda: binary(trial, x, twin)),
        (1, lambda: trial.call("multiply", x, trial.call("sigmoid", x))),
        (1, lambda: binary(trial, x, trial.constant([trial.channels(x), 1, 1][: 3 if axis == 1 else 1]))),
        (1, lambda: binary(trial, x, trial.call("global_max_pool", x, keep_axes=True))),
        (1, lambda: batch_norm(trial, x)),
        (2, lambda: convolution(trial, x, (1, 1))),
        (2, lambda: convolution(trial, x)),
        (2, lambda: depthwise(trial, x, multiplier=None if is_small else 1)),
        (2, lambda: pool(trial, x)),
        (1, lambda: cut(trial, x, (*spatial, axis % 4))),
        (1, swapped),
        (2 * (axis == -1), lambda: dense(trial, x)),
        (1, lambda: trial.call("reverse", x, random.randrange(4))),
        (not trial.has_free_sizes, refolded),
        (trial.channels(x) > 1, shuffled),
        (2 * is_small, lambda: pad(trial, x, spatial if trial.chance(0.8) else (axis % 4,))),
        (2 * is_small, lambda: trial.call("concat", [x, twin], random.choice([axis, axis, *spatial]))),
        (is_small, lambda: resize(trial, x)),
        (is_small, lambda: transposed(trial, x)),
    ]
    return _choose(random, choices)()


def _factors(random, size):
    """Random sizes whose product is `size`."""
    sizes = []
    for _ in range(random.randint(0, 3)):
        sizes.append(random.choice([factor for factor in range(1, min(size, 70) + 1) if size % factor == 0]))
        size //= sizes[-1]
    return [*sizes, size]


def _next_rearrangement(trial, x, earlier):
    random, rank = trial.random, len(x.shape)
    axis, is_small = random.randrange(rank), x.real.size < 5000
    twin = random.choice([other for other in earlier if other.value.shape == x.value.shape])

    def reshaped():
        if trial.has_free_sizes:
            return trial.call("flatten" if rank > 3 else "expand_dims", x, axis)
        return trial.call("reshape", x, _factors(random, x.real.size))

    def rejoined():
        first = random.randint(1, x.shape[axis] - 1)
        parts = trial.call("split", x, [first, x.shape[axis] - first], axis)
        trial.output(*parts[: trial.chance(0.3)])
        return trial.call("concat", [parts[1], unary(trial, parts[0])], axis)

    def reduced():
        return trial.call(random.choice(["mean", "max", "sum"]), x, axis, keep_axes=True)

    def multiplied():
        order = [*range(rank - 2), rank - 1, rank - 2]
        return trial.call("matmul", x, trial.call("transpose", twin, order))

    has_fixed_depth = isinstance(x.value.shape[-1], int) and x.shape[-1] < 600
    choices = [
        (3, lambda: unary(trial, x)),
        (3, lambda: binary(trial, x, twin)),
        (3, reshaped),
        (3, lambda: trial.call("transpose", x, random.sample(range(rank), rank))),
        (1, lambda: cut(trial, x, [axis])),
        (1, lambda: trial.call("reverse", x, axis)),
        (1, reduced),
        (2, lambda: binary(trial, x, reduced())),
        (1, lambda: trial.call("softmax", x, axis)),
        (1, lambda: binary(trial, x, trial.input([size if trial.chance(0.5) else 1 for size in x.shape]))),
        (x.shape[axis] > 1, rejoined),
        (2 * (has_fixed_depth and x.real.size < 500 * x.shape[-1]), lambda: dense(trial, x)),
        (is_small and rank > 1 and x.shape[-2] < 70, multiplied),
        (is_small, lambda: pad(trial, x, [axis])),
        (is_small, lambda: trial.call("tile", x, [1 + (other == axis) for other in range(rank)])),
        (2 * is_small, lambda: trial.call("concat", [x, twin, unary(trial, twin)], axis)),
        (is_small and rank < 5, lambda: trial.call("stack", [twin, x], _any_axis(trial, rank + 1))),
    ]
    return _choose(random, choices)()


def _choose(random, weighted):
    return random.choice([entry for weight, entry in weighted for _ in range(weight)])


def _grow(trial, x, next_layer):
    """Chains and diamonds: each layer reads the last value or, now and then, an earlier one."""
    values = [x]
    for _ in range(trial.random.randint(4, 9)):
        branches = trial.chance(0.2)
        if branches or trial.chance(0.1):
            trial.output(values[-1])
        values.append(next_layer(trial, trial.random.choice(values) if branches else values[-1], values))
    return values[-1]


def _chains(trial):
    x = _grow(trial, _image(trial, 2, trial.random.choice(_CHANNELS[:15]), smallest=2), _next_layer)
    trial.output(dense(trial, trial.call("global_average_pool", x)) if trial.chance(0.2) else x)


def _tensor_chains(trial):
    trial.output(_grow(trial, _tensor(trial, trial.random.randint(2, 4)), _next_rearrangement))


def _residuals(trial):
    """Dense 3x3 layers, wide enough for Winograd and for weights that outgrow the first cache."""
    random = trial.random
    x = _image(trial, 2, random.choice([16, 32, 48, 64, 67, 96, 130]), smallest=4)
    stride, widths = random.choice([1, 1, 2]), [32, 40, 64, 96, 130]
    y = convolution(trial, x, (3, 3), random.choice(widths), padding=random.choice([1, "valid", [(2, 0), 1]]))
    z = convolution(trial, y, (3, 3), trial.channels(y), padding="same", stride=stride)
    z = trial.call("add", z, y if stride == 1 else convolution(trial, y, (1, 1), trial.channels(y), stride=2))
    trial.output(pool(trial, z) if trial.chance(0.3) else unary(trial, z))


def _attention(trial):
    """A transformer's block. Its normalisation adds floats, so a quantised one goes without."""
    random = trial.random
    heads, depth, length = random.randint(1, 4), random.choice([4, 8, 13, 32]), random.choice(_CHANNELS[:16])
    x = trial.input([random.randint(1, 2), length, heads * depth], [0, 1])

    def project(source, outputs=heads * depth):
        return trial.call("fully_connected", source, *trial.weights((outputs, source.shape[-1]), 0))

    def by_head(order):
        return trial.call("transpose", trial.call("unflatten", project(x), [heads, depth]), order)

    scores = trial.call("matmul", by_head((0, 2, 1, 3)), by_head((0, 2, 3, 1)))
    scores = trial.call("multiply", scores, trial.vector([], 0.05, 0.2))
    mixed = trial.call("matmul", trial.call("softmax", scores), by_head((0, 2, 1, 3)))
    y = trial.call("add", x, project(trial.call("flatten", trial.call("transpose", mixed, (0, 2, 1, 3)), 2)))
    if not trial.is_quantised:
        y = trial.call("layer_norm", y, trial.vector([heads * depth]), trial.vector([heads * depth]))
    trial.output(trial.call("add", y, project(trial.call("gelu", project(y, random.choice(_CHANNELS[5:]))))))


FAMILIES = {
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
    "inverted_residual": _inverted_residuals,
    "residual": _residuals,
    "chain": _chains,
    "tensor_chain": _tensor_chains,
    "attention": _attention,
}
