"""The generic schedule, where it treats a short axis specially."""

import numpy as np
from support import assert_close, compile_options, random_array, run_guarded

import weldnn
from weldnn.expr import minimum


def test_a_free_axis_that_can_only_be_short(target):
    """A slice of a free axis has a small bound, but may be shorter than that."""

    def results(part):
        return {"moved": part.T, "doubled": part + part, "summed": part.sum(1)}

    net = weldnn.Network()
    whole = net.input("x", (37, "columns"))
    part = net.slice(whole, [0, 0], [37, minimum(whole.shape[1], 3)])
    net.output("moved", net.transpose(part, (1, 0)))
    net.output("doubled", net.add(part, part))
    net.output("summed", net.sum(part, 1))
    with compile_options(target) as options:
        model = net.compile(**options)
    for columns in (1, 2, 3, 5):
        x = random_array(np.random.default_rng(columns), (37, columns))
        expected = results(x[:, :3])
        for name, actual in run_guarded(model, {"x": x}, expected).items():
            assert_close(actual, expected[name], what=f"{name} of {columns} columns")
