"""Every name of the drop-in. ONNX Runtime has them in its extension module, along with its errors."""

# ruff: noqa: F401
from weldnn import __version__ as _weldnn_version
from weldnn.compat.onnxruntime.binding import IOBinding
from weldnn.compat.onnxruntime.devices import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtMemoryInfo,
    OrtMemType,
)
from weldnn.compat.onnxruntime.errors import (
    DeviceReset,
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoadCanceled,
    ModelLoaded,
    ModelRequiresCompilation,
    NoModel,
    NoSuchFile,
    NotFound,
    NotImplemented,
    RuntimeException,
)
from weldnn.compat.onnxruntime.models import set_seed
from weldnn.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from weldnn.compat.onnxruntime.options import ignore as _ignore
from weldnn.compat.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from weldnn.compat.onnxruntime.session import InferenceSession, ModelMetadata, NodeArg
from weldnn.compat.onnxruntime.values import OrtValue, copy_tensors
from weldnn.compat.releases import RELEASES as _RELEASES

version = _RELEASES["onnxruntime"]
package_name, cuda_version = "onnxruntime", ""
Session, SessionIOBinding, get_default_session_options = InferenceSession, IOBinding, SessionOptions

# weldnn logs through `logging`, reports to no one, and looks after its own libraries, memory and threads.
set_default_logger_severity = set_default_logger_verbosity = set_default_logger_callback = _ignore
disable_telemetry_events = enable_telemetry_events = preload_dlls = set_global_thread_pool_sizes = _ignore
create_and_register_allocator = create_and_register_allocator_v2 = _ignore


def get_version_string() -> str:
    return version


def get_build_info() -> str:
    return f"weldnn {_weldnn_version}, in place of ONNX Runtime {version}"


def print_debug_info() -> None:
    print(get_build_info(), "with", ", ".join(get_available_providers()))


def has_collective_ops() -> bool:
    return False
