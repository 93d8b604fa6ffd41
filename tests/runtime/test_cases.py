"""Sizes that need other code get it once for their case, and most need none. ONNX Runtime is the judge."""

import numpy as np
import pytest
from onnx_format.sketch import Sketch
from tflite_writer import ModelWriter

import weldnn

from .models import agrees_with_onnx_runtime, counting_compilations, noise, onnx_bytes

BROADCASTING = onnx_bytes("g (float[n] a, float[m] b) => (float[?] y) { y = Sub(a, b) }")
SQUEEZED_IF_ONE = """
    size = Shape<start = 1>(x)
    is_one = Equal(size, one)
    y = If(is_one) <
        then_branch = squeezed () => (float[?] a) { a = Squeeze(x, one) },
        else_branch = kept () => (float[?, ?] b) { b = %s(x) }
    >"""
ATTENTION_WITH_A_PAST = onnx_bytes(
    """g (float[batch, length, 8] x, float[batch, 2, past, 4] cache, float[batch, total] mask)
            => (float[?, ?, ?, ?] y, float[?, ?, ?, ?] keys) {
        projected = MatMul(x, w)
        split = Reshape(projected, heads)
        new = Transpose<perm = [0, 2, 1, 3]>(split)
        keys = Concat<axis = 2>(cache, new)
        turned = Transpose<perm = [0, 1, 3, 2]>(keys)
        scores = MatMul(new, turned)
        spread = Unsqueeze(mask, middle)
        masked = Add(scores, spread)
        weights = Softmax(masked)
        y = MatMul(weights, keys)
    }""",
    w=noise(8, 8),
    heads=[0, 0, -1, 4],
    middle=[1, 2],
)


def compilations(data, backend, feeds):
    """For each feed in turn, how many programs its run compiled."""
    model, counts = weldnn.load(data, [backend]), []
    for feed in feeds:
        with counting_compilations() as compiled:
            agrees_with_onnx_runtime(model, data, {name: np.asarray(value) for name, value in feed.items()})
        counts.append(compiled.call_count)
    return counts


def test_one_program_takes_a_past_of_any_length(backend, cache_folder):
    feeds = [
        {"x": noise(batch, length, 8), "cache": noise(batch, 2, past, 4), "mask": noise(batch, past + length)}
        for batch, length, past in [(1, 5, 0), (1, 1, 5), (1, 1, 6), (1, 19, 0), (2, 1, 0), (3, 2, 1)]
    ]
    assert not any(compilations(ATTENTION_WITH_A_PAST, backend, feeds))


def test_a_flag_among_the_inputs_has_both_branches_compiled(backend, cache_folder):
    data = onnx_bytes(
        """g (float[n] x, float[past] cache, bool[1] has_past) => (float[?] y) {
            y = If(has_past) <
                then_branch = later () => (float[?] a) { a = Concat<axis = 0>(cache, x) },
                else_branch = first () => (float[?] b) { b = Neg(x) }
            >
        }"""
    )
    feeds = [{"x": noise(n), "cache": noise(past), "has_past": [past > 0]} for n, past in [(3, 0), (1, 3)]]
    assert compilations(data, backend, feeds) == [0, 0]


def test_a_one_that_broadcasts_is_one_case(backend, cache_folder):
    pairs = [(5, 5), (0, 0), (1, 1), (5, 1), (9, 1), (0, 1), (1, 4), (1, 7), (3, 3)]
    feeds = [{"a": noise(n), "b": noise(m, seed=1)} for n, m in pairs]
    assert compilations(BROADCASTING, backend, feeds) == [0, 0, 0, 1, 0, 0, 1, 0, 0]


def test_another_process_finds_each_case_in_the_cache(cache_folder):
    feeds = [{"a": noise(n), "b": noise(m)} for n, m in [(5, 1), (1, 4), (1, 8), (2, 1)]]
    assert compilations(BROADCASTING, "cpu", feeds[:2]) == [1, 1]
    assert compilations(BROADCASTING, "cpu", feeds[2:]) == [0, 0]


