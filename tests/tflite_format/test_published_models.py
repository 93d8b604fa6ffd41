"""Trained models agree with LiteRT. They lie beside the checkout, so these tests skip without them."""

import copy
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from PIL import Image
from support import QUANTIZED_CAP, assert_near_a_peer, largest_step, relative_error
from tflite_writer import ModelWriter, invoke, litert

import weldnn
from weldnn.formats.tflite.description import describe_tflite

SMALL = [
    "dtln_lstm_int8",
    "micro_speech_int8",
    "mnist_lstm_f32",
    "mnist_lstm_int8",
    "tiny_ad_int8",
    "tiny_kws_hybrid",
    "tiny_kws_int8",
    "tiny_resnet8_f32",
    "tiny_resnet8_int8",
]
LARGE = [
    "deeplabv3_257_f32",
    "mobilenet_v2_224_int8",
    "mobilenet_v2_224_uint8",
    "movenet_lightning_int8",
    "mp_face_detect_f16",
    "mp_face_detect_sparse_f16",
    "mp_hand_landmark_f16",
    "mp_selfie_seg_f16",
    "person_detect_int8",
    "ssd_mobilenet_v1_uint8",
    "timm_mobilenet_v2_224_hybrid",
    "timm_mobilenet_v2_224_int16x8",
    "timm_mobilenet_v3_224_int8",
    "tiny_vww_f32",
    "tiny_vww_int8",
    "yamnet_mixed",
]
# These magnify one step of rounding the most. tests/passes holds each of their layers to one step.
WIDER_CAPS = {"movenet_lightning_int8": 0.13, "timm_mobilenet_v3_224_int8": 0.2}


def rewritten(data, change):
    writer = ModelWriter()
    writer.model = schema.ModelT.InitFromPackedBuf(data, 0)
    change(writer.model.subgraphs[0])
    return writer.to_bytes()


def put_biases_on_their_only_axis(subgraph):
    for tensor in subgraph.tensors:
        if tensor.quantization and len(tensor.shape) == 1:
            tensor.quantization.quantizedDimension = 0


def sample(info, name, photo: Path, seed=0):
    """A photo for an input that takes one, scaled as the model was trained; otherwise a noisy chirp."""
    if len(info.shape) == 4 and info.shape[1] == info.shape[2]:
        image = Image.open(photo).convert("RGB" if info.shape[3] == 3 else "L").resize(info.shape[1:3])
        pixels = np.asarray(image).reshape(info.shape)
        if name.startswith("timm"):
            real = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        elif info.dtype.kind == "f":
            real = pixels if "resnet8" in name else pixels / 255
        else:
            return (pixels.astype(np.int32) + np.iinfo(info.dtype).min).astype(info.dtype)
    else:
        time = np.arange(np.prod(info.shape)).reshape(info.shape)
        real = 0.4 * np.sin(time**2 / 4e4 + time / 9) + np.random.default_rng(seed).normal(0, 0.1, info.shape)
        if info.quantization:
            return np.clip(real * 150, -128, 127).astype(info.dtype)
    if info.quantization:
        limits = np.iinfo(info.dtype)
        real = np.round(real / info.quantization.scales[0]) + info.quantization.zero_points[0]
        real = np.clip(real, limits.min, limits.max)
    return real.astype(info.dtype)


def centred(array, info):
    return array.astype(np.float64) - (info.quantization.zero_points[0] if info.quantization else 0)


def assert_agrees(path, backend, photo):
    data, name = path.read_bytes(), path.stem
    model = weldnn.load(path, backends=[backend])
    is_float = name.endswith(("f32", "f16"))
    # LiteRT refuses this one as it is published.
    judged = rewritten(data, put_biases_on_their_only_axis) if name == "person_detect_int8" else data
    judges = [litert(judged)] if is_float else [litert(judged), litert(judged, reference=True)]
    for run in range(3 if "lstm" in name else 1):
        x = sample(model.inputs[0], name, photo, run)
        answers = [invoke(judge, [x]) for judge in judges]
        for info, ours, *theirs in zip(model.outputs, model.run(x).values(), *answers, strict=True):
            assert ours.dtype == theirs[0].dtype
            ours, *theirs = (centred(array, info) for array in (ours, *theirs))
            if is_float:
                assert relative_error(ours, *theirs) <= 1e-4, info.name
            else:
                assert_near_a_peer(ours, *theirs, cap=WIDER_CAPS.get(name, QUANTIZED_CAP), what=info.name)


@pytest.mark.parametrize("name", SMALL)
def test_small_model(shared, backend, name):
    assert_agrees(shared / "models" / f"{name}.tflite", backend, shared / "samples" / "chelsea.png")


@pytest.mark.parametrize("name", LARGE)
def test_large_model(shared, name):
    assert_agrees(shared / "models" / f"{name}.tflite", "cpu", shared / "samples" / "chelsea.png")


def assert_each_layer_agrees(path, backend, photo):
    """Every operator gets inputs of its own, which hold what LiteRT's reference kernels computed for it."""
    data, sources = path.read_bytes(), []

    def cut_apart(subgraph):
        computed = {
            *subgraph.inputs,
            *(number for operator in subgraph.operators for number in operator.outputs),
        }
        subgraph.inputs, subgraph.outputs = [], []
        for operator in subgraph.operators:
            operator.inputs = list(operator.inputs)
            for position, number in enumerate(operator.inputs):
                if number in computed:
                    sources.append(number)
                    operator.inputs[position] = len(subgraph.tensors)
                    subgraph.inputs.append(len(subgraph.tensors))
                    subgraph.tensors.append(copy.copy(subgraph.tensors[number]))
            subgraph.outputs.extend(operator.outputs)

    judge = litert(data, reference=True, experimental_preserve_all_tensors=True)
    invoke(judge, [sample(describe_tflite(data).inputs[0], path.stem, photo)])
    model = weldnn.load(rewritten(data, cut_apart), backends=[backend])
    outputs = model.run({info.name: judge.get_tensor(number) for info, number in zip(model.inputs, sources)})
    steps = {
        info.name: largest_step(outputs[info.name], judge.get_tensor(info.number))
        for info in model.outputs
        if info.quantization
    }
    assert steps
    assert {name: count for name, count in steps.items() if count > 1} == {}


@pytest.mark.parametrize("name", ["mobilenet_v2_224_int8", "tiny_kws_int8", "tiny_resnet8_int8"])
def test_each_layer_is_within_one_step(shared, name):
    assert_each_layer_agrees(shared / "models" / f"{name}.tflite", "cpu", shared / "samples" / "chelsea.png")


def test_each_node_of_the_file_is_in_one_kernel(shared):
    model = weldnn.load(shared / "models/tiny_kws_int8.tflite")
    names = [name for kernel in model.plan for name in kernel.nodes]
    assert sorted(int(name.split()[-1]) for name in names) == list(range(13))
