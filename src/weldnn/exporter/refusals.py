"""The operators that have no ONNX form, by the names of their classes, and why."""

_AFTER_PASSES = "it is a step of compiled code; export the graph as it was read or built"
_CLAMPED = "ONNX has no operator that moves a slice back inside its tensor"
_RANDOM = "ONNX's random numbers have no generator that a model can keep"
_DETECTION = "it is a part of the custom operator TFLite_Detection_PostProcess"

REFUSALS = {
    **dict.fromkeys(
        (
            *("Requantize", "Lookup", "FlipSign", "QuantizedAdd", "QuantizedMultiply", "QuantizedSum"),
            *("QuantizedSoftmax", "PoolCounts", "DivideByCount", "QuantizeByThresholds", "GroupStandardizer"),
            *(
                "FixedPointRequantize",
                "FixedPointAdd",
                "FixedPointMultiply",
                "FixedPointAverage",
                "MaskByKey",
            ),
        ),
        _AFTER_PASSES,
    ),
    **dict.fromkeys(("Threefry", "RandomUniform", "RandomNormal", "Multinomial", "_ClassWeight"), _RANDOM),
    **dict.fromkeys(("DecodeBoxes", "GreedySuppression"), _DETECTION),
    **dict.fromkeys(("GatherSlices", "ScatterSlices"), _CLAMPED),
    **dict.fromkeys(("_BinEdge", "_BinMaximum"), "weldnn does not write MaxRoiPool"),
    "RoiAlign": "weldnn does not write RoiAlign",
    "Fold": "weldnn does not write Col2Im",
    "DeformedWindows": "weldnn does not write DeformConv",
    "IntegerLSTM": "ONNX has no LSTM with integer gates",
    "CacheUpdate": "weldnn does not write the update of a cache in place",
    "PaddedNonMaxSuppression": "ONNX's suppression neither pads its results nor lowers scores",
    "IntegerLogSumExp": "ONNX leaves open how this is rounded for integers",
    "ScaledIntegerSum": "ONNX leaves open how integers times a fraction are rounded",
}