def test_shapes_that_do_not_broadcast_compile_nothing(cache_folder):
    model = weldnn.load(BROADCASTING)
    with counting_compilations() as compiled, pytest.raises(weldnn.InputError, match="do not broadcast"):
        model.run({"a": noise(2), "b": noise(3)})
    assert compiled.call_count == 0


@pytest.mark.parametrize("node", ["Add(x, mask)", "Expand(mask, shape)"])
def test_a_mask_may_have_a_batch_of_one(node, backend, cache_folder):
    header = "g (float[n, 3, 5] x, float[m, 1, 5] mask) => (float[?, ?, ?] y)"
    data = onnx_bytes(f"{header} {{ shape = Shape(x) y = {node} }}")
    feeds = [{"x": noise(n, 3, 5), "mask": noise(m, 1, 5, seed=1)} for n, m in [(2, 2), (4, 1), (1, 1)]]
    assert not any(compilations(data, backend, feeds))


@pytest.mark.parametrize(
    "node", ["MatMul(a, b)", 'Einsum<equation = "...ij,...jk->...ik">(a, b)', "Where(positive, a, b)"]
)
def test_a_one_broadcasts_in_other_operators(node, backend, cache_folder):
    header = "g (float[n, 3, 3] a, float[m, 3, 3] b) => (float[?, ?, ?] y)"
    data = onnx_bytes(f"{header} {{ positive = Greater(a, zero) y = {node} }}", zero=np.float32(0))
    feeds = [{"a": noise(n, 3, 3), "b": noise(m, 3, 3, seed=1)} for n, m in [(2, 2), (1, 2), (1, 5)]]
    assert compilations(data, backend, feeds) == [0, 1, 0]


def test_axes_of_one_name_may_differ(cache_folder):
    data = onnx_bytes("g (float[n, n] x) => (float[?, ?] y) { y = Transpose(x) }")
    feeds = [{"x": noise(*shape)} for shape in [(2, 2), (2, 3), (7, 4), (5, 5)]]
    assert compilations(data, "cpu", feeds) == [0, 1, 0, 0]


def test_an_empty_axis_that_needs_other_code_is_one_case(backend, cache_folder):
    data = onnx_bytes("g (float[n, m] x) => (float[?, ?] y) { y = Slice(x, zero, one) }", zero=[0], one=[1])
    feeds = [{"x": noise(*shape)} for shape in [(3, 2), (3, 0), (0, 2), (0, 9), (1, 1)]]
    assert compilations(data, backend, feeds) == [0, 0, 1, 0, 0]


@pytest.mark.parametrize(
    "arithmetic",
    [
        "less = Sub(size, three) count = Div(less, two)",
        "less = Sub(three, size) half = Div(less, two) count = Neg(half)",
        "less = Sub(size, three) count = Mod<fmod = 1>(less, three)",
        "odd = Mod(size, two) is_odd = Cast<to = 9>(odd) count = Where(is_odd, three, size)",
        "big = Greater(size, three) flag = Cast<to = 7>(big) count = Add(flag, two)",
        "less = Sub(three, size) count = Abs(less)",
        "real = Cast<to = 1>(size) root = Sqrt(real) count = Cast<to = 7>(root)",
    ],
)
def test_size_arithmetic(arithmetic, backend, cache_folder):
    body = f"size = Shape(x) {arithmetic} shape = Concat<axis = 0>(count, size) y = Expand(x, shape)"
    data = onnx_bytes(f"g (float[n] x) => (float[?, ?] y) {{ {body} }}", two=[2], three=[3])
    assert not any(compilations(data, backend, [{"x": noise(n)} for n in (3, 4, 5, 8, 17, 50)]))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("opset", [9, 10, 13])
def test_resize_scales_that_are_quotients_of_sizes(opset, mode, backend, cache_folder):
    m = Sketch(opset, free=True)
    x, like = m.input(1, 2, "4", "5"), m.input(1, 2, "8", "20")
    scales = m.Div(*(m.Cast(m.Shape(each), to=1) for each in (like, x)))
    resize = m.Upsample if opset == 9 else m.Resize
    data = m.output(resize(x, *[None] * (opset > 10), scales, mode=mode)).data()
    shapes = [((4, 5), (8, 20)), ((8, 4), (12, 7)), ((1, 2), (3, 2))]
    feeds = [{x: noise(1, 2, *old), like: noise(1, 2, *new)} for old, new in shapes]
    assert not any(compilations(data, backend, feeds))


