"""Sequences and optionals, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, numpy_helper

import weldnn
from onnx_format.sketch import Sketch, assert_same, session, value_type
from onnx_format.test_control import host_nodes, subgraph
from onnx_format.test_ranks import COUNTERS, choose, read_nodes
from weldnn.compat import onnxruntime as drop_in
from weldnn.tools.inputs import InputFiles
from weldnn.tools.outputs import named_arrays

SEQUENCE = (np.float32, None, "sequence")


def from_data(m, value):
    """An input, and integers from it that the reader cannot know."""
    source = m.input(value=value)
    return source, m.Cast(source, to=TensorProto.INT64)


def floats(*values):
    return [np.array(value, np.float32) for value in values]


def test_a_sequence_of_known_length_is_only_its_tensors(backend):
    m = Sketch(free=True)
    x, y = m.input("3", 4), m.input(2, 4)
    parts = m.SequenceInsert(m.SequenceInsert(m.SplitToSequence(y), x, -1), m.Neg(x))
    parts = m.SequenceErase(m.SequenceErase(m.SequenceInsert(parts, y, 0)), 1)
    parts = m.SequenceMap(parts, body=typed(subgraph(lambda b, part: [b.Exp(part)], (np.float32, None))))
    m.output(m.ConcatFromSequence(parts, axis=0), m.SequenceAt(parts, -2), m.SequenceLength(parts), parts)
    assert host_nodes(m) == []
    m.check(backend, feeds=[{x: m.array(7, 4)}])


def typed(body):
    for info in body.output:
        info.type.CopyFrom(value_type(np.float32, None))
    return body


@pytest.mark.opencl_variation(shapes=[[(2, 3), (), (4,)]])
@pytest.mark.parametrize("shapes", [[(2, 3)] * 3, [(2, 3), (0, 3), (4, 3)], [(2, 3), (), (4,)]])
def test_positions_from_data(backend, shapes):
    m = Sketch()
    source, position = from_data(m, 1)
    sequence = m.SequenceConstruct(*(m.input(value=m.array(*shape)) for shape in shapes))
    m.output(m.SequenceAt(sequence, position), m.SequenceErase(sequence, position))
    m.output(m.SequenceInsert(sequence, m.input(2, 3), position))
    model = m.check(backend, feeds=[{source: value} for value in floats(0, 2, -1, -3)])
    for value in floats(3, -4):
        with pytest.raises(weldnn.InputError, match=r"outside a sequence|out of range"):
            model.run(m.feeds | {source: value})


@pytest.mark.opencl_variation(free=[True])
@pytest.mark.parametrize(("axis", "free"), [(0, True), (1, False), (-1, True)])
def test_splitting_and_concatenating(backend, axis, free):
    m = Sketch(free=free)
    x = m.input("7", "7", "7")
    _, lengths = from_data(m, [2, 0, 4, 1])
    some = m.Compress(lengths, m.GreaterOrEqual(lengths, 0))
    for split, options in [
        (None, {}),
        (None, {"keepdims": 0}),
        (1, {"keepdims": 0}),
        (3, {}),
        (lengths, {}),
        (some, {}),
    ]:
        parts = m.SplitToSequence(x, split, axis=axis, **options)
        m.output(parts, m.ConcatFromSequence(parts, axis=axis, new_axis=int(split in (None, 1))))
    m.check(backend)


def test_a_split_into_ones_has_parts_of_known_shape(backend):
    """As PyTorch writes `repeat_interleave`."""
    m = Sketch(free=True)
    x, counts = m.input("3", 2), m.input("3", dtype=np.int64, value=[2, 0, 3])
    ones = m.ConstantOfShape(m.Shape(counts), value=numpy_helper.from_array(np.int64([1])))

    def repeat(b, row, count):
        return [b.Expand(row, b.Concat(count, [2], axis=0))]

    body = typed(subgraph(repeat, (np.float32, None), (np.int64, None)))
    parts = m.SequenceMap(m.SplitToSequence(x, ones), m.SplitToSequence(counts, ones), body=body)
    m.output(m.ConcatFromSequence(parts, axis=0)).check(backend)


def test_appending_in_a_loop_becomes_its_stacked_result(backend):
    m = Sketch(free=True)
    x = m.input("5", 2, 3)

    def step(b, trip, condition, state, states, joined):
        state = b.Tanh(b.Add(state, b.Gather(x, trip)))
        states = b.SequenceInsert(b.SequenceInsert(states, state), b.Neg(state))
        return [b.Less(b.SequenceLength(states), 90), state, states, b.Concat(joined, state, axis=1)]

    body = subgraph(step, *COUNTERS, (np.float32, None), SEQUENCE, (np.float32, None))
    first, trips = m.input(2, 3), m.Squeeze(m.Shape(x, end=1))
    _, states, joined = m.Loop(trips, True, first, m.SequenceConstruct(first), first, body=body, outputs=3)
    m.output(states, joined, m.SequenceAt(states, -1), m.ConcatFromSequence(states, axis=1))
    m.output(m.ConcatFromSequence(states, axis=-1, new_axis=1))
    (loop,) = read_nodes(m, "Loop")
    assert [each.type.size for each in loop.outputs[: loop.op.carried]] == [6, 0]
    m.check(backend, feeds=[{x: m.array(length, 2, 3)} for length in (0, 1, 70)])


def test_a_long_loop_of_appends_takes_linear_time():
    """If each trip copied the sequence, this would move terabytes."""
    m = Sketch(free=True)
    x = m.input("400000", 8)

    def step(b, trip, condition, rows):
        return [condition, b.SequenceInsert(rows, b.Neg(b.SequenceAt(parts, trip)))]

    parts = m.SplitToSequence(x)
    rows = m.Loop(m.SequenceLength(parts), True, m.SequenceEmpty(), body=subgraph(step, *COUNTERS, SEQUENCE))
    (result,) = (
        weldnn.load(m.output(m.ConcatFromSequence(rows, axis=0)).data(), ["cpu"]).run(m.feeds).values()
    )
    np.testing.assert_array_equal(result, -m.feeds[x])


def test_an_optional_that_a_loop_fills(backend):
    m = Sketch()
    x = m.input(40, 3)
    source, trips = from_data(m, 40)

    def step(b, trip, condition, best):
        row = b.Gather(x, trip)
        larger = choose(
            b, b.OptionalHasElement(best), lambda b: [b.Max(b.OptionalGetElement(best), row)], lambda b: [row]
        )
        return [condition, b.Optional(larger)]

    body = subgraph(step, *COUNTERS, (np.float32, [3], "optional"))
    best = m.Loop(trips, True, m.Optional(type=value_type(np.float32, [3])), body=body)
    m.output(best, m.OptionalHasElement(best)).check(
        backend, feeds=[{source: value} for value in floats(0, 1)]
    )
    model = m.output(m.OptionalGetElement(best)).check(backend)
    with pytest.raises(weldnn.InputError, match="the optional is empty"):
        model.run(m.feeds | {source: np.float32(0)})


def containers_model():
    m = Sketch()
    images = m.given([m.array(2, 3), m.array(5, 3)], np.float32, ["height", 3], "sequence")
    shift = m.given(m.array(3), np.float32, [3], "optional")
    more = m.given([m.array(2), m.array()], np.float32, None, "optional sequence")
    added = choose(
        m, m.OptionalHasElement(shift), lambda b: [b.OptionalGetElement(shift)], lambda b: [b.stored(1.0)]
    )
    body = typed(
        subgraph(lambda b, image, added: [b.Softmax(b.Mul(image, added))], *[(np.float32, None)] * 2)
    )
    m.output(m.SequenceMap(images, added, body=body), m.Identity(shift), m.Identity(more))
    return m, [{images: []}, {images: [m.array(3), m.array(2, 4, 3)]}, {shift: None, more: None}, {more: []}]


@pytest.mark.opencl_variation
def test_lists_and_none_as_inputs_and_outputs(backend):
    m, feeds = containers_model()
    model = m.check(backend, feeds=feeds)
    assert [(info.is_sequence, info.is_optional) for info in model.inputs] == [
        (True, False),
        (False, True),
        (True, True),
    ]


def test_the_drop_in_describes_and_runs_lists_and_none():
    m, _ = containers_model()
    ours, judge = drop_in.InferenceSession(m.data()), session(m.data())
    assert [(each.type, each.shape) for each in ours.get_inputs()] == [
        (each.type, each.shape) for each in judge.get_inputs()
    ]
    for feed in (m.feeds, dict([next(iter(m.feeds.items()))])):
        assert_same(ours.run(None, feed), judge.run(None, feed))


def test_a_new_length_or_shape_compiles_nothing(monkeypatch):
    m = Sketch()
    parts = m.given([m.array(2, 3)], np.float32, None, "sequence")
    model = m.output(m.ConcatFromSequence(parts, axis=0)).check("cpu")
    monkeypatch.setattr("weldnn.runtime.variants.Variants._obtain", None)
    for arrays in ([m.array(1, 5)] * 4, [m.array(7, 2), m.array(0, 2)]):
        np.testing.assert_array_equal(*model.run(arrays).values(), np.concatenate(arrays))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.zeros((2, 3), np.float32), "wanted a list of arrays"),
        (None, "is missing"),
        ([np.zeros((2, 3), np.int8)], "has type int8"),
        ([np.zeros((1,) * 9, np.float32)], "rank 9"),
        ([], "empty sequence"),
        (floats([[1, 2]], [[1, 2, 3]]), "differ in shape"),
        (floats([[1]], [2]), "differ in shape"),
        (floats([2], [[1]]), "differ in shape"),
    ],
)
def test_a_bad_list_is_an_input_error(value, message):
    m = Sketch()
    m.output(m.ConcatFromSequence(m.given(None, np.float32, [None, None], "sequence"), axis=0))
    with pytest.raises(weldnn.InputError, match=message):
        weldnn.load(m.data(), ["cpu"]).run(value)


def test_commands_take_and_name_the_arrays_of_sequences():
    m = Sketch()
    parts = m.given(None, np.float32, [2], "sequence")
    m.output(m.SequenceInsert(parts, m.Neg(m.SequenceAt(parts, 0))))
    model = weldnn.load(m.data())
    arrays = named_arrays(model.run(InputFiles(model.interface, [(None, "3")]).read()))
    assert {name: array.tolist() for name, array in arrays.items()} == {
        f"{m.outputs[0]}[0]": [3, 3],
        f"{m.outputs[0]}[1]": [-3, -3],
    }


def test_out_cannot_hold_a_list():
    m = Sketch()
    m.output(m.SplitToSequence(m.input(2)))
    with pytest.raises(weldnn.InputError, match="is no array"):
        weldnn.load(m.data(), ["cpu"]).run(m.feeds, out=np.zeros(2, np.float32))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m, x: m.Neg(m.SequenceConstruct(x)), "input 0 is a sequence, wanted a tensor"),
        (lambda m, x: m.SequenceLength(x), "input 0 cannot have type float32"),
        (
            lambda m, x: m.SequenceInsert(m.SequenceEmpty(dtype=TensorProto.INT8), x),
            "int8 cannot hold float32",
        ),
        (
            lambda m, x: m.SequenceAt(m.SequenceConstruct(x), 1),
            "position 1 is outside a sequence of length 1",
        ),
        (lambda m, x: m.SequenceErase(m.SequenceEmpty()), "empty sequence"),
        (lambda m, x: m.SplitToSequence(x, [1, 1]), "wanted a total of 3"),
        (lambda m, x: m.SplitToSequence(x, 0), "parts have length 0"),
    ],
)
def test_an_invalid_use_is_refused(build, message):
    m = Sketch()
    with pytest.raises(weldnn.InvalidModelError, match=message):
        weldnn.load(m.output(build(m, m.input(3))).data(), ["reference"])


class Edits:
    """Random changes to a sequence of matrices of 3 columns, which never becomes empty."""

    def __init__(self, random, x):
        self.random, self.x = random, x

    def number(self, m, sequence, count):
        """From the data, and below `count`."""
        row = m.ReduceSum(m.SequenceAt(sequence, self.random.choice([0, -1])), [0], keepdims=0)
        return m.Mod(m.ArgMax(m.Add(row, [0.0, 0.013, 0.029]), keepdims=0), count)

    def position(self, m, sequence):
        return self.random.choice([0, -1, None]) or self.number(m, sequence, m.SequenceLength(sequence))

    def element(self, m, sequence):
        kind = self.random.randrange(4)
        if kind == 0:
            return m.Sin(m.SequenceAt(sequence, self.position(m, sequence)))
        if kind == 1:
            return m.Slice(
                m.ConcatFromSequence(sequence, axis=0), [0], m.Add(self.number(m, sequence, 3), [1])
            )
        return m.Mul(self.x, self.random.uniform(-1, 1))

    def edited(self, m, sequence, depth):
        for _ in range(self.random.randint(1, 2)):
            sequence = self.random.choice(
                [self.append, self.insert, self.replace] + [self.branch, self.loop, self.map] * depth
            )(m, sequence, depth - 1)
        return sequence

    def append(self, m, sequence, depth):
        return m.SequenceInsert(sequence, self.element(m, sequence))

    def insert(self, m, sequence, depth):
        return m.SequenceInsert(sequence, self.element(m, sequence), self.position(m, sequence))

    def replace(self, m, sequence, depth):
        return m.SequenceErase(self.append(m, sequence, depth), self.position(m, sequence))

    def branch(self, m, sequence, depth):
        def build(b):
            return [self.edited(b, sequence, depth) if self.random.random() < 0.7 else sequence]

        return choose(m, m.Equal(self.number(m, sequence, 2), 0), build, build)

    def loop(self, m, sequence, depth):
        body = subgraph(
            lambda b, trip, go, carried: [go, self.edited(b, carried, depth)], *COUNTERS, SEQUENCE
        )
        return m.Loop(self.random.choice([2, self.number(m, sequence, 3)]), True, sequence, body=body)

    def map(self, m, sequence, depth):
        return m.SequenceMap(
            sequence, body=typed(subgraph(lambda b, each: [b.Cos(each)], (np.float32, None)))
        )


@pytest.mark.opencl_variation
@settings(max_examples=5)
@given(random=st.randoms(use_true_random=True))
def test_random_edits(backend, random):
    m = Sketch(free=random.random() < 0.5)
    x = m.input("2", 3)
    first = (
        m.SequenceConstruct(x) if random.random() < 0.5 else m.SplitToSequence(x, random.choice([None, 2]))
    )
    sequence = Edits(random, x).edited(m, first, random.choice([1, 2]))
    m.output(sequence, m.ConcatFromSequence(sequence, axis=0))
    m.check(backend, 1e-4, feeds=[{x: m.array(rows if m.free else 2, 3)} for rows in (1, 3, 5)])
