"""Random ONNX graphs with awkward constants and inputs, and the error that each element may have.

A tensor is `exact` if IEEE arithmetic alone decides it. Only such tensors are compared, rounded, divided by
or given to roots and logarithms, and those results must then match closely. Other tensors carry a `scale`:
for each element, the size of the terms that went into it, which bounds honest rounding error.
"""

import dataclasses
import random
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto
from onnx_format.sketch import Sketch, session

import weldnn

TOLERANCE = 2e-5
CHANNELS = 16
CONSTANTS = (1, 1, -1, 2, 0.5, 0.1, 3, 9, 49, 255, 1 / 255, 1000, 1e-8, 1e-12, 1e9, -1e9, -1e4)


@dataclass
class Value:
    name: str
    array: np.ndarray
    scale: np.ndarray
    is_exact: bool
    # Whether the last operator was a product, whose rounding a following addition may skip.
    is_product: bool = False


def evaluate(op_type, *arrays, **attributes):
    sketch = Sketch()
    sketch.output(getattr(sketch, op_type)(*map(np.asarray, arrays), **attributes))
    return session(sketch.data()).run(None, {})[0]


def is_whole(array):
    """Whether any sum of a few thousand of these is exact, in any order."""
    return bool(np.all((array * 4 == np.round(array * 4)) & (abs(array) <= 256)))