def test_a_division_of_sizes_rounds_towards_zero(backend):
    body = "size = Shape(x) less = Sub(size, five) y = Div(less, two)"
    data = onnx_bytes(f"g (float[n] x) => (int64[1] y) {{ {body} }}", two=[2], five=[5])
    assert sum(compilations(data, backend, [{"x": noise(n)} for n in (8, 4, 2, 5, 1)])) <= 1


def test_a_branch_on_a_size_is_compiled_once_for_each_side(backend, cache_folder):
    data = onnx_bytes(f"g (float[n, m] x) => (float[?] y) {{ {SQUEEZED_IF_ONE % 'Neg'} }}", one=[1])
    assert not weldnn.load(data, [backend]).plan.deferred
    feeds = [{"x": noise(*shape)} for shape in [(3, 2), (3, 1), (8, 1), (5, 7)]]
    assert compilations(data, backend, feeds) == [0, 1, 0, 0]


def test_a_branch_on_a_number_is_compiled_once_for_each_side(cache_folder):
    data = onnx_bytes(
        """g (float[n] x, int64 step) => (float[?] y) {
            is_first = Equal(step, zero)
            y = If(is_first) <
                then_branch = first () => (float[?] a) { a = Abs(x) },
                else_branch = later () => (float[?] b) { b = Neg(x) }
            >
        }""",
        zero=0,
    )
    assert weldnn.load(data).plan.deferred == "the value of input 'step' decides a branch or a rank"
    assert compilations(data, "cpu", [{"x": noise(n + 2), "step": n} for n in range(5)]) == [1, 1, 0, 0, 0]


def test_a_free_rank_is_compiled_once_for_each_rank(cache_folder):
    data = onnx_bytes("g (float[] x) => (float[] y) { y = Neg(x) }")
    assert weldnn.load(data).plan.deferred == "the rank of input 'x' is free"
    feeds = [{"x": noise(*shape)} for shape in [(3, 2), (5, 1), (4,), (9,), (), (2, 2)]]
    assert compilations(data, "cpu", feeds) == [1, 0, 1, 0, 1, 0]


def test_only_the_size_that_must_be_known_is_compiled_in(cache_folder):
    data = onnx_bytes("g (float[batch, n, 1] x) => (float[?, ?, 2] y) { y = DFT(x) }")
    assert weldnn.load(data).plan.deferred == "it needs code for each size of axis 1 of 'x'"
    feeds = [{"x": noise(batch, n, 1)} for batch, n in [(1, 8), (3, 8), (2, 6), (5, 6), (4, 8)]]
    assert compilations(data, "cpu", feeds) == [1, 0, 1, 0, 0]


def test_sizes_in_a_small_input_compile_nothing(backend, cache_folder):
    data = onnx_bytes("g (float[9, 2] x, int64[1] a, int64[1] b) => (float[?, 2] y) { y = Slice(x, a, b) }")
    bounds = [(0, 4), (2, 3), (5, 5), (3, 100), (1, -1), (2, -4), (1, 2**63 - 1), (4, 2**63 - 1)]
    feeds = [{"x": noise(9, 2), "a": [start], "b": [end]} for start, end in bounds]
    assert compilations(data, backend, feeds) == [0, 0, 0, 0, 1, 0, 1, 0]


def test_a_count_of_hits_broadcasts(backend, cache_folder):
    data = onnx_bytes(
        """g (float[n] x, float[n] z) => (float[?] y) {
            x_hits = Greater(x, zero)
            z_hits = Greater(z, zero)
            a = Compress(x, x_hits)
            b = Compress(z, z_hits)
            difference = Sub(a, b)
            y = Mul(difference, b)
        }""",
        zero=np.float32(0),
    )

    def hits(count):
        return np.float32(count - 0.5) - np.arange(40, dtype=np.float32)

    feeds = [{"x": hits(a), "z": 2 * hits(b)} for a, b in [(3, 3), (1, 37), (37, 1), (0, 1), (1, 0), (1, 1)]]
    assert not any(compilations(data, backend, feeds))
    model = weldnn.load(data, [backend])
    with counting_compilations() as compiled, pytest.raises(weldnn.InputError, match="do not broadcast"):
        model.run({"x": hits(2), "z": hits(3)})
    assert compiled.call_count == 0


