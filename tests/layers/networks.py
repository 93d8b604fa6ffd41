"""Random networks, for fusion and the passes. Each function in `NETWORKS` fills a `Trial`."""

from layers.generators import (
    CHANNELS,
    any_axis,
    batch_norm,
    binary,
    convolution,
    cut,
    dense,
    depthwise,
    pad,
    pool,
    random_image,
    random_tensor,
    resize,
    transposed,
    unary,
)


def _inverted_residuals(trial):
    """Expand, depthwise and project, in the variations that mobile networks have."""
    random = trial.random
    x = random_image(trial, 2, random.choice(CHANNELS[2:15]), smallest=2)
    if trial.chance(0.3):
        x = convolution(
            trial,
            random_image(trial, 2, 3, 4),
            (3, 3),
            random.choice([8, 16, 24, 32]),
            stride=2,
            padding="same",
        )
    for _ in range(2):
        y, size, stride = x, random.choice([3, 3, 5]), random.choice([1, 1, 2])
        if trial.chance(0.8):
            y = convolution(trial, y, (1, 1), random.choice((*CHANNELS[5:], 144, 192)))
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
        (is_small and rank < 5, lambda: trial.call("stack", [twin, x], any_axis(trial, rank + 1))),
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
    x = _grow(trial, random_image(trial, 2, trial.random.choice(CHANNELS[:15]), smallest=2), _next_layer)
    trial.output(dense(trial, trial.call("global_average_pool", x)) if trial.chance(0.2) else x)


def _tensor_chains(trial):
    trial.output(_grow(trial, random_tensor(trial, trial.random.randint(2, 4)), _next_rearrangement))


def _residuals(trial):
    """Dense 3x3 layers, wide enough for Winograd and for weights that outgrow the first cache."""
    random = trial.random
    x = random_image(trial, 2, random.choice([16, 32, 48, 64, 67, 96, 130]), smallest=4)
    stride, widths = random.choice([1, 1, 2]), [32, 40, 64, 96, 130]
    y = convolution(trial, x, (3, 3), random.choice(widths), padding=random.choice([1, "valid", [(2, 0), 1]]))
    z = convolution(trial, y, (3, 3), trial.channels(y), padding="same", stride=stride)
    z = trial.call("add", z, y if stride == 1 else convolution(trial, y, (1, 1), trial.channels(y), stride=2))
    trial.output(pool(trial, z) if trial.chance(0.3) else unary(trial, z))


def _attention(trial):
    """A transformer's block. Its normalisation adds floats, so a quantised one goes without."""
    random = trial.random
    heads, depth, length = random.randint(1, 4), random.choice([4, 8, 13, 32]), random.choice(CHANNELS[:16])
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
    trial.output(trial.call("add", y, project(trial.call("gelu", project(y, random.choice(CHANNELS[5:]))))))


NETWORKS = {
    "inverted_residual": _inverted_residuals,
    "residual": _residuals,
    "chain": _chains,
    "tensor_chain": _tensor_chains,
    "attention": _attention,
}
