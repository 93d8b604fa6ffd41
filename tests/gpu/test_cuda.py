"""CUDA's kernels compile without a GPU. With one, tensors go in and out through DLPack."""

import gc
import weakref

import numpy as np
import pytest
from support import assert_close

import weldnn
from gpu.cases import any_candidate, is_matrix, make_trial, network_of, pretend_cuda_device, require
from weldnn.backends.gpu import dlpack

pytest.importorskip("weldnn.backends.gpu.cuda", exc_type=ImportError)


@pytest.mark.parametrize(
    ("architecture", "family", "case", "dtype", "wanted"),
    [
        (90, "desktop", "excitation", "float32", "griddepcontrol"),
        (90, "desktop", "products", "uint8", "m16n8k32"),
        (80, "desktop", "attention", "float16", "cvt.f32.f16"),
        (86, "desktop", "bottleneck", "float16", "m16n8k16"),
        (75, "mobile", "products", "int8", "dp4a"),
    ],
)
def test_kernels_compile_without_a_gpu(architecture, family, case, dtype, wanted, monkeypatch):
    built = pretend_cuda_device(monkeypatch, architecture, family)
    net = network_of(make_trial(case, dtype))
    with any_candidate(0, is_matrix):
        net.compile(backends=["cuda"])
    assert any(wanted in source for source in built)
    assert all(binary.startswith(b"\x7fELF") for binary in built.values())


def _pretended(array, leave_stream=bool):
    """A device tensor over host memory, which DLPack's handshake never reads."""
    return dlpack.DeviceTensor(array.ctypes.data, array.shape, array.dtype, 0, leave_stream)


def test_a_capsule_describes_its_tensor_and_keeps_it_alive():
    array, left = np.zeros((2, 3), np.int16), []
    tensor = _pretended(array, lambda: left.append(True))
    borrowed, alive = dlpack.borrow(tensor, (2, 3), array.dtype, 0), weakref.ref(tensor)
    assert (borrowed.address, left) == (array.ctypes.data, [])
    tensor.__dlpack__(stream=0x5000)
    assert left
    del tensor
    gc.collect()
    assert alive()
    del borrowed
    assert not alive()


def test_a_tensor_that_does_not_fit_is_refused():
    array = np.zeros((2, 3), np.int16)
    with pytest.raises(weldnn.InputError, match=r"int16\[2, 3\], wanted float32\[2, 3\]"):
        dlpack.borrow(_pretended(array), (2, 3), np.dtype("float32"), 0)
    for tensor, device in ((array, 0), (_pretended(array), 1)):
        with pytest.raises(weldnn.InputError, match=f"not on CUDA device {device}"):
            dlpack.borrow(tensor, (2, 3), array.dtype, device)


def test_managed_memory_is_accepted_by_any_device(monkeypatch):
    array = np.zeros((2, 3), np.int16)
    tensor = _pretended(array)
    monkeypatch.setattr(tensor, "__dlpack_device__", lambda: (13, 0))
    assert dlpack.borrow(tensor, array.shape, array.dtype, 1).address == array.ctypes.data
    assert dlpack.read_capsule(tensor.__dlpack__()) == (array.ctypes.data, array.shape, array.dtype, 0)


def test_torch_tensors_stay_on_the_device():
    require("cuda")
    torch = pytest.importorskip("torch")
    net = weldnn.Network()
    net.output("y", net.softmax(net.input("x", ["rows", 300], "float32")))
    model = net.compile(backends=["cuda"])
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            inputs = [torch.randn(rows, 300, device="cuda") for rows in (4, 4, 4, 4, 900, 1)]
            results = [torch.from_dlpack(model.run(x)["y"]) for x in inputs]
            for x, y in zip(inputs, results):
                assert y.is_cuda
                assert_close(y.cpu().numpy(), x.softmax(-1).cpu().numpy())
    x, target = torch.randn(5, 300, device="cuda"), torch.empty(5, 300, device="cuda")
    assert model.run(x, out=target)["y"] is target
    assert_close(model.run(x.cpu().numpy())["y"], target.cpu().numpy())
    with pytest.raises(weldnn.InputError, match="contiguous"):
        model.run(torch.randn(300, 5, device="cuda").T)