@pytest.mark.parametrize(
    ("node", "shapes"),
    [
        ("Expand(x, shape)", [(2, 3, 4), (2, 1, 1), (1, 5, 4), (1, 0, 1), (1, 1, 1)]),
        ("Reshape(x, shape)", [(4, 2, 1), (-1, 2, 2), (1, -1, 2), (0, -1, 1), (1, 2, 0), (2, 2, -1)]),
        ("Reshape<allowzero = 1>(x, shape)", [(4, 2, 1), (1, 1, -1)]),
    ],
)
def test_shapes_from_data(node, shapes, backend, cache_folder):
    header = "g (float[2, 1, 4] x, float[3] real) => (float[?, ?, ?] y)"
    data = onnx_bytes(f"{header} {{ shape = Cast<to = 7>(real) y = {node} }}")
    assert not any(
        compilations(data, backend, [{"x": noise(2, 1, 4), "real": np.float32(s)} for s in shapes])
    )
    for shape in [(-1, -1, 2), (3, 1, 4), (-2, 2, -2)]:
        with pytest.raises(weldnn.InputError):
            weldnn.load(data, [backend]).run({"x": noise(2, 1, 4), "real": np.float32(shape)})


def test_the_known_part_of_a_shape_from_data_stays_known():
    """PyTorch writes `x.expand(n, -1)` in this way."""
    data = onnx_bytes(
        """g (float[1, 3] x, int64[20] counts) => (float[?, ?] y) {
            most = ReduceMax(counts)
            given = Concat<axis = 0>(most, minus_one)
            is_kept = Equal(given, minus_one)
            shape = Where(is_kept, one, given)
            y = Expand(x, shape)
        }""",
        minus_one=[-1],
        one=[1],
    )
    assert weldnn.load(data).outputs[0].shape == (None, 3)
    assert compilations(data, "cpu", [{"x": noise(1, 3), "counts": np.arange(20) % 3}]) == [0]


def test_a_tflite_squeeze_finds_a_free_size_of_one():
    writer = ModelWriter()
    writer.output(writer.add("SQUEEZE", [writer.input((2, 3), name="x")]))
    model = weldnn.load(writer.to_bytes(), shapes={"x": (None, 3)})
    for batch in (4, 1, 2):
        np.testing.assert_array_equal(
            *model.run(noise(batch, 3)).values(), noise(batch, 3).squeeze(), strict=True
        )


def test_an_unknown_operator_in_either_branch_is_refused_on_loading():
    body = SQUEEZED_IF_ONE.replace("Squeeze(x, one)", "Mystery(x)") % "Neg"
    data = onnx_bytes(f"g (float[n, m] x) => (float[?] y) {{ {body} }}", one=[1])
    with pytest.raises(weldnn.UnsupportedModelError, match="Mystery"):
        weldnn.load(data)
    assert weldnn.load(data, shapes={"x": (3, 2)}).outputs[0].shape == (3, 2)


def test_what_follows_a_wait_for_the_inputs_is_refused_on_loading():
    m = Sketch(free=True)
    summed = m.ReduceSum(m.input("4", "5", 1), m.input(value=[0], dtype=np.int64))
    m.output(m.DFT(m.Compress(summed, m.input("5", dtype=bool), axis=1)))
    with pytest.raises(weldnn.UnsupportedModelError, match="depends on data"):
        weldnn.load(m.data())


def test_a_size_from_data_that_only_a_kernel_needs_is_refused_on_loading():
    """A mean in fixed point has its count compiled in."""
    m, encoding = Sketch(free=True), (0.1, np.int8(0))
    hits = m.Compress(m.input("6", 4, dtype=np.int8), m.input("6", dtype=bool), axis=0)
    m.output(m.QuantizeLinear(m.ReduceMean(m.DequantizeLinear(hits, *encoding), [0]), *encoding))
    with pytest.raises(weldnn.UnsupportedModelError, match="depends on data"):
        weldnn.load(m.data(), rounding="fixed_point")
