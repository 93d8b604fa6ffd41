"""Each test does to weldnn's session what applications do to ONNX Runtime's, which is the judge."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from support import assert_close

from weldnn.compat import onnxruntime as stand_in
from weldnn.compat.onnxruntime.capi import onnxruntime_pybind11_state as errors

MODEL = """
<ir_version: 9, opset_import: ["": 18], producer_name: "test", model_version: 3,
 metadata_props: ["character": "abc"]>
scaled (float[batch, 3] x, int64 times) => (float[batch, 3] product, bool[batch, 3] positive) {
    factor = Cast<to = 1>(times)
    product = Mul(x, factor)
    zero = Constant<value_float = 0.0>()
    positive = Greater(x, zero)
}
"""
FEED = {"x": np.float32([[1, -2, 3], [-4, 5, 6]]), "times": np.array(2)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "scaled.onnx"
    onnx.save(onnx.parser.parse_model(MODEL), path)
    return path


def description(session):
    meta = session.get_modelmeta()
    arguments = [
        (argument.name, argument.type, argument.shape)
        for argument in session.get_inputs() + session.get_outputs()
    ]
    return arguments, meta.custom_metadata_map, meta.producer_name, meta.graph_name, meta.version


@pytest.mark.parametrize("batch", [None, 2])
def test_a_session_as_applications_set_it_up(path, batch):
    sessions = []
    for engine in (stand_in, onnxruntime):
        engine.set_default_logger_severity(3)
        options = engine.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.execution_mode = engine.ExecutionMode.ORT_SEQUENTIAL
        options.graph_optimization_level = engine.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.enable_cpu_mem_arena, options.log_severity_level = False, 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if batch:
            options.add_free_dimension_override_by_name("batch", batch)
        providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
        sessions.append(engine.InferenceSession(path, sess_options=options, providers=providers))
    ours, theirs = sessions
    assert description(ours) == description(theirs)
    assert (ours._providers, ours._provider_options) == (theirs._providers, theirs._provider_options)
    for names in (None, [], ["positive", "product"], ["positive"]):
        results = ours.run(names, FEED, stand_in.RunOptions())
        for pair in zip(results, theirs.run(names, FEED), strict=True):
            assert_close(*pair)


class Subclass(stand_in.InferenceSession):
    def __init__(self, path, **options):
        super().__init__(path, **options)
        self.model_path = path


def test_a_subclass_pickles_and_runs_on_many_threads(path):
    session = pickle.loads(pickle.dumps(Subclass(path.read_bytes())))
    with ThreadPoolExecutor(4) as pool:
        products = pool.map(
            lambda times: session.run(["product"], FEED | {"times": np.array(times)})[0], range(50)
        )
        assert_close(list(products), np.arange(50, dtype=np.float32)[:, None, None] * FEED["x"])


def test_cuda_may_be_named_anywhere_and_the_environment_wins(path, monkeypatch):
    providers = ["CUDAExecutionProvider", "OpenVINOExecutionProvider", "CPUExecutionProvider"]
    session = stand_in.InferenceSession(path, None, providers, [{"device_id": "0"}, {}, {}])
    assert session.get_providers() == stand_in.get_available_providers()
    assert_close(session.run(None, FEED)[0], FEED["x"] * 2)
    monkeypatch.setenv("WELDNN_BACKENDS", "reference")
    session.set_providers(providers)
    assert list(session.weldnn_model.devices) == ["reference"]


def test_only_a_bad_file_raises_what_makes_applications_delete_it(path, tmp_path, monkeypatch):
    (tmp_path / "cut.onnx").write_bytes(path.read_bytes()[:50])
    onnx.save(onnx.parser.parse_model(MODEL.replace("Mul(", "Unheard(")), tmp_path / "unknown.onnx")
    onnx.save(onnx.parser.parse_model(MODEL.replace("(x, factor)", "(x, nothing)")), tmp_path / "broken.onnx")
    kinds = {"absent": errors.NoSuchFile, "cut": errors.InvalidProtobuf}
    for name, kind in (kinds | {"unknown": errors.NotImplemented, "broken": errors.InvalidGraph}).items():
        with pytest.raises(kind):
            stand_in.InferenceSession(tmp_path / f"{name}.onnx")
    monkeypatch.setenv("WELDNN_CACHE_DIR", str(tmp_path / "cut.onnx" / "cache"))
    assert_close(stand_in.InferenceSession(path).run(None, FEED)[0], FEED["x"] * 2)


@pytest.mark.parametrize(
    ("names", "feed"), [(["sum"], FEED), (None, {"x": FEED["x"]}), (None, FEED | {"x": np.zeros(3)})]
)
def test_bad_arguments(path, names, feed):
    with pytest.raises(errors.InvalidArgument):
        stand_in.InferenceSession(path).run(names, feed)


def test_install_stands_in_for_every_way_to_import(path):
    program = """
import importlib.util, sys, weldnn.compat
weldnn.compat.install()
import onnxruntime, tflite_runtime.interpreter as old, ai_edge_litert.interpreter
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf
from tflite_runtime.interpreter import Interpreter, load_delegate
from ai_edge_litert import interpreter
assert old is interpreter is ai_edge_litert.interpreter is weldnn.compat.tflite
assert old.experimental.OpResolverType.AUTO and onnxruntime.capi.onnxruntime_pybind11_state.NoSuchFile
assert all(map(importlib.util.find_spec, ["onnxruntime", "tflite_runtime", "ai_edge_litert.interpreter"]))
print(type(onnxruntime.InferenceSession(sys.argv[1]).weldnn_model).__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True) == "Model\n"
