"""`weldnn bench`."""

import dataclasses
import time
from typing import TYPE_CHECKING, Annotated

import typer

from weldnn.cli import terminal
from weldnn.cli.options import InputOptions, LoadingOptions
from weldnn.cli.terminal import Report
from weldnn.errors import InputError
from weldnn.runtime import platform
from weldnn.runtime.sources import FileSource, open_source
from weldnn.tools.engines import ENGINES, PEERS, Job
from weldnn.tools.formatting import TextTable, duration, megabytes, tensor_type

if TYPE_CHECKING:
    from weldnn.tools.bench import Measurement


def bench(
    loading: LoadingOptions,
    feeding: InputOptions,
    against: Annotated[
        str,
        typer.Option(
            metavar="PEERS", help=f"Peers to compare with, with commas: {', '.join(PEERS)}; or all."
        ),
    ] = "",
    seconds: Annotated[
        float, typer.Option(min=0.01, max=3600, metavar="S", help="How long to time each engine.")
    ] = 2.0,
) -> Report:
    """Time a model, by itself or beside other engines, and check that their outputs agree.

    A time is one whole Python call, arrays in and out. Each engine has a new process, and they take turns.
    Inputs that are not given are noise.

    `weldnn bench mobilenet.tflite --threads 1 --against litert,openvino`
    """
    from weldnn.tools import bench as benchmark

    peers = list(PEERS if against == "all" else dict.fromkeys(against.replace(",", " ").lower().split()))
    for peer in peers:
        if peer not in PEERS:
            raise InputError(f"there is no peer {peer!r}; there are {', '.join(PEERS)}")
    with terminal.progress("Timing") as advance:
        began = time.perf_counter()
        with loading.load() as model:
            first_load = time.perf_counter() - began
            if any(info.is_sequence or info.is_optional for info in (*model.inputs, *model.outputs)):
                raise InputError("bench needs a model whose inputs and outputs are no sequences or optionals")
            given = feeding.files(model.interface).read_or_invent()
            model.run(given)
            is_quantized = benchmark.is_quantized(model.plan)
        options = loading.keywords() | {"threads": loading.threads or platform.usable_cores()}
        inputs = {info.name: given[info.name] for info in model.inputs} | given
        source = open_source(loading.model)
        assert isinstance(source, FileSource)
        job = Job(str(source.path), inputs, [info.name for info in model.outputs], options)
        results = benchmark.run_benchmark(job, model.interface, peers, seconds, is_quantized, advance)

    ours, judge = results[0], benchmark.deciding_peer(results)
    failure = ""
    if peers and judge is None:
        failure = "no peer could run the model"
    elif judge and not judge.agrees:
        failure = f"the outputs differ from {ENGINES[judge.engine].title}'s"
        failure += "" if feeding.input else " on noise; try a real --input"
    shapes = {name: array.shape for name, array in inputs.items()}
    data = {"model": loading.model, "device": ours.device, "threads": options["threads"], "inputs": shapes}
    data |= {"first_load": first_load, "results": [dataclasses.asdict(result) for result in results]}
    titles = ["engine", ">load", ">p50", ">p90", ">p99", ">peak memory"]
    titles += [">speed-up", "outputs"] if peers else []
    text: list[str | TextTable] = [
        f"device: {ours.device}; threads: {options['threads']}",
        "inputs: " + ", ".join(f"{name} {tensor_type(a.dtype, a.shape)}" for name, a in inputs.items()),
        f"first load, which compiles unless the cache has the model: {duration(first_load)}",
        "",
        TextTable(titles, [_row(result) for result in results if not result.problem]),
        *(f"{ENGINES[result.engine].title}: {result.problem}" for result in results if result.problem),
    ]
    return Report(data, text, failure)


def _row(result: "Measurement") -> list[str]:
    times = map(duration, (result.load, result.p50, result.p90, result.p99))
    row = [f"{ENGINES[result.engine].title} {result.version}", *times, megabytes(result.peak_memory)]
    if result.speedup is None:
        return row
    agreement = f"agree ({result.distance:.1g})"
    if not result.agrees:
        agreement = f"differ ({result.distance:.2g} > {result.tolerance:.2g})"
    return [*row, f"{result.speedup:.2f}x", agreement]
