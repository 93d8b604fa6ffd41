"""Rewrites that bring every graph to the few forms that kernels are tuned for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from weldnn import settings
from weldnn.errors import WeldError
from weldnn.graph import Graph
from weldnn.passes.layout.transposes import sink_transposes
from weldnn.passes.precision import reduce_precision
from weldnn.passes.quantization import folding
from weldnn.passes.quantization.signs import unify_signs
from weldnn.passes.rewriting import rewrite
from weldnn.passes.sensitivity import find_sensitivity
from weldnn.passes.simplify import dilation, windows
from weldnn.passes.simplify.affine import fold_affine
from weldnn.passes.simplify.conv3d import flatten_volumes
from weldnn.passes.simplify.epilogues import gather_epilogues
from weldnn.passes.simplify.group_norm import split_group_norm
from weldnn.passes.simplify.identities import simplify
from weldnn.passes.simplify.idioms import restore_idioms
from weldnn.passes.simplify.transposed import expand_transposed_convolutions

__all__ = ["optimize", "run_passes"]


def optimize(graph: Graph, **options: object) -> None:
    """Rewrite the graph in place, with the options of `run_passes`."""
    for _ in run_passes(graph, **options):  # type: ignore[arg-type]
        pass


def run_passes(
    graph: Graph,
    *,
    rounding: str = "float",
    precision: str = "float32",
    signed_activations: bool = False,
    is_subgraph: bool = False,
) -> Iterator[str]:
    """Rewrite the graph in place, and give the name of each pass once it has run.

    The graph's inputs and outputs keep their names, shapes and types.
    """

    def keep_direct(graph: Graph) -> None:
        # One exact zero says nothing of a sum over a whole axis, as in the L2 norm that ends many networks.
        levels = find_sensitivity(graph, is_subgraph, through_reductions=False)
        rewrite(graph, windows.keep_direct.given(levels=levels))

    passes: list[tuple[str, Callable[[Graph], None]]] = [
        ("dilation", lambda graph: rewrite(graph, dilation.restore_dilation)),
        ("simplify", simplify),
        ("idioms", restore_idioms),
        ("layout", sink_transposes),
        ("quantization", partial(folding.fold_layers, rounding=rounding)),
        ("lookup tables", partial(folding.fold_elementwise, rounding=rounding)),
        ("padding", lambda graph: rewrite(graph, windows.fold_padding, dilation.fold_crop)),
        ("windows", lambda graph: rewrite(graph, windows.trim_taps, windows.whole_image, windows.add_height)),
        ("group norm", lambda graph: rewrite(graph, split_group_norm)),
        ("epilogues", gather_epilogues),
        ("affine", partial(fold_affine, exact_outputs=is_subgraph)),
        ("transposed convolution", expand_transposed_convolutions),
        ("volumes", flatten_volumes),
        ("direct convolution", keep_direct),
        ("signs", partial(unify_signs, signed=signed_activations)),
        ("precision", partial(reduce_precision, precision=precision)),
        ("simplify", simplify),
    ]
    _dump(graph, 0, "as read")
    for number, (name, run) in enumerate(passes, 1):
        try:
            # Rules test the constants that they compute, so an overflow needs no warning.
            with np.errstate(all="ignore"):
                run(graph)
        except Exception as error:
            if not isinstance(error, WeldError):
                error.add_note(
                    f"in the {name!r} pass; set WELDNN_DUMP to a folder to see the graph before it"
                )
            raise
        _dump(graph, number, name)
        yield name
    graph.prune()


def _dump(graph: Graph, number: int, name: str) -> None:
    if settings.dump_folder():
        settings.dump(f"graph-{number:02}-{name}.txt", f"{graph}\n")
