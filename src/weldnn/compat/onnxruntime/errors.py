"""ONNX Runtime's errors, each of which is also weldnn's error of that kind.

Applications delete their model on `NoSuchFile` and `InvalidProtobuf`, so only a bad file raises those.
"""

from weldnn.errors import (
    DeviceError,
    InputError,
    InvalidModelError,
    NotAModelError,
    UnsupportedModelError,
    WeldError,
)


class Fail(WeldError):
    pass


class InvalidArgument(InputError, ValueError):
    """ONNX Runtime raises a plain `ValueError` for a missing input."""


class NoSuchFile(InvalidModelError):
    pass


class InvalidProtobuf(InvalidModelError):
    pass


class InvalidGraph(InvalidModelError):
    pass


class NotImplemented(UnsupportedModelError):
    pass


class RuntimeException(DeviceError):
    pass


class ModelLoadCanceled(WeldError):
    pass


# Applications name these in `except` clauses. Nothing here raises them.
DeviceReset, EngineError, EPFail, ModelLoaded, ModelRequiresCompilation, NoModel, NotFound = (
    type(name, (WeldError,), {"__module__": __name__})
    for name in (
        *("DeviceReset", "EngineError", "EPFail", "ModelLoaded"),
        *("ModelRequiresCompilation", "NoModel", "NotFound"),
    )
)

_BY_KIND: dict[type, type[WeldError]] = {
    InputError: InvalidArgument,
    NotAModelError: InvalidProtobuf,
    InvalidModelError: InvalidGraph,
    UnsupportedModelError: NotImplemented,
    DeviceError: RuntimeException,
}


def translated(error: Exception) -> Exception:
    """ONNX Runtime's error of this kind. Never the system's OSError, which applications blame on the file."""
    if isinstance(error, OSError) and error.errno is None:
        # The application's own, such as the TimeoutError of its signal handler.
        return error
    return next((own for kind, own in _BY_KIND.items() if isinstance(error, kind)), Fail)(str(error))
