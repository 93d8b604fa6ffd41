"""Damages small models of both formats, and sees what loading and running them does.

Case n is the same on every run. The cases run in forked children, so that a signal or a hang names its case.
"""

import collections
import functools
import itertools
import json
import math
import os
import random
import resource
import signal
import time
import traceback
import warnings

import numpy as np
import onnx
from tflite_writer import RELU6, ModelWriter, Type

import weldnn
from weldnn.errors import NeedsInputValue, NeedsStaticShapes
from weldnn.formats import read_model
from weldnn.formats.request import ReadRequest

from .models import noise, onnx_bytes
from .process import megabytes

_HANG_SECONDS = 30
# A damaged size can ask for a valid but enormous model, which is compiled and not run.
_LARGEST_RUN = 1 << 24
_AWKWARD = (0, 1, 2, 3, 5, -1, -2, 127, 128, 255, 65535, 2**24, 2**31 - 1, -(2**31))
_AWKWARD_FLOATS = (0.0, -1.0, 1e-42, 1e30, math.inf, math.nan)


def _integers(*shape, dtype=np.int8):
    return (noise(*shape) * 40).astype(dtype)


def _quantised_tflite():
    model, kind = ModelWriter(), Type(np.int8, 0.05, 3)
    window = {"stride_h": 1, "stride_w": 2}
    x = model.input((1, 4, 5, 2), kind)
    weights, bias = model.constant(_integers(2, 2, 2, 2), [0.1, 0.2]), _integers(2, dtype=np.int32)
    bias = model.constant(bias, [0.005, 0.01])
    y = model.add("CONV_2D", [x, weights, bias], fused_activation_function=RELU6, **window)
    weights = model.constant(_integers(1, 3, 3, 2), [0.1, 0.2], axis=3)
    y = model.add(
        "ADD",
        [y, model.add("DEPTHWISE_CONV_2D", [y, weights, bias], depth_multiplier=1, stride_h=1, stride_w=1)],
    )
    y = model.add("AVERAGE_POOL_2D", [y], filter_height=2, filter_width=2, **window)
    y = model.add(
        "FULLY_CONNECTED", [model.add("RESHAPE", [y, [-1, 4]]), model.constant(_integers(3, 4), 0.1), None]
    )
    model.output(model.add("SOFTMAX", [y], Type(np.int8, 1 / 256, -128), beta=1.0))
    return model.to_bytes()


def _moving_tflite():
    model = ModelWriter()
    x, ids = model.input((1, 3, 4, 2)), model.input((2,), np.int32)
    y = model.add("TRANSPOSE", [model.add("PAD", [x, [[0, 0], [1, 0], [0, 2], [0, 0]]]), [0, 2, 1, 3]])
    y = model.add("STRIDED_SLICE", [y, [0, 1, 3, 0], [1, 5, 0, 2], [1, 2, -1, 1]])
    y = model.add("GATHER", [model.add("RESIZE_BILINEAR", [y, [3, 4]]), ids], axis=2)
    y = model.add("MEAN", [model.add("CONCATENATION", [y, y], axis=-1), [1, 2]])
    model.output(*model.add("TOPK_V2", [y, np.int32(2)], [Type(), Type(np.int32)]))
    return model.to_bytes()


def _looping_tflite():
    model = ModelWriter()
    test, body = model.subgraph(), model.subgraph()
    count, _ = test.input((), np.int32), test.input((2,))
    test.output(test.add("LESS", [count, np.int32(3)], Type(np.bool_)))
    count, value = body.input((), np.int32), body.input((2,))
    body.output(body.add("ADD", [count, np.int32(1)]), body.add("TANH", [value]))
    start, kinds = [model.input((), np.int32), model.input((2,))], [Type(np.int32), Type(shape=(2,))]
    model.output(*model.add("WHILE", start, kinds, cond_subgraph_index=1, body_subgraph_index=2))
    return model.to_bytes()


@functools.cache
def originals():
    convolutional = """g (float[n, 2, 5, 4] x) => (float[n, 2] y) {
        a = Conv<pads = [1, 0, 1, 1], strides = [2, 1], group = 2>(x, w, b)
        c = BatchNormalization(a, b, b, b, v)
        d = MaxPool<kernel_shape = [2, 2], ceil_mode = 1>(c)
        e = Resize<mode = "linear">(d, "", s)
        f = GlobalAveragePool(e) h = Flatten(f) y = Gemm<transB = 1>(h, m, b) }"""
    attending = """g (int64[1, t] ids) => (float[1, t, 2] y) {
        a = Gather(m, ids) c = LayerNormalization(a, b, b) d = Transpose<perm = [0, 2, 1]>(c) e = MatMul(c, d)
        f = Softmax<axis = -1>(e) h = MatMul(f, a) s = Shape(h)
        i = Reshape(h, s) j = Slice(i, z, o, o) y = Add(i, j) }"""
    quantised = """g (uint8[1, 2, 3, 3] x) => (uint8[1, 2, 2, 2] y) {
        a = DequantizeLinear(x, s, z) c = DequantizeLinear<axis = 0>(w, t) d = Conv(a, c) e = Relu(d)
        y = QuantizeLinear(e, s, z) }"""
    branching = """g (float[2, 1, 2] x) => (float[?, ?] y, int64[?, ?] p) {
        a, h = GRU<hidden_size = 1>(x, w, r) c = IsNaN(h) p = NonZero(a)
        y = If(c) <then_branch = t () => (float[?, ?] u) { u = Flatten(x) },
                   else_branch = e () => (float[?, ?] v) { v = Flatten<axis = 2>(a) }> }"""
    pair, square = noise(2), noise(2, 2)
    return [
        _quantised_tflite(),
        onnx_bytes(
            convolutional, w=noise(2, 1, 2, 2), b=pair, v=pair**2, s=np.float32([1, 1, 2, 1.5]), m=square
        ),
        _moving_tflite(),
        onnx_bytes(attending, m=square, b=pair, z=np.int64([0]), o=np.int64([1])),
        _looping_tflite(),
        onnx_bytes(quantised, s=np.float32(0.1), z=np.uint8(9), w=_integers(2, 2, 2, 2), t=pair**2),
        onnx_bytes(branching, w=noise(1, 3, 2), r=noise(1, 3, 1)),
    ]


