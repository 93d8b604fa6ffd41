"""How far a result is from the expected one, as `weldnn.check` measures it."""

from __future__ import annotations

import numpy as np

# The `distance` that floats may have, by the narrowest type that they have passed through.
FLOAT_TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}


def distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference between integers, or the root mean square of the floats' relative errors.

    Each float's error is taken relative to its own size plus the median size. A plain relative L2 error
    would let one huge value, such as a mask's -1e9, hide any fault in the others.
    """
    if actual.shape != expected.shape:
        return np.inf
    differs = ~((actual == expected) | ((actual != actual) & (expected != expected)))
    if not differs.any():
        return 0.0
    with np.errstate(all="ignore"):
        wide = expected.astype(np.float64)
        errors = np.abs(actual.astype(np.float64) - wide)[differs]
        if expected.dtype.kind in "iub":
            return max(1.0, float(errors.max()))
        sizes = np.abs(wide)
        usual = sizes[(sizes > 0) & (sizes < np.inf)]
        floor = max(np.median(usual) if usual.size else 0.0, 1e-30)
        error = np.linalg.norm(errors / (sizes[differs] + floor)) / np.sqrt(expected.size)
    return float(error) if np.isfinite(error) else np.inf
