"""Weights that are quantised in blocks, and weights that lie in other files."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as generated
from support import assert_close
from tflite_writer import FLOAT, Type, run_litert

import weldnn
from tflite_format.cases import INT32, Cases
from weldnn.formats.tflite.description import describe_tflite


def in_blocks(cases, shape, bits, size, zero_points=False):
    """A constant with a scale for each `size` elements, and the real values that it stands for."""
    values = cases.random.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape).astype(np.int8)
    scales = cases.random.uniform(0.01, 0.1, (shape[0], shape[1] // size)).astype(np.float16)
    offsets = cases.random.integers(-2, 2, scales.shape, np.int32) * zero_points
    fields = values.view(np.uint8).reshape(-1, 8 // bits) % np.int32(2**bits) << np.arange(0, 8, bits)
    number = cases.tensor(shape, f"int{bits}", data=fields.sum(axis=1).astype(np.uint8).tobytes())
    details = generated.BlockwiseQuantizationT(
        cases.constant(scales), cases.constant(offsets) if zero_points else -1, size
    )
    cases.table.tensors[number].quantization = generated.QuantizationParametersT(
        detailsType=2, details=details
    )
    return number, (values - offsets.repeat(size, 1)) * scales.repeat(size, 1).astype(np.float64)


def whole_steps(cases, rows):
    """Rows of 128 that lose nothing when rounded to 8 bits: by block, or by row as in LiteRT."""
    x = cases.random.integers(-127, 128, (rows, 128))
    x[:, ::32], x[:, :32] = 127, np.resize([-128, 0], 32)
    return x.astype(np.float32)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_blockwise_weights(backend, bits):
    cases = Cases()
    x, rows, bias = cases.given(whole_steps(cases, 3)), cases.given([5, 0, 5], INT32), cases.values((6,))
    (weights, real), (table, entries) = (
        in_blocks(cases, (6, 128), bits, 32),
        in_blocks(cases, (7, 128), bits, 64, True),
    )
    cases.output(cases.add("FULLY_CONNECTED", [x, weights, bias]))
    cases.output(cases.add("EMBEDDING_LOOKUP", [rows, table], FLOAT))
    products, found = cases.outputs(backend)
    assert_close(products, cases.arrays[0] @ real.T + bias)
    assert_close(found, entries[[5, 0, 5]])


@pytest.mark.parametrize("name", ["int4", "int2"])
def test_narrow_weights_by_channel(backend, name):
    cases = Cases()
    scales = np.linspace(0.01, 0.04, 6)
    weights = cases.tensor((6, 128), Type(name, scales), data=cases.random.bytes(96 * int(name[-1])))
    real = cases.check("DEQUANTIZE", [weights], FLOAT)
    cases.output(cases.add("FULLY_CONNECTED", [cases.data((3, 128)), real, None]))
    x = np.clip(whole_steps(cases, 3), -127, 127)
    cases.output(cases.add("FULLY_CONNECTED", [cases.given(x), weights, None]))
    cases.output(cases.add("EMBEDDING_LOOKUP", [cases.given([5, 0, 5], INT32), weights], FLOAT))
    matrix, plain, hybrid, found = cases.outputs(backend)
    judge = Cases()
    stored = cases.model.buffers[cases.table.tensors[weights].buffer].data.tobytes()
    judge.check("DEQUANTIZE", [judge.tensor((6, 128), Type(name, scales), data=stored)], FLOAT)
    (expected,) = run_litert(judge.to_bytes(), [])
    assert_close(matrix, expected)
    assert_close(plain, cases.arrays[0] @ expected.T)
    assert_close(hybrid, x @ expected.T)
    assert_close(found, expected[[5, 0, 5]])
    if backend == "cpu":
        schedules = [kernel.schedule for kernel in weldnn.load(cases.to_bytes(), backends=[backend]).plan]
        assert schedules.count(f"{name[-1]}-bit matmul") == 2


def test_litert_reads_blocks_alike():
    cases = Cases()
    weights, _ = in_blocks(cases, (6, 128), 4, 32)
    cases.check("EMBEDDING_LOOKUP", [cases.given([5, 0, 5], INT32), weights], FLOAT)
    x = whole_steps(cases, 2)
    cases.check("FULLY_CONNECTED", [cases.given(x), weights, cases.values((6,))], tolerance=1e-4)
    cases.run("reference", reference=False)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("blockSize", 48, "do not divide"), ("blockSize", 16, "cannot reshape"), ("scales", 99, "tensor 99")],
)
def test_blocks_that_do_not_fit(field, value, message):
    cases = Cases()
    weights, _ = in_blocks(cases, (2, 64), 4, 32)
    cases.output(cases.add("DEQUANTIZE", [weights], FLOAT))
    setattr(cases.table.tensors[weights].quantization.details, field, value)
    with pytest.raises(weldnn.InvalidModelError, match=message):
        weldnn.load(cases.to_bytes(), backends=["reference"])


def with_external_weights(folder, seed=0):
    """A model whose constants are moved to two files, and what LiteRT gives before they are."""
    cases = Cases(seed)
    layer = [cases.given(np.ones((2, 8), np.float32)), cases.values((5, 8)), cases.values((5,))]
    cases.output(
        cases.add("ADD", [cases.add("FULLY_CONNECTED", layer), cases.values((5,))], Type(shape=(2, 5)))
    )
    (expected,) = run_litert(cases.to_bytes(), cases.arrays)
    model, contents = cases.model, {"weights.bin": b"", "more/bias.bin": b""}
    model.externalBufferGroups, model.externalBuffers = (
        list(map(generated.ExternalBufferGroupT, contents)),
        [],
    )
    for count, tensor in enumerate(tensor for tensor in cases.table.tensors if tensor.buffer):
        name, data = list(contents)[count % 2], model.buffers[tensor.buffer].data.tobytes()
        model.buffers[tensor.buffer].data, tensor.buffer, tensor.externalBuffer = None, 0, 2**31 + count
        place = generated.ExternalBufferT(
            2**31 + count, count % 2, len(contents[name]), len(data), "unpacked"
        )
        model.externalBuffers.append(place)
        contents[name] += data.ljust(256, b"\0")
    (folder / "more").mkdir(exist_ok=True)
    for name, data in (contents | {"model.tflite": cases.to_bytes()}).items():
        (folder / name).write_bytes(data)
    return cases, expected


def test_external_buffers(backend, tmp_path):
    # The second model differs from the first only in its other files, which the cache must notice.
    for seed in (0, 1):
        cases, expected = with_external_weights(tmp_path, seed)
        (actual,) = weldnn.load(tmp_path / "model.tflite", backends=[backend]).run(*cases.arrays).values()
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("table", "field", "value", "message"),
    [
        ("externalBufferGroups", "name", "absent.bin", "'absent.bin' cannot be read"),
        ("externalBufferGroups", "name", "../weights.bin", "outside the model's folder"),
        ("externalBuffers", "offset", 2**40, "cut short"),
        ("externalBuffers", "length", 8, "has 8 bytes, wanted 160"),
        ("externalBuffers", "group", 2, "external buffer group 2"),
        ("externalBuffers", "id", 7, "lacks the external buffer"),
        ("externalBuffers", "packing", "tiled", "lacks: ExternalBuffer.packing 'tiled'"),
    ],
)
def test_external_buffers_that_cannot_be_used(tmp_path, table, field, value, message):
    cases, _ = with_external_weights(tmp_path)
    setattr(getattr(cases.model, table)[0], field, value)
    (tmp_path / "model.tflite").write_bytes(cases.to_bytes())
    with pytest.raises(weldnn.WeldError, match=message):
        weldnn.load(tmp_path / "model.tflite", backends=["reference"])


def test_external_buffers_need_a_path_only_to_run(tmp_path):
    data = with_external_weights(tmp_path)[0].to_bytes()
    assert describe_tflite(data).operator_counts == {"FULLY_CONNECTED": 1, "ADD": 1}
    with pytest.raises(weldnn.InvalidModelError, match="load it by its path"):
        weldnn.load(data)
