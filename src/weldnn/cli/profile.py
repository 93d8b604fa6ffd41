"""`weldnn profile`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from weldnn.cli.options import InputOptions, LoadingOptions
from weldnn.cli.terminal import Report
from weldnn.runtime.reports import few
from weldnn.tools.formatting import TextTable, duration
from weldnn.tools.profile import chrome_trace, kernel_records, slowest


def profile(
    loading: LoadingOptions,
    feeding: InputOptions,
    runs: Annotated[
        int, typer.Option(min=1, metavar="N", help="Each time is the median of this many runs.")
    ] = 30,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="List only the N slowest kernels, slowest first.")
    ] = None,
    peak: Annotated[
        float | None,
        typer.Option(
            min=0.001,
            metavar="GMAC/s",
            help="The device's peak rate for this model's type. "
            "Adds each kernel's time over its arithmetic floor, by which --top then sorts.",
        ),
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Write a Chrome trace, to open in Perfetto.")
    ] = None,
) -> Report:
    """Time each kernel, and name it by the nodes of the file.

    Inputs that are not given are noise.

    `weldnn profile model.onnx --top 10 --trace trace.json`
    """
    with loading.load() as model:
        timed = model.profile(feeding.files(model.interface).read_or_invent(), runs)
    kernels = kernel_records(timed, peak)
    if trace:
        trace.write_text(json.dumps(chrome_trace(kernels)))
    kernels = slowest(kernels, top) if top else kernels
    rows = [
        [
            kernel["number"],
            f"{kernel['seconds'] * 1e6:.1f}",
            f"{kernel['share']:.1%}",
            f"{kernel['gigamacs_per_second']:.1f}",
            f"{kernel['gigabytes_per_second']:.1f}",
            *([f"{kernel['seconds_over_floor'] * 1e6:.1f}"] if peak else []),
            f"{kernel['backend']} {kernel['schedule']}",
            ", ".join(kernel["outputs"]),
            few(kernel["nodes"] or kernel["operators"]),
        ]
        for kernel in kernels
    ]
    floor = [">over floor"] if peak else []
    titles = [">#", ">us", ">share", ">GMAC/s", ">GB/s", *floor, "schedule", "result", "nodes"]
    devices = [f"{name}: {device}" for name, device in model.devices.items()]
    total = f"{len(timed)} kernels take {duration(timed.seconds)}"
    data = {"devices": model.devices, "seconds": timed.seconds, "kernels": kernels}
    return Report(data, [*devices, TextTable(titles, rows), total])
