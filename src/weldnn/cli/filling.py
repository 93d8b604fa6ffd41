"""`weldnn cache fill`."""

import dataclasses
from typing import Annotated

import typer

from weldnn.backends.cpu.processor import PROCESSORS
from weldnn.cli import terminal
from weldnn.cli.options import LoadingOptions
from weldnn.cli.terminal import Report
from weldnn.errors import InputError
from weldnn.module import cache
from weldnn.runtime.options import LoadOptions
from weldnn.tools.formatting import TextTable, megabytes
from weldnn.tools.inputs import InputFiles


@dataclasses.dataclass
class FillOptions(LoadingOptions):
    model: Annotated[  # type: ignore[assignment]
        list[str], typer.Argument(metavar="MODEL...", help=".tflite or .onnx files, or hf:// addresses.")
    ]


def cache_fill(
    loading: FillOptions,
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="CPU", help=f"Give it once for each of {', '.join(PROCESSORS)}."),
    ] = None,
    example: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="A .npz or .npy file with the inputs of a run, whose case to add."),
    ] = None,
    feedback: Annotated[
        list[str] | None,
        typer.Option(metavar="OUTPUT=INPUT", help="A pair of load's feedback, in its order."),
    ] = None,
    extra_output: Annotated[
        list[str] | None, typer.Option(metavar="TENSOR", help="One of load's extra_outputs, in its order.")
    ] = None,
    tune: Annotated[str, typer.Option(metavar="LEVEL", help="none, rapid, normal or exhaustive.")] = "none",
) -> Report:
    """Compile models into the cache, for this machine or for other processors, which then need no compiler.

    `weldnn cache fill model.onnx --target avx2 --target cortex-a76`
    """
    from weldnn.tools.filling import check_kept, check_targets, fill_cache

    check_targets(target or ())
    for pair in feedback or ():
        if "=" not in pair:
            raise InputError(f"--feedback is {pair!r}, wanted OUTPUT=INPUT")
    pairs = dict(pair.split("=", 1) for pair in feedback) if feedback else None
    targets: list[str | None] = [*dict.fromkeys(target)] if target else [None]
    rows, entries = [], set()
    for model in loading.model:
        one = LoadingOptions(**vars(loading))
        one.model = model
        interface = one.describe()
        # A TFLite model's tensors may go by their numbers.
        is_tflite = interface.format == "tflite"
        extras = [int(name) if is_tflite and name.isdecimal() else name for name in extra_output or ()]
        options = LoadOptions(**one.keywords(), feedback=pairs, extra_outputs=extras, tune=tune)
        examples = [InputFiles(interface, [(None, file)]).read() for file in example or ()]
        for processor in targets:
            filled = fill_cache(model, processor, options, examples)
            entries |= filled.entries
            rows.append(
                {
                    "model": model,
                    "target": processor,
                    "programs": len(filled.entries),
                    "deferred": filled.deferred or None,
                }
            )
        if filled.deferred:
            terminal.note(
                f"warning: some runs of {model} may need the compiler, since {filled.deferred}; "
                "give --example or --shape for those that will come"
            )
    # Later models may have pushed out earlier ones.
    check_kept(entries)
    info = cache.info()
    table = [[row["model"], row["target"] or "this machine", row["programs"]] for row in rows]
    return Report(
        {"filled": rows, "folder": str(info.folder), "size": info.size},
        [TextTable(["model", "target", ">programs"], table), f"{info.folder} has {megabytes(info.size)}"],
    )
