"""Downloads or makes the files that `language.py` runs, with the tools that their publishers use."""

import shutil
import subprocess
import sys

import onnx
from applications import CASES, quantize_to_16_bits
from onnx import parser
from programs import downloaded

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM_FORMS = ("float32", "fp16", "int8", "uint8", "qdq16", "q4", "q4f16", "bnb4", "fused", "fused_int8")
ATTENTION_FORMS = {
    "operator": "y = Attention<is_causal = 1>(q, k, v)",
    "written out": """
        transposed = Transpose<perm = [0, 1, 3, 2]>(k)
        products = MatMul(q, transposed)
        scale = Constant<value_float = 0.125>()
        scores = Mul(products, scale)
        weights = Softmax(scores)
        y = MatMul(weights, v)
    """,
}


def smollm2(folder, form):
    """onnxruntime-genai's export, in "int4" or "fp32"."""
    target = folder / f"smollm2_{form}"
    if not (target / "model.onnx").exists():
        names = ("config", "generation_config", "tokenizer", "tokenizer_config")
        source = downloaded(SMOLLM2, "model.safetensors", *(f"{name}.json" for name in names))
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", source, "-o", target]
        options = ["-p", form, "-e", "cpu", "-c", target / "cache", "--extra_options", "hf_token=false"]
        subprocess.run([*command, *options], check=True)
    return target / "model.onnx"


def _copied(repository, member, path):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(downloaded(repository, member) / member, path)
    return path


def whisper(folder, form):
    """The encoder and the merged decoder, in "float32" or "int8"."""
    suffix = "_quantized" if form == "int8" else ""
    names = (f"{part}{suffix}.onnx" for part in ("encoder_model", "decoder_model_merged"))
    return [_copied("Xenova/whisper-tiny", f"onnx/{name}", folder / "whisper_tiny" / name) for name in names]


def minilm(folder, form):
    path = folder / ("minilm_l6.onnx" if form == "float32" else f"minilm_l6_{form}.onnx")
    if member := {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}.get(form):
        return _copied("Xenova/all-MiniLM-L6-v2", member, path)
    if not path.exists():
        origin = {"q4f16": "q4", "fused_int8": "fused"}.get(form, "float32")
        _convert(minilm(folder, origin), form, path)
    return path


def _convert(source, form, path):
    from onnxruntime import quantization

    if form.endswith("int8"):
        kind = quantization.QuantType.QUInt8 if form == "uint8" else quantization.QuantType.QInt8
        # ONNX cannot infer the types that Microsoft's operators give.
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(source, path, per_channel=True, weight_type=kind, extra_options=options)
    elif form == "qdq16":
        quantize_to_16_bits(CASES["minilm-qdq16"], source, path)
    elif form.endswith("16"):
        from onnxruntime.transformers.onnx_model import OnnxModel

        model = OnnxModel(onnx.load(source))
        model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
        model.save_model_to_file(str(path))
    elif form == "fused":
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(str(source), "bert", opt_level=0).save_model_to_file(str(path))
    else:
        from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        if form == "q4":
            quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
        else:
            quantizer = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, block_size=64)
        quantizer.process()
        quantizer.model.save_model_to_file(str(path))


def attention(form):
    """The bytes of a model that is one layer of attention, with two heads and a free length."""
    kind = "float[1, 2, length, 64]"
    signature = f"attention ({kind} q, {kind} k, {kind} v) => ({kind} y)"
    text = f'<ir_version: 10, opset_import: ["": 23]> {signature} {{ {ATTENTION_FORMS[form]} }}'
    return parser.parse_model(text).SerializeToString()
