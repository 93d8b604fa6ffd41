import json

import numpy as np
import pytest
from onnx_format.sketch import Sketch
from tflite_writer import ModelWriter
from typer.testing import CliRunner

from weldnn.cli.app import app


class Command:
    """Runs `weldnn` in this process."""

    def __call__(self, *arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).stdout, parse_constant=pytest.fail)

    def error(self, *arguments):
        """The one line that a failure prints."""
        (line,) = self(*arguments, status=1).stderr.splitlines()
        assert line.startswith("error: ")
        return line


@pytest.fixture
def weldnn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command()


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """A classifier of 8x6 images, whose three scores are the means of red, green and blue."""
    writer = ModelWriter()
    writer.output(writer.add("MEAN", [writer.input((1, 6, 8, 3), name="image"), [1, 2]]))
    path = tmp_path_factory.mktemp("models") / "colours.tflite"
    path.write_bytes(writer.to_bytes())
    return path


@pytest.fixture(scope="session")
def layers(tmp_path_factory):
    """Two convolutions with a skip around the second, and names that are markup."""
    sketch = Sketch()
    first = sketch.Relu(
        sketch.Conv(sketch.input(1, 4, 9, 9), sketch.array(8, 4, 3, 3), name="<b>[red]first\x1b[2J")
    )
    second = sketch.Softmax(sketch.Conv(first, sketch.array(8, 8, 1, 1) * np.float32(0.1), name="second"))
    path = tmp_path_factory.mktemp("models") / "layers.onnx"
    path.write_bytes(sketch.output(sketch.Add(first, second)).data())
    return path
