"""`OrtValue` and `IOBinding`. On the host, ONNX Runtime passes the same tests."""

import gc
import math

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from gpu.cases import require
from runtime.models import noise, onnx_bytes
from support import assert_close

from weldnn.backends import reference
from weldnn.backends.gpu import dlpack
from weldnn.compat import onnxruntime as stand_in

MODEL = onnx_bytes(
    """g (float[rows, 3] x, float[3] w) => (float[rows, 3] y, bool[rows, 3] above) {
        y = Mul(x, w) above = Greater(x, w)
    }"""
)
X, W = noise(2, 3), noise(3, seed=1)
both_engines = pytest.mark.parametrize("engine", [stand_in, onnxruntime])


@both_engines
def test_a_value_shares_its_array(engine):
    array = X.copy()
    value = engine.OrtValue.ortvalue_from_numpy(array)
    facts = (
        value.shape(),
        value.data_type(),
        value.element_type(),
        value.device_name(),
        value.tensor_size_in_bytes(),
    )
    assert facts == ([2, 3], "tensor(float)", 1, "cpu", 24)
    assert (
        value.is_tensor()
        and value.has_value()
        and not value.is_sparse_tensor()
        and not value.is_tensor_sequence()
    )
    for shared in (
        value,
        engine.OrtValue.from_dlpack(array),
        engine.OrtValue.from_dlpack(array.__dlpack__()),
    ):
        assert shared.data_ptr() == np.from_dlpack(shared).ctypes.data == array.ctypes.data
        assert_close(np.asarray(shared), X)
    value.update_inplace(-X)
    assert_close(array, -X)
    with pytest.raises(RuntimeError):
        value.update_inplace(W)
    assert_close(engine.OrtValue.ortvalue_from_numpy(X.T).numpy(), X.T)
    assert engine.OrtValue.ortvalue_from_numpy(np.array(7)).shape() == []
    for refused in ([1, 2], np.array(["text"])):
        with pytest.raises(RuntimeError):
            engine.OrtValue.ortvalue_from_numpy(refused)


@pytest.mark.parametrize("number", [1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16])
def test_element_types_go_by_onnxs_numbers(number):
    ours, theirs = (
        each.OrtValue.ortvalue_from_shape_and_type([2, 0, 1], number) for each in (stand_in, onnxruntime)
    )
    for method in ("shape", "data_type", "element_type"):
        assert getattr(ours, method)() == getattr(theirs, method)()


def test_bfloat16_is_bound_by_its_bits():
    array = X.astype(ml_dtypes.bfloat16)
    session = stand_in.InferenceSession(
        onnx_bytes("g (bfloat16[2, 3] x) => (float[2, 3] y) { y = Cast<to = 1>(x) }")
    )
    value = stand_in.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), 16)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, 16, [2, 3], value.data_ptr())
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu()[0], array.astype(np.float32))


@both_engines
def test_values_go_into_every_kind_of_run(engine):
    session = engine.InferenceSession(MODEL)
    feed = {"x": engine.OrtValue.ortvalue_from_numpy(X), "w": engine.OrtValue.ortvalue_from_numpy(W)}
    assert_close(session.run(["y"], feed)[0], X * W)
    y, above = session.run_with_ort_values(None, feed)
    assert_close(y.numpy(), X * W)
    assert_close(above.numpy(), X > W)


@both_engines
def test_bound_buffers_are_read_and_filled_in_place(engine):
    session, x, y = engine.InferenceSession(MODEL), X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("w", W)
    binding.bind_output("above")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    assert [value.has_value() for value in binding.get_outputs()] == [False, True]
    session.run_with_iobinding(binding)
    (above, _), copies = binding.get_outputs(), binding.copy_outputs_to_cpu()
    x *= -1
    session.run_with_iobinding(binding, engine.RunOptions())
    for actual, expected in zip([*copies, above.numpy(), y], [X > W, X * W, -X > W, -X * W], strict=True):
        assert_close(actual, expected)
    # An output may be its own input, and a new binding of an output may take another shape.
    binding.clear_binding_outputs()
    binding.bind_ortvalue_output("y", engine.OrtValue.ortvalue_from_numpy(x))
    session.run_with_iobinding(binding)
    assert_close(x, -X * W)
    binding.bind_cpu_input("x", X[:1])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_close(binding.get_outputs()[0].numpy(), X[:1] * W)


@both_engines
def test_a_binding_that_does_not_fit_is_refused(engine):
    options = engine.SessionOptions()
    options.log_severity_level = 4
    session, small = engine.InferenceSession(MODEL, options), np.zeros(3, np.float32)
    binding = session.io_binding()
    with pytest.raises(RuntimeError, match="unheard"):
        binding.bind_cpu_input("unheard", X)
    with pytest.raises(RuntimeError):
        binding.bind_output("y", "cpu", 0, np.float32, [3], 0)
    with pytest.raises(ValueError, match="session"):
        engine.InferenceSession(MODEL).run_with_iobinding(binding)
    binding.bind_cpu_input("x", X)
    binding.bind_cpu_input("w", W)
    for bind in (
        binding.clear_binding_outputs,
        lambda: binding.bind_output("unheard"),
        lambda: binding.bind_output("y", "cpu", 0, np.float32, small.shape, small.ctypes.data),
    ):
        binding.clear_binding_outputs()
        bind()
        with pytest.raises(RuntimeError):
            session.run_with_iobinding(binding)
    assert not small.any()


