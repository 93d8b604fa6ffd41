"""`weldnn export`."""

from pathlib import Path
from typing import Annotated

import typer

import weldnn
from weldnn.cli.options import FileOptions
from weldnn.cli.terminal import Report


def export(
    file: FileOptions,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The .onnx file to write.")],
    external_data: Annotated[
        bool,
        typer.Option("--external-data", help="Put the weights in FILE.data, even if they are under 1 GiB."),
    ] = False,
) -> Report:
    """Save a model as standard ONNX, with its names, metadata, free dimensions and quantisation.

    `weldnn export model.tflite -o model.onnx`
    """
    paths = weldnn.export(
        file.model,
        output,
        shapes=file.shapes(),
        signature=file.signature,
        external_data=external_data or None,
    )
    written = list(map(str, paths))
    return Report({"files": written}, written)
