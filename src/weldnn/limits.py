"""Limits on what a model may ask for. Each lies well above real models."""

RANK = 8
NODES = 100_000
SUBGRAPH_DEPTH = 16
# Of one loop, together with the loops inside it.
LOOP_TRIPS = 100_000
# Kernels on GPUs index with 32 bits.
TENSOR_ELEMENTS = 2**31 - 1
# A larger result than this, and than its inputs, is computed at run time and not stored.
FOLDED_ELEMENTS = 2**22
# All folding in a graph may create this many elements, plus so many for each element of its own constants.
FOLDED_IN_ALL = 2**25
FOLDS_OF_A_CONSTANT = 32
# An optional rewrite does not copy a constant of more bytes than this, as that would raise a load's peak.
COPIED_BYTES = 2**25
# Programs compiled for one shape or one input value: how many a model holds in memory, and how many on disk.
LOADED_VARIANTS = 8
CACHED_VARIANTS = 32
# The outputs of one shape in a run: more bytes than this are not kept for a later run to use again.
RECYCLED_BYTES = 2**30
THREADS = 1024