class MockDevice:
    """CUDA's routines for memory. The addresses are not valid on the host, so nothing can read them there."""

    def __init__(self):
        self.allocations, self.host_copies, self._next = {}, 0, 1 << 62

    def at(self, address, size):
        return self.allocations[address][:size]

    def cuMemAlloc(self, size):
        self._next += 1 << 32
        self.allocations[self._next] = np.full(size, 0xFF, np.uint8)
        return 0, self._next

    def cuMemFree(self, address):
        del self.allocations[address]

    def cuMemcpyHtoD(self, target, source, size):
        self.at(target, size)[:] = self._host(source, size)
        return (0,)

    def cuMemcpyDtoH(self, target, source, size):
        self._host(target, size)[:] = self.at(source, size)
        return (0,)

    def cuMemcpyDtoD(self, target, source, size):
        self.at(target, size)[:] = self.at(source, size)
        return (0,)

    def cuCtxSynchronize(self):
        return (0,)

    def cuStreamSynchronize(self, stream):
        return (0,)

    def _host(self, address, size):
        self.host_copies += 1
        return dlpack.array_at(address, (size,), np.dtype(np.uint8), None)


@pytest.fixture(params=["mock", "real"])
def device(request, monkeypatch):
    """A CUDA device. The mock's kernels are the reference backend's, over the mock's memory."""
    if request.param == "real":
        return require("cuda")
    cuda, mock = pytest.importorskip("weldnn.backends.gpu.cuda", exc_type=ImportError), MockDevice()
    from weldnn.compat.onnxruntime import cuda_memory

    class Driver(cuda.CudaDriver):
        __init__ = __enter__ = __exit__ = lambda *_: None

    def run_on_device(executable, inputs, outputs, types, sizes):
        fresh = [
            tensor or cuda_memory.allocate(*kind, 0) for tensor, kind in zip(outputs, types[len(inputs) :])
        ]
        arrays = [
            mock.at(dlpack.borrow(tensor, shape, dtype, 0).address, math.prod(shape) * dtype.itemsize)
            .view(dtype)
            .reshape(shape)
            for tensor, (shape, dtype) in zip([*inputs, *fresh], types, strict=True)
        ]
        executable.run(tuple(arrays), sizes)
        return fresh

    for name in dir(mock):
        if name.startswith("cu"):
            monkeypatch.setattr(cuda.cuda, name, getattr(mock, name))
    monkeypatch.setattr(cuda, "open_driver", Driver)
    monkeypatch.setattr(cuda, "CudaBackend", reference.ReferenceBackend)
    monkeypatch.setattr(reference.ReferenceExecutable, "run_on_device", run_on_device)
    return mock


def on_device(array):
    return stand_in.OrtValue.ortvalue_from_numpy(array, "cuda", 0)


def test_a_value_on_a_device(device):
    value, other = on_device(X), stand_in.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32, "cuda")
    assert (value.device_name(), value.shape(), value.__dlpack_device__()) == ("cuda", [2, 3], (2, 0))
    stand_in.copy_tensors([value], [other])
    value.update_inplace(np.asfortranarray(-X))
    shared = stand_in.OrtValue.from_dlpack(value)
    assert shared.data_ptr() == value.data_ptr()
    del value
    gc.collect()
    assert_close([shared.numpy(), other.numpy()], [-X, X])
    assert on_device(X[:0]).numpy().shape == (0, 3)
    del shared, other
    gc.collect()
    assert not device or not device.allocations


def test_tensors_that_are_bound_on_the_device_stay_there(device):
    session = stand_in.InferenceSession(MODEL, providers=["CUDAExecutionProvider"])
    binding, x, w, y = session.io_binding(), on_device(X), on_device(W), on_device(0 * X)
    copies = device and device.host_copies
    binding.bind_input("x", "cuda", 0, np.float32, X.shape, x.data_ptr())
    binding.bind_ortvalue_input("w", w)
    binding.bind_output("y", "cuda", 0, np.float32, X.shape, y.data_ptr())
    binding.bind_output("above", "cuda")
    for _ in range(2):
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
    assert copies == (device and device.host_copies)
    assert [value.device_name() for value in binding.get_outputs()] == ["cuda", "cuda"]
    assert_close(y.numpy(), X * W)
    assert_close(binding.copy_outputs_to_cpu()[1], X > W)
    assert_close(session.run(["y"], {"x": x, "w": W})[0], X * W)


@pytest.mark.parametrize("provider", ["CUDAExecutionProvider", "CPUExecutionProvider"])
@pytest.mark.parametrize("body", ["y = Mul(x, w)", "p = Mul(x, w) y = Compress<axis = 0>(p, keep)"])
def test_each_tensor_may_be_bound_on_either_side(device, provider, body):
    """A size from data is found on the host, so the second model does not run wholly on the device."""
    graph = (
        f"g (float[2, 3] x, float[3] w, bool[2] keep) => (float[?, 3] y, float[3] z) {{ {body} z = Neg(w) }}"
    )
    session = stand_in.InferenceSession(onnx_bytes(graph), providers=[provider])
    binding, x = session.io_binding(), on_device(X)
    binding.bind_ortvalue_input("x", x)
    binding.bind_cpu_input("w", W)
    binding.bind_cpu_input("keep", np.array([True, True]))
    binding.bind_output("y", "cuda")
    binding.bind_output("z", "cpu")
    for sign in (1, -1):
        x.update_inplace(sign * X)
        session.run_with_iobinding(binding)
        y, z = binding.get_outputs()
        assert (y.device_name(), z.device_name()) == ("cuda", "cpu")
        assert_close(y.numpy(), sign * X * W)
        assert_close(z.numpy(), -W)
