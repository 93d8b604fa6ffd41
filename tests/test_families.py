"""A reader imports only the families of converters that it needs, and misses none."""

import re
from pathlib import Path

import onnx
import pytest
from onnx_format.sketch import Sketch
from runtime.models import in_new_process
from tflite_writer import ModelWriter

from weldnn.formats.onnx import reader as onnx_reader
from weldnn.formats.tflite import reader as tflite_reader


@pytest.mark.parametrize("reader", [onnx_reader, tflite_reader])
def test_every_file_of_converters_is_a_family(reader):
    files = Path(reader.__file__).parent.glob("*.py")
    with_converters = {path.stem for path in files if re.search("^@converts", path.read_text(), re.MULTILINE)}
    assert set(reader._FAMILIES) == with_converters


def _onnx_negation():
    m = Sketch()
    return m.output(m.Neg(m.input(2))).data()


def _tflite_negation():
    model = ModelWriter()
    model.output(model.add("NEG", [model.input((2,))]))
    return model.to_bytes()


def _standard_function():
    m = Sketch()
    return m.output(m.MeanVarianceNormalization(m.input(2, 2, 2, 2))).data()


def _function_with_a_converter_s_name():
    m = Sketch()
    m.functions.append(
        onnx.parser.parse_function("""<domain: "", opset_import: ["": 21]>
        Neg (x) => (y) { y = Einsum<equation = "i->i">(x) }""")
    )
    return m.output(m.Neg(m.input(2))).data()


@pytest.mark.parametrize(
    ("build", "needs_all"),
    [
        (_onnx_negation, False),
        (_tflite_negation, False),
        (_standard_function, True),
        (_function_with_a_converter_s_name, True),
    ],
)
def test_what_a_new_process_imports(tmp_path, build, needs_all):
    (tmp_path / "model").write_bytes(build())
    code = "import sys, weldnn; weldnn.load(sys.argv[1], 'reference'); print(*sys.modules)"
    modules = in_new_process(code, tmp_path / "model")
    assert bool(re.search(r"formats\.\w+\.recurrent", modules)) == needs_all
