"""Each test does to weldnn's session what applications do to ONNX Runtime's, which is the judge."""

import errno
import pickle
import subprocess
import sys
import unittest.mock
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from support import assert_close

import weldnn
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


def _save_as_ort(path, target):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(target)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.InferenceSession(path, options)


def test_a_valid_ort_file_is_refused_by_name(path, tmp_path):
    _save_as_ort(path, tmp_path / "scaled.ort")
    data = (tmp_path / "scaled.ort").read_bytes()
    assert_close(onnxruntime.InferenceSession(data).run(None, FEED)[0], FEED["x"] * 2)
    for source in (tmp_path / "scaled.ort", data):
        with pytest.raises(errors.NotImplemented, match=r"\.ort format"):
            stand_in.InferenceSession(source)


@pytest.mark.parametrize("producer", ["ORTModule", "TFL3 converter"])
def test_a_producer_is_not_taken_for_the_mark_of_another_format(producer):
    data = onnx.parser.parse_model(MODEL.replace('"test"', f'"{producer}"')).SerializeToString()
    assert data[4:8] == producer[:4].encode()
    assert_close(stand_in.InferenceSession(data).run(None, FEED)[0], FEED["x"] * 2)


def _nest_deeply(model):
    graph = model.graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type="GRAPH").g
    graph.name = "innermost"


def _add_missing_weights(model):
    weights = model.graph.initializer.add(name="weights", data_type=1, data_location="EXTERNAL")
    weights.external_data.add(key="location", value="absent.bin")
    model.graph.node[1].input[1] = "weights"


@pytest.mark.parametrize(
    ("change", "kind", "cause"),
    [
        (
            lambda model: setattr(model.graph.input[0].type.tensor_type, "elem_type", 99),
            "NotImplemented",
            "99",
        ),
        (lambda model: model.graph.input[0].type.sequence_type.SetInParent(), "NotImplemented", "sequence"),
        (lambda model: setattr(model.opset_import[0], "version", 999), "NotImplemented", "opset 999"),
        (_nest_deeply, "NotImplemented", "nests deeper"),
        (lambda model: model.graph.ClearField("output"), "InvalidGraph", "no outputs"),
        (_add_missing_weights, "InvalidGraph", "absent.bin"),
    ],
)
@pytest.mark.parametrize("batch", [None, 2])
def test_a_whole_file_that_cannot_run_is_not_called_damaged(tmp_path, change, kind, cause, batch):
    model, options = onnx.parser.parse_model(MODEL), stand_in.SessionOptions()
    change(model)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    if batch:
        options.add_free_dimension_override_by_name("batch", batch)
    with pytest.raises(getattr(errors, kind), match=cause):
        stand_in.InferenceSession(tmp_path / "model.onnx", options)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (OSError(errno.EMFILE, "Too many open files"), errors.Fail),
        (weldnn.InvalidModelError("cannot read the model: Too many open files"), errors.InvalidGraph),
        (TimeoutError("the application's own alarm"), TimeoutError),
    ],
)
def test_a_fault_of_the_machine_is_not_blamed_on_the_file(path, monkeypatch, fault, kind):
    monkeypatch.setattr(weldnn, "load", unittest.mock.Mock(side_effect=fault))
    with pytest.raises(kind, match=r"open files|alarm"):
        stand_in.InferenceSession(path)


def test_a_failed_download_is_not_a_missing_file(monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", unittest.mock.Mock(side_effect=OSError("offline")))
    with pytest.raises(errors.InvalidGraph, match="cannot download"):
        stand_in.InferenceSession("hf://owner/repository/model.onnx")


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
