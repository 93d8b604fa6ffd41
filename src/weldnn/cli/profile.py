"""`weldnn profile`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from weldnn.cli.options import Feeding, Loading
from weldnn.cli.terminal import Report, Table, duration
from weldnn.runtime.reports import KernelTime, few


def profile(
    loading: Loading,
    feeding: Feeding,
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
    kernels = [_record(kernel, timed.seconds, peak) for kernel in timed]
    if trace:
        trace.write_text(json.dumps(_chrome_trace(kernels)))
    if top:
        measure = "seconds_over_floor" if peak else "seconds"
        kernels = sorted(kernels, key=lambda kernel: -kernel[measure])[:top]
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
    titles = [
        ">#",
        ">us",
        ">share",
        ">GMAC/s",
        ">GB/s",
        *[">over floor"] * bool(peak),
        "schedule",
        "result",
        "nodes",
    ]
    devices = [f"{name}: {device}" for name, device in model.devices.items()]
    total = f"{len(timed)} kernels take {duration(timed.seconds)}"
    data = {"devices": model.devices, "seconds": timed.seconds, "kernels": kernels}
    return Report(data, [*devices, Table(titles, rows), total])


def _record(timed: KernelTime, total: float, peak: float | None) -> dict[str, Any]:
    record = dataclasses.asdict(timed.kernel) | {"share": timed.seconds / (total or 1)}
    for name in ("seconds", "calls", "gigamacs_per_second", "gigabytes_per_second"):
        record[name] = getattr(timed, name)
    if peak:
        record["seconds_over_floor"] = timed.seconds - (timed.kernel.multiply_accumulates or 0) / peak / 1e9
    return record


def _chrome_trace(kernels: list[dict[str, Any]]) -> dict[str, Any]:
    """The median times end to end, on a track for each backend."""
    tracks = {
        name: track for track, name in enumerate(dict.fromkeys(kernel["backend"] for kernel in kernels), 1)
    }
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}}
        for name, track in tracks.items()
    ]
    # Whole nanoseconds, since a viewer drops slices that overlap by a rounding error.
    start = 0
    for kernel in kernels:
        length = round(kernel["seconds"] * 1e9)
        event = {"ph": "X", "name": few(kernel["nodes"] or kernel["operators"]), "cat": kernel["schedule"]}
        place = {"pid": 1, "tid": tracks[kernel["backend"]], "ts": start / 1e3, "dur": length / 1e3}
        events.append(event | place | {"args": kernel})
        start += length
    return {"traceEvents": events, "displayTimeUnit": "ns"}