class RandomGraph:
    def __init__(self, seed, steps=8):
        self.random, self.arrays = random.Random(seed), np.random.default_rng(seed)
        self.choose = self.random.choice
        self.sketch = Sketch(free=seed % 4 == 3)
        self.shape = (1, CHANNELS, self.choose([8, 13]), self.choose([12, 23]))
        self.values = [self._input() for _ in range(3)]
        kinds = [self._with_constant] * 6 + [self._binary, self._step, self._singular, self._convolution] * 2
        kinds += [self._cancelling] * 4 + [self._mask_convolution] * 2
        kinds += [self._smooth, self._softmax, self._mean, self._matmul, self._pool, self._arg_max]
        while len(self.values) < 3 + steps:
            x = self.values[-1] if self.random.random() < 0.7 else self.choose(self.values)
            with np.errstate(all="ignore"):
                result = self.choose(kinds)(x)
            # The CPU flushes denormal results to zero.
            if result and not np.any((abs(result.array) < 1e-36) & (result.array != 0)):
                self.values.append(result)
        # An output is stored, which keeps some rewrites away, so most tensors are not outputs.
        read = {name for node in self.sketch.nodes for name in node.input}
        self.outputs = [value for value in self.values[3:-1] if value.name not in read] + self.values[-1:]
        self.sketch.output(*(value.name for value in self.outputs))

    def mismatch(self, **options):
        """A description of the first output that differs from ONNX Runtime's without its optimiser."""
        data = self.sketch.data()
        found = weldnn.load(data, **options).run(self.sketch.feeds)
        for value, expected in zip(self.outputs, session(data).run(None, self.sketch.feeds), strict=True):
            actual = found[value.name]
            with np.errstate(all="ignore"):
                is_right = abs(actual - expected) <= TOLERANCE * value.scale + 1e-37
            is_right |= (actual == expected) | (np.isnan(actual) & np.isnan(expected))
            # Where infinities meet in a sum, its order decides between an infinity and NaN.
            is_right |= ~np.isfinite(value.scale) & (not value.is_exact)
            if not is_right.all():
                wrong = ~is_right
                return f"{value.name}: {wrong.sum()} wrong, {actual[wrong][:3]} for {expected[wrong][:3]}"
        return None

    def _input(self):
        arrays, shape = self.arrays, self.shape
        match self.random.randrange(7):
            case 0 | 1:
                array = np.ones(shape)
                array[..., self.random.randrange(3, 7) :, self.random.randrange(3, 9) :] = 0
            case 2:
                array = arrays.choice([0, 255, 255, 49, 98, 147, 51], shape)
            case 3:
                array = arrays.choice([0, 1, 0.5, 0.1, 0.9], shape)
            case 4:
                array = 1000 + arrays.standard_normal(shape) / 16
            case 5:
                array = arrays.integers(-2, 3, shape)
            case _:
                array = arrays.standard_normal(shape)
                array[0, 3, 5, 6] = self.choose([1, 1e6, 1e30, np.inf, np.nan])
        array = array.astype(np.float32)
        name = self.sketch.input(1, CHANNELS, str(shape[2]), shape[3], value=array)
        return Value(name, array, abs(array), True)

    def _constant(self, array):
        array = np.asarray(array, np.float32)
        return Value(self.sketch.stored(array), array, abs(array), True)

    def _apply(self, op_type, *inputs, scale=None, is_exact=True, **attributes):
        """Without a `scale`, the result must be right relative to its own size."""
        array = evaluate(op_type, *(value.array for value in inputs), **attributes)
        name = getattr(self.sketch, op_type)(*(value.name for value in inputs), **attributes)
        scale = abs(array.astype(float)) + (0 if scale is None else scale)
        is_exact = is_exact and all(value.is_exact for value in inputs)
        return Value(name, array, scale, is_exact, op_type in ("Mul", "Div"))

    def _arithmetic(self, op_type, left, right):
        if op_type in ("Add", "Sub"):
            # The error of an exact operand is only what an earlier cancellation left in it.
            errors = (v.scale - abs(v.array) * (v.is_exact and not v.is_product) for v in (left, right))
            return self._apply(op_type, left, right, scale=sum(errors))
        if op_type == "Div":
            return self._apply(op_type, left, right, scale=left.scale / abs(right.array))
        is_amplified = left.is_exact and right.array.size <= CHANNELS and abs(right.array).max() >= 1000
        scale = None if is_amplified else left.scale * abs(right.array) + right.scale * abs(left.array)
        return self._apply(op_type, left, right, scale=scale)

    def _with_constant(self, x):
        op_type, value = self.choose(["Add", "Sub", "Mul", "Div"]), self.choose(CONSTANTS)
        if self.random.random() < 0.25:
            value = self.arrays.standard_normal((CHANNELS, 1, 1))
        constant = self._constant(value)
        is_reversed = op_type == "Sub" and self.random.random() < 0.6
        return self._arithmetic(op_type, *((constant, x) if is_reversed else (x, constant)))

    def _cancelling(self, x):
        """A difference that is exactly zero for some elements, and then something that depends on that."""
        if self.random.random() < 0.5:
            x = self._arithmetic(
                self.choose(["Mul", "Div"]), x, self._constant(self.choose([255, 49, 0.1, 3]))
            )
        common = self._constant(self.arrays.choice(x.array.ravel()))
        x = self._arithmetic("Sub", *self.random.sample([x, common], 2))
        if self.random.random() < 0.5:
            x = self._arithmetic("Mul", x, self._constant(self.choose([-1e9, 1e4])))
        if self.random.random() < 0.6:
            x = self._arithmetic("Add", x, self._constant(self.choose([1e-8, 0.3])))
        return self.choose([self._step, self._singular, self._softmax, lambda x: x])(x)

    def _mask_convolution(self, x):
        """Windows that hold only zeros give exactly zero, whatever the weights."""
        if not x.is_exact or not np.isfinite(x.array).all():
            return None
        weights = self._constant(self.choose([np.ones, self.arrays.random])((CHANNELS, CHANNELS, 3, 3)))
        result = self._sum_of_products("Conv", self._apply("Abs", x), weights, pads=[1] * 4)
        if self.random.random() < 0.5:
            return result
        test = self._apply("Greater", result, self._constant(0))
        return dataclasses.replace(self._apply("Cast", test, to=TensorProto.FLOAT), is_exact=True)

    def _binary(self, x):
        return self._arithmetic(self.choose(["Add", "Sub", "Mul"]), x, self.choose(self.values))

    def _step(self, x):
        if not x.is_exact or np.isnan(x.array).any():
            return None
        if self.random.random() < 0.4:
            return self._apply(self.choose(["Floor", "Ceil", "Round", "Sign"]), x)
        threshold = self._constant(self.choose([0, self.arrays.choice(x.array.ravel())]))
        test = self._apply(self.choose(["Greater", "Equal", "Less"]), x, threshold)
        if self.random.random() < 0.5:
            return self._apply("Cast", test, to=TensorProto.FLOAT)
        return self._apply("Where", test, self._constant(self.choose([-np.inf, -1e9, 0])), self._constant(1))

    def _singular(self, x):
        if not x.is_exact:
            return None
        op_type = self.choose(["Sqrt", "Log", "Reciprocal"])
        # ONNX Runtime's logarithm is accurate relative to 1.
        return self._apply(op_type, x, is_exact=op_type != "Log", scale=0.1 if op_type == "Log" else None)

    def _smooth(self, x):
        if not np.isfinite(x.array).all():
            return None
        op_type = self.choose(["Relu", "Abs", "Neg", "Sigmoid", "Tanh"])
        is_exact = op_type in ("Relu", "Abs", "Neg")
        scale = x.scale if is_exact else 1 + x.scale * (abs(x.array) < 20 + TOLERANCE * x.scale)
        return self._apply(op_type, x, scale=scale, is_exact=is_exact)

    def _weights(self, *shape):
        """Trained weights, or hand-made ones."""
        match self.random.randrange(4):
            case 0:
                return self._constant(np.ones(shape))
            case 1:
                return self._constant(self.arrays.integers(-1, 2, shape))
        return self._constant(self.arrays.standard_normal(shape) / 8)

    def _sum_of_products(self, op_type, *inputs, **attributes):
        scale = evaluate(op_type, *(value.scale.astype(np.float32) for value in inputs), **attributes)
        is_exact = all(is_whole(value.array) for value in inputs)
        return self._apply(op_type, *inputs, scale=scale, is_exact=is_exact, **attributes)

    def _convolution(self, x):
        size = self.choose([1, 3, 3, 3])
        inputs = [x, self._weights(CHANNELS, CHANNELS, size, size)]
        if self.random.random() < 0.4:
            inputs.append(self._constant(self.arrays.integers(-2, 3, CHANNELS)))
        if self.random.random() < 0.75:
            return self._sum_of_products("Conv", *inputs, pads=[size // 2] * 4)
        large = self._sum_of_products("ConvTranspose", *inputs, pads=[size // 2] * 4, strides=[2, 2])
        crop = ([0, 0], [2**30] * 2, [2, 3], [2, 2])
        name = self.sketch.Slice(large.name, *map(np.array, crop))
        return Value(name, large.array[..., ::2, ::2], large.scale[..., ::2, ::2], large.is_exact)

    def _matmul(self, x):
        return self._sum_of_products("MatMul", x, self._weights(self.shape[-1], self.shape[-1]))

    def _softmax(self, x):
        axis = self.choose([1, 3])
        if np.any(np.isnan(x.array) | (x.array == np.inf)) or np.any(x.array.max(axis) == -np.inf):
            return None
        # An error in a logit matters only where the logit is near the largest.
        counts = x.array + TOLERANCE * x.scale + 30 >= (x.array - TOLERANCE * x.scale).max(
            axis, keepdims=True
        )
        scale = 1 + 2 * np.where(counts, x.scale, 0).max(axis, keepdims=True)
        return self._apply("Softmax", x, scale=scale, is_exact=False, axis=axis)

    def _mean(self, x):
        axes = self.choose([(1,), (3,), (2, 3)])
        name = self.sketch.ReduceMean(x.name, np.array(axes))
        array = evaluate("ReduceMean", x.array, np.array(axes))
        return self._arithmetic("Sub", x, Value(name, array, x.scale.mean(axes, keepdims=True), False))

    def _pool(self, x):
        if not np.isfinite(x.array).all():
            return None
        op_type, window = self.choose(["MaxPool", "AveragePool"]), {"kernel_shape": [3, 3], "pads": [1] * 4}
        scale = evaluate("MaxPool", x.scale.astype(np.float32), **window)
        return self._apply(op_type, x, scale=scale, is_exact=op_type == "MaxPool", **window)

    def _arg_max(self, x):
        if not x.is_exact or np.isnan(x.array).any():
            return None
        best = self._apply("Cast", self._apply("ArgMax", x, axis=self.choose([1, 3])), to=TensorProto.FLOAT)
        return self._arithmetic("Mul", self.values[0], best)
