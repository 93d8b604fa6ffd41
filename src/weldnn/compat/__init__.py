"""The interfaces of other engines, on top of weldnn."""


def install() -> None:
    """Make `tflite_runtime`, `ai_edge_litert` and `onnxruntime` import as weldnn, installed or not.

    Call it before importing the library that uses them, which would otherwise keep the real engine.
    """
    from weldnn.compat.importing import StandInFinder

    StandInFinder.install()
