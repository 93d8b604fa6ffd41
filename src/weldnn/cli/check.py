"""`weldnn check`."""

import dataclasses
from typing import TYPE_CHECKING

import weldnn
from weldnn.cli.options import InputOptions, LoadingOptions
from weldnn.cli.terminal import Report
from weldnn.runtime.reports import few
from weldnn.tools.formatting import TextTable

if TYPE_CHECKING:
    from weldnn.tools.check import KernelCheck


def check(loading: LoadingOptions, feeding: InputOptions) -> Report:
    """Compare the compiled model with the graph as written, and name the first pass or kernel that differs.

    Fusion stays as it is in a normal run. Inputs that are not given are noise.

    `weldnn check model.onnx --backends opencl,cpu`
    """
    with loading.load() as model:
        inputs = feeding.files(model.interface).read_or_invent()
    found = weldnn.check(loading.model, inputs, **loading.keywords())
    kernels = [
        dataclasses.asdict(checked.kernel)
        | {"error": checked.error, "tolerance": checked.tolerance, "agrees": checked.agrees}
        for checked in found.kernels
    ]
    wrong = [kernel for kernel in kernels if not kernel["agrees"]]
    data = {
        "devices": model.devices,
        "agrees": found.agrees,
        "first_difference": next(iter(wrong), None),
        "kernels": kernels,
        "first_changing_pass": found.first_changing_pass and dataclasses.asdict(found.first_changing_pass),
    }
    devices = [f"{name}: {device}" for name, device in model.devices.items()]
    if found.agrees:
        return Report(data, [*devices, str(found)])
    rows = [_row(checked) for checked in found.kernels if not checked.agrees]
    tables = [TextTable([">kernel", ">error", ">allowed", "schedule", "nodes"], rows)] if rows else []
    return Report(data, [*devices, *tables], str(found))


def _row(checked: "KernelCheck") -> list[object]:
    kernel, errors = checked.kernel, (f"{checked.error:.3g}", f"{checked.tolerance:.3g}")
    return [kernel.number, *errors, f"{kernel.backend} {kernel.schedule}", few(kernel.nodes)]
