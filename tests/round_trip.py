"""What every exported file must show: it is valid, ONNX Runtime agrees, and weldnn runs it as its source."""

import numpy as np
import onnx
import onnxruntime


def assert_standard(path):
    onnx.checker.check_model(path, full_check=True)
    assert [opset.domain for opset in onnx.load(path, load_external_data=False).opset_import] == [""]


def peer_session(path, optimised=False):
    """Without its optimiser, ONNX Runtime computes each node as the standard defines it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


def run_peer(session, feed):
    names = [info.name for info in session.get_outputs()]
    return dict(zip(names, session.run(None, {name: np.asarray(array) for name, array in feed.items()})))


def kernels(model):
    """What decides a plan's speed: each kernel's schedule and its count of multiply-accumulates."""
    return sorted((kernel.schedule, kernel.multiply_accumulates or 0) for kernel in model.plan)
