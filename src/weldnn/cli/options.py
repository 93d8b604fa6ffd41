"""The groups of options that several commands share."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

import typer

import weldnn
from weldnn.errors import InputError
from weldnn.interface import Interface
from weldnn.runtime.sources import open_source
from weldnn.tools.images import Normalization
from weldnn.tools.inputs import InputFiles, split_name


def _loading(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Loading", **settings)


def _inputs(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Inputs", **settings)


@dataclass
class FileOptions:
    """The model, and the options that decide how it is read."""

    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A .tflite or .onnx file, or hf://owner/repo/path/model.onnx."),
    ]
    shape: Annotated[
        list[str] | None,
        _loading(metavar="[NAME=]1x3x320x320", help="Pin an input's shape. Give it once for each input."),
    ] = None
    signature: Annotated[str | None, _loading(metavar="NAME", help="The TFLite entry point to run.")] = None

    def describe(self) -> Interface:
        return open_source(self.model).interface(self.signature)

    def shapes(self) -> dict[str, tuple[int | None, ...]]:
        """A shape without a name is for every input. A question mark leaves an axis free."""
        shapes: dict[str, tuple[int | None, ...]] = {}
        for text in self.shape or ():
            name, _, sizes = text.rpartition("=")
            if not re.fullmatch(r"[\[(]?(([0-9]+|\?)([x, ]+([0-9]+|\?))*)?[\])]?", sizes):
                raise InputError(f"--shape is {text!r}, wanted sizes such as 1x3x320x320 or NAME=1x128")
            names = [name] if name else [info.name for info in self.describe().inputs]
            shape = tuple(None if size == "?" else int(size) for size in re.findall(r"[0-9]+|\?", sizes))
            shapes |= dict.fromkeys(names, shape)
        return shapes


@dataclass
class ModelOptions(FileOptions):
    """The model, and the options that decide its compiled code whatever the device."""

    precision: Annotated[
        str,
        _loading(metavar="TYPE", help="float32, or float16 or bfloat16 for faster, less exact arithmetic."),
    ] = "float32"
    rounding: Annotated[
        str, _loading(metavar="KIND", help="float, or fixed_point to round as LiteRT's reference kernels do.")
    ] = "float"
    only: Annotated[
        list[str] | None,
        _loading(metavar="OUTPUT", help="Compute this output, and not the others. Give it once for each."),
    ] = None

    def settings(self) -> dict[str, Any]:
        return {
            "precision": self.precision,
            "rounding": self.rounding,
            "signature": self.signature,
            "outputs": self.only or None,
        }

    def keywords(self) -> dict[str, Any]:
        return self.settings() | {"shapes": self.shapes()}


@dataclass
class LoadingOptions(ModelOptions):
    backends: Annotated[
        str | None,
        _loading(
            "--backends",
            "--backend",
            "-b",
            metavar="NAMES",
            help="By preference, with commas: cpu (the default), opencl, opencl:1, cuda, reference; or auto.",
        ),
    ] = None
    threads: Annotated[int | None, _loading(metavar="N", help="By default, every usable core.")] = None
    seed: Annotated[int | None, _loading(metavar="N", help="Make the model's random numbers repeatable.")] = (
        None
    )

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"backends": self.backends, "threads": self.threads, "seed": self.seed}

    def load(self, **changes: Any) -> "weldnn.Model":
        return weldnn.load(self.model, **self.keywords() | changes)


@dataclass
class InputOptions:
    input: Annotated[
        list[str] | None,
        _inputs(
            "--input",
            "-i",
            metavar="[NAME=]FILE",
            help="A .npy or .npz file, an image, or a number. With several inputs, give NAME=FILE for each.",
        ),
    ] = None
    mean: Annotated[
        str | None,
        _inputs(
            metavar="R,G,B",
            help="Subtracted from an image: one number or three. Pixels count from 0 to 1, "
            "or from 0 to 255 if --mean or --std has a number above 1.",
        ),
    ] = None
    std: Annotated[
        str | None, _inputs(metavar="R,G,B", help="Then divides the image. 1/255 gives raw pixel values.")
    ] = None

    def files(self, interface: Interface) -> InputFiles:
        sources = [split_name(text, interface) for text in self.input or ()]
        return InputFiles(interface, sources, Normalization.parse(self.mean, self.std))
