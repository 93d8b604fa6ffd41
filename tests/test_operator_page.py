"""docs/operators.md says what the code does."""

import re
import runpy
from pathlib import Path

GENERATOR = Path(__file__).resolve().parents[1] / "docs" / "generate_operators.py"


def test_the_page_is_current():
    generator = runpy.run_path(str(GENERATOR))
    # The last list comes from the onnx package, whose next release must not fail this test.
    written, current = (
        text.rsplit("\n\n", 1)[0] for text in (generator["PAGE"].read_text(), generator["page"]())
    )
    assert written == current, "run: python docs/generate_operators.py"


def test_every_tflite_operator_has_a_test():
    tests = "".join(path.read_text() for path in (Path(__file__).parent / "tflite_format").glob("test_*.py"))
    converters = runpy.run_path(str(GENERATOR))["TFLITE_CONVERTERS"]
    assert set(converters) - set(re.findall(r'"([\w.]+)"', tests)) == set()
