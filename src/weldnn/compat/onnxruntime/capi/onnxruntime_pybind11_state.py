"""ONNX Runtime's errors, each of which is also weldnn's error of that kind.

Applications delete their model on `NoSuchFile` and `InvalidProtobuf`, so only a bad file raises those.
"""

from weldnn.errors import DeviceError, InputError, InvalidModelError, UnsupportedModelError, WeldError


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
