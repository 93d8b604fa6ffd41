"""Random graphs with free sizes, run with each size 0, 1 or large, against ONNX Runtime.

To search further: pytest tests/runtime/test_random_sizes.py --hypothesis-profile=explore
"""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import helper
from onnx_format.sketch import Sketch, session
from support import assert_close, random_array, run_guarded

import weldnn

from .models import counting_compilations

_NAMES = ("rows", "columns", "past", "others")
_CHANNELS = 8
_WHOLE = np.iinfo(np.int64).max


class Drawing(Sketch):
    """Each step keeps a tensor of [rows, columns, channels], and may change its first two sizes."""

    def free_input(self, *shape):
        name = f"input{len(self.inputs)}"
        self.inputs.append(helper.make_tensor_value_info(name, 1, shape))
        return name

    def size(self, x, axis):
        return self.Shape(x, start=axis, end=axis + 1)

    def like(self, x, source, axes):
        """`source`, cut or padded with zeros to the sizes that `x` has on these axes."""
        for axis in axes:
            wider = self.Pad(source, self.Concat([0], self.size(x, axis), axis=0), None, [axis])
            source = self.Slice(wider, [0], self.size(x, axis), [axis])
        return source


def _dense(m, x):
    return m.Relu(m.MatMul(x, m.array(_CHANNELS, _CHANNELS)))


def _convolution(m, x):
    wide = m.Pad(m.Transpose(x, perm=[0, 2, 1]), [0, 0, 1, 0, 0, 2])
    return m.Transpose(m.Conv(wide, m.array(_CHANNELS, _CHANNELS, 3), strides=[2]), perm=[0, 2, 1])


def _past(m, x):
    return m.Concat(m.like(x, m.free_input("rows", "past", _CHANNELS), [0]), x, axis=1)


def _attention(m, x):
    keys = _past(m, x)
    return m.MatMul(m.Softmax(m.MatMul(x, m.Transpose(keys, perm=[0, 2, 1]))), keys)


def _row_bias(m, x):
    return m.Add(x, m.free_input("others", 1, _CHANNELS))


def _full_product(m, x):
    return m.Mul(m.like(x, m.free_input("others", "columns", _CHANNELS), [1]), x)


def _column_sums(m, x):
    return m.Add(x, m.ReduceSum(x, [1]))


def _second_half(m, x):
    return m.Slice(x, m.Div(m.Sub(m.size(x, 1), [3]), [2]), [_WHOLE], [1])


def _first_column(m, x):
    return m.Sub(x, m.Slice(x, [0], [1], [1]))


def _flattened(m, x):
    flat = m.Reshape(x, m.Concat(m.Mul(m.size(x, 0), m.size(x, 1)), [_CHANNELS], axis=0), allowzero=1)
    return m.Reshape(m.Tanh(flat), m.Shape(x), allowzero=1)


def _hits(m, x):
    return m.Compress(x, m.Greater(m.ReduceSum(x, [0, 2], keepdims=0), 0.5), axis=1)


def _branch(m, x):
    sides = {"then_branch": Sketch(), "else_branch": Sketch()}
    sides["then_branch"].output(sides["then_branch"].Neg(x))
    sides["else_branch"].output(sides["else_branch"].Abs(x))
    return m.If(m.Equal(m.size(x, 0), [1]), **{name: side.graph() for name, side in sides.items()})


_STEPS = (
    *(_dense, _convolution, _past, _attention, _row_bias, _full_product, _column_sums),
    *(_second_half, _first_column, _flattened, _hits, _branch),
)
# For each name: 0, 1, a size that grows from run to run, or the same as the rows have.
_patterns = st.fixed_dictionaries(
    {name: st.sampled_from([0, 1, "large"] if name != "others" else [1, "rows"]) for name in _NAMES}
)


def _feed(m, pattern, run):
    large = {"rows": 2 + run, "columns": 41 + 6 * run, "past": 5 + 7 * run}
    sizes = {name: large[name] if pattern[name] == "large" else pattern[name] for name in _NAMES}
    sizes["others"] = sizes["rows"] if pattern["others"] == "rows" else 1
    shapes = {
        info.name: [sizes.get(size.dim_param, size.dim_value) for size in info.type.tensor_type.shape.dim]
        for info in m.inputs
    }
    return {name: random_array(m.random, shape) for name, shape in shapes.items()}


@pytest.mark.usefixtures("cache_folder")
@settings(max_examples=settings.default.max_examples // 2)
@given(st.lists(st.sampled_from(_STEPS), min_size=1, max_size=3), st.lists(_patterns, min_size=2, max_size=3))
def test_each_case_is_right_and_compiles_once(backend, steps, patterns):
    m = Drawing()
    x = m.free_input("rows", "columns", _CHANNELS)
    for step in steps:
        x = step(m, x)
    data = m.output(x).data()
    model, judge, judged = weldnn.load(data, [backend], threads=2), session(data), 0
    assert not model.plan.deferred
    for pattern in patterns:
        counts = []
        for run in range(3):
            feed = _feed(m, pattern, run)
            try:
                (expected,) = judge.run(None, feed)
            except Exception:
                # ONNX Runtime refuses some empty tensors.
                continue
            with counting_compilations() as compiled:
                assert_close(run_guarded(model, feed, {x: expected})[x], expected, 1e-4)
            counts.append(compiled.call_count)
        assert not any(counts[1:]), pattern
        judged += len(counts)
    assume(judged)