def _numeric_fields(message):
    """Each number in a protocol buffer, as its holder and its key there."""
    for field, value in message.ListFields():
        is_list = not isinstance(value, int | float | str | bytes) and not hasattr(value, "ListFields")
        for place, item in enumerate(value if is_list else [value]):
            if hasattr(item, "ListFields"):
                yield from _numeric_fields(item)
            elif isinstance(item, int | float):
                yield (value, place, item) if is_list else (message, field.name, item)


def _with_another_field(data, chance):
    """Most changed bytes only break a protocol buffer's framing. This leaves it whole."""
    model = onnx.load_from_string(data)
    holder, key, old = chance.choice(list(_numeric_fields(model)))
    new = chance.choice(_AWKWARD_FLOATS if isinstance(old, float) else (*_AWKWARD, 2**63 - 1, old + 1))
    try:
        setattr(holder, key, new) if isinstance(key, str) else holder.__setitem__(key, new)
    except ValueError:
        return data[:-1]
    return model.SerializeToString()


def damaged(case):
    chance = random.Random(case)
    original = originals()[case % len(originals())]
    data = bytearray(original)
    if chance.random() < 0.05:
        return original[: chance.randrange(len(data))]
    if data[4:8] != b"TFL3" and chance.random() < 0.3:
        return _with_another_field(original, chance)
    for _ in range(chance.choice((1, 1, 2, 4))):
        place, kind = chance.randrange(len(data) - 4), chance.randrange(4)
        word = slice(place - place % 4, place - place % 4 + 4)
        if kind == 0:
            data[place] ^= 1 << chance.randrange(8)
        elif kind == 1:
            data[place] = chance.randrange(256)
        elif kind == 2:
            data[word] = chance.choice(_AWKWARD).to_bytes(4, "little", signed=True)
        else:
            data[word] = np.float32(chance.choice(_AWKWARD_FLOATS)).tobytes()
    return bytes(data)


def _structure(data):
    """The graph as text, which leaves out the values of weights and little else."""
    try:
        return str(read_model(data, ReadRequest()).graph)
    except (NeedsStaticShapes, NeedsInputValue):
        return data


def outcome(data, backend, seen):
    """What became of a model. Unless `seen` is None, one whose graph is among those is not compiled again."""
    stage = "refused by the reader"
    try:
        structure = _structure(data)
        if seen is not None:
            if structure in seen:
                return "read, to a graph that was compiled before"
            seen.add(structure)
        stage = "refused by the compiler"
        model = weldnn.load(data, [backend], threads=1)
        stage = "refused at run time"
        shapes = [
            [size if isinstance(size, int) else 2 for size in info.shape or ()] for info in model.inputs
        ]
        work = [(kernel.bytes or 0) + (kernel.multiply_accumulates or 0) for kernel in model.plan]
        if max(map(math.prod, shapes), default=0) + sum(work) > _LARGEST_RUN:
            return "compiled, but too large to run"
        model.run({info.name: np.ones(shape, info.dtype) for info, shape in zip(model.inputs, shapes)})
    except weldnn.WeldError as error:
        # The base class alone is the runtime's net for its own faults.
        if type(error) is weldnn.WeldError:
            raise
        return stage
    return "ran"


def _work(cases, backend, once_each, pipe):
    resource.setrlimit(resource.RLIMIT_AS, (int(megabytes("VmSize") + 2000) << 20, resource.RLIM_INFINITY))
    warnings.simplefilter("error")
    seen = set() if once_each else None
    for case in cases:
        # Processor time, so that a busy machine is no hang. The default handler ends the process.
        signal.setitimer(signal.ITIMER_PROF, _HANG_SECONDS)
        try:
            result = outcome(damaged(case), backend, seen)
        except Exception as error:
            cause = error.__cause__ or error
            where = traceback.extract_tb(cause.__traceback__)[-1]
            result = f"FAULT {cause!r:.150} at {os.path.basename(where.filename)}:{where.lineno}"
        print(json.dumps(result), file=pipe, flush=True)


def survey(cases, backend="cpu", once_each=False, minutes=math.inf):
    """The cases of each outcome. Those that break the promise start with "FAULT"."""
    os.environ["WELDNN_CACHE_MB"] = "0"
    assert {outcome(data, "reference", None) for data in originals()} == {"ran"}
    found, cases = collections.defaultdict(list), collections.deque(cases)
    deadline = time.monotonic() + 60 * minutes
    while cases and time.monotonic() < deadline:
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                with os.fdopen(writing, "w") as pipe:
                    _work(
                        itertools.takewhile(lambda _: time.monotonic() < deadline, cases),
                        backend,
                        once_each,
                        pipe,
                    )
            finally:
                os._exit(0)
        os.close(writing)
        with os.fdopen(reading) as pipe:
            for line in pipe:
                found[json.loads(line)].append(cases.popleft())
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if cases and (status or time.monotonic() < deadline):
            found[f"FAULT {'hang' if status == -signal.SIGPROF else f'exit {status}'}"].append(
                cases.popleft()
            )
    return dict(found)
