"""Many small operators in one model, so that one compilation tests them all against LiteRT."""

import numpy as np
from support import assert_close, largest_step, random_array
from tflite_writer import FLOAT, ModelWriter, Type, invoke, litert

import weldnn

# Each covers about -4 to 4.
INT8 = Type(np.int8, 0.031, -7)
UINT8 = Type(np.uint8, 0.033, 121)
INT16 = Type(np.int16, 0.00012)
INT32, INT64, BOOL = Type(np.int32), Type(np.int64), Type(np.bool_)


def rescaled(kind, factor, shift=5):
    """A type with another scale and, where it may have one, another zero point."""
    if kind.scale is None:
        return kind
    return Type(kind.dtype, kind.scale * factor, kind.zero_point + shift * (kind.dtype != np.int16))


class Cases(ModelWriter):
    def __init__(self, seed=0):
        super().__init__()
        self.random = np.random.default_rng(seed)
        self.arrays = []
        self.checks = []

    def given(self, array, kind=None):
        """An input with this value."""
        array = np.asarray(array, kind and kind.dtype)
        self.arrays.append(array)
        return self.input(array.shape, kind or Type(array.dtype))

    def values(self, shape, kind=FLOAT, low=None, high=4):
        """Stored values: over the whole range of a quantised type, or for reals from `low` to `high`."""
        if low is None:
            is_wide = np.dtype(kind.dtype) in (np.int32, np.int64)
            return random_array(self.random, shape, np.int8 if is_wide else kind.dtype).astype(kind.dtype)
        real = self.random.uniform(low, high, shape)
        return np.asarray(real / kind.scale + kind.zero_point if kind.scale else real).astype(kind.dtype)

    def data(self, shape, kind=FLOAT, low=None, high=4):
        return self.given(self.values(shape, kind, low, high), kind)

    def check(self, name, inputs, /, outputs=None, steps=None, tolerance=1e-5, **options):
        """Add an operator whose outputs are compared. Quantised ones may be `steps` apart, by default one."""
        result = self.add(name, inputs, outputs, **options)
        for number in result if isinstance(result, list) else [result]:
            self.compare(number, f"{name} {options}", steps, tolerance)
        return result

    def compare(self, number, label="", steps=None, tolerance=1e-5):
        self.output(number)
        kind = self.types[number]
        steps = int(kind.scale is not None) if steps is None else steps
        self.checks.append((f"output {len(self.checks)} ({kind}) of {label}", steps, tolerance))

    def run(self, backend, reference=True, runs=1, delegate=False):
        """Compare with LiteRT. Later runs take the same inputs, so they differ only by state."""
        data = self.to_bytes()
        judge = litert(data, reference, delegate)
        model = weldnn.load(data, backends=[backend])
        for _ in range(runs):
            self.assert_agreement(self._outputs_of(model), invoke(judge, self.arrays))
        return model

    def outputs(self, backend):
        """weldnn's results alone, for a test that has another judge."""
        return self._outputs_of(weldnn.load(self.to_bytes(), backends=[backend]))

    def _outputs_of(self, model):
        return list(model.run({info.name: array for info, array in zip(model.inputs, self.arrays)}).values())

    def assert_agreement(self, actual, expected):
        failures = []
        for (label, steps, tolerance), ours, theirs in zip(self.checks, actual, expected, strict=True):
            try:
                assert ours.dtype == theirs.dtype
                if steps:
                    assert (apart := largest_step(ours, theirs)) <= steps, f"{apart} steps apart"
                elif ours.dtype.kind == "c":
                    assert_close(
                        ours[..., None].view(np.float32), theirs[..., None].view(np.float32), tolerance
                    )
                else:
                    assert_close(ours, theirs, tolerance)
            except AssertionError as error:
                failures.append(f"{label}: {ours.shape} against {theirs.shape} {str(error)[:300]}")
        assert not failures, "\n".join(failures)


def type_name(kind):
    return np.dtype(kind.dtype).name
