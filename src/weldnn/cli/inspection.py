"""`weldnn inspect`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from weldnn.cli.options import InputOptions, LoadingOptions
from weldnn.cli.terminal import Report
from weldnn.errors import UnsupportedModelError
from weldnn.interface import Interface, TensorInfo
from weldnn.runtime.reports import Plan
from weldnn.tools.formatting import TextTable, tensor_type

_LONGEST_VALUE = 100


def inspect(
    loading: LoadingOptions,
    feeding: InputOptions,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE.html", help="Draw the fused graph in one self-contained page."),
    ] = None,
) -> Report:
    """Show a model's inputs, outputs and operators, what is unsupported, and each kernel with its reasons.

    A model that compiles only when it runs has kernels once it is given `--input`.

    `weldnn inspect model.onnx --backends opencl,cpu --html graph.html`
    """
    try:
        with loading.load() as model:
            if feeding.input:
                model.run(feeding.files(model.interface).read_or_invent())
            interface, plan = model.interface, model.plan
    except UnsupportedModelError as error:
        interface = loading.describe()
        data = interface.to_json() | {"unsupported": str(error), "plan": None}
        return Report(data, _description(interface), failure=str(error))
    if html:
        html.write_text(_page(Path(loading.model).name, interface, plan), encoding="utf-8")
    data = interface.to_json() | {"unsupported": None, "plan": plan.to_json()}
    return Report(data, [*_description(interface), "", *str(plan).split("\n")])


def _page(title: str, interface: Interface, plan: Plan) -> str:
    from weldnn.tools.drawing import draw_page

    facts = [part for part in _description(interface) if part]
    # What is left of the plan's text: missing devices, refused nodes, and why compiling is deferred.
    notes = str(dataclasses.replace(plan, kernels=(), devices={})).splitlines()
    return draw_page(title, plan, [*facts, *notes])


def _type(info: TensorInfo) -> str:
    containers = ("optional " if info.is_optional else "") + ("sequence of " if info.is_sequence else "")
    return containers + tensor_type(info.dtype, info.shape)


def _description(interface: Interface) -> list[str | TextTable]:
    sides = {
        "input": interface.inputs,
        "optional input": interface.optional_inputs,
        "output": interface.outputs,
    }
    tensors = [
        [side, info.name, _type(info), _quantization(info)] for side, infos in sides.items() for info in infos
    ]
    counts = sorted(interface.operator_counts.items(), key=lambda item: (-item[1], item[0]))
    facts = {
        "format": interface.format,
        **interface.properties,
        "signatures": ", ".join(interface.signatures),
    }
    return [
        *(
            f"{name}: {value[:_LONGEST_VALUE]}{'...' if len(value) > _LONGEST_VALUE else ''}"
            for name, value in (*facts.items(), *interface.metadata.items())
            if value
        ),
        "",
        TextTable(["", "name", "type", "quantisation"], tensors),
        "",
        TextTable([">count", "operator"], [[count, name] for name, count in counts]),
    ]


def _quantization(info: TensorInfo) -> str:
    if info.quantization is None:
        return ""
    if len(info.quantization.scales) > 1:
        return f"{len(info.quantization.scales)} scales on axis {info.quantization.axis}"
    return f"scale {info.quantization.scales[0]:.6g}, zero point {info.quantization.zero_points[0]}"
