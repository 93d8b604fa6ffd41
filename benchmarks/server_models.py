"""Writes the ONNX files of `suite.py --set server`, with random weights. It needs torch and timm.

python benchmarks/server_models.py FOLDER
"""

import multiprocessing
import sys
from pathlib import Path

import numpy as np
from gpu import export


class Samples:
    """ONNX Runtime's quantiser reads its calibration data through this."""

    def __init__(self):
        noise = np.random.default_rng(0).standard_normal((2, 1, 3, 224, 224), np.float32)
        self.feeds = iter({"x": image} for image in noise)

    def get_next(self):
        return next(self.feeds, None)


def write(name, batch, folder):
    from onnxruntime import quantization

    path = export(name, batch, folder)[0]
    if name == "resnet50":
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(path, Path(folder, "resnet50_qdq.onnx"), Samples(), **options)
    elif name.startswith("vit"):
        target = Path(folder, "vit_small_int8.onnx")
        quantization.quantize_dynamic(path, target, op_types_to_quantize=["MatMul"], per_channel=True)


if __name__ == "__main__":
    work = (("resnet50", 1), ("vit_small_patch16_224", 1), ("mobilenetv2_100", 1), ("efficientnet_b0", 16))
    with multiprocessing.get_context("spawn").Pool(len(work)) as pool:
        pool.starmap(write, [(*each, sys.argv[1]) for each in work])
