"""The promises of docs/reliability.md that take long or need a quiet machine. Fails if one is broken.

python benchmarks/soak.py [--backend opencl] [idle loads runs shapes scaling denormals overhead]
"""

import argparse
import functools
import os
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from runtime.models import dense, in_new_process, layer_chain, noise, two_convolutions
from runtime.process import assert_flat, holdings, processor_seconds

import weldnn
from weldnn.module import cache


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def idle(arguments):
    """A model of about 1 ms, at 5 Hz for 10 s."""
    model = weldnn.load(dense(noise(256, 256), "batch"), [arguments.backend])
    for x in (noise(int(1.4**power), 256) for power in range(40)):
        call = min(timeit.repeat(functools.partial(model.run, x), number=1, repeat=10))
        if call > 0.8e-3:
            break

    def serve():
        # Outputs are dropped, as keeping them would measure the system's cost of fresh pages.
        for _ in range(50):
            model.run(x)
            time.sleep(0.2)

    used = processor_seconds(serve)
    print(f"a model of {call * 1e3:.2f} ms used {used:.3f} s of processor time in 10 s")
    assert used < 0.3


def loads(arguments):
    """200 different models, each compiled, run and dropped."""

    def load(numbers):
        for number in numbers:
            weldnn.load(dense(noise(256, 256, seed=number), 8), [arguments.backend]).run(noise(8, 256))

    load(range(20))
    before = holdings()
    load(range(20, 220))
    print(f"{before} -> {holdings()}")
    assert_flat(before, holdings())


def runs(arguments):
    """Two tiny models, alternated 100,000 times."""
    models, x = [weldnn.load(dense(noise(4, width)), [arguments.backend]) for width in (3, 5)], noise(2, 4)
    for count in (1000, 100_000):
        before = holdings()
        for number in range(count):
            models[number % 2].run(x)
    print(f"{before} -> {holdings()}")
    assert_flat(before, holdings(), slack=2)


def shapes(arguments):
    """Two convolutions at 500 widths."""
    model = weldnn.load(two_convolutions("1, 3, 48, width", channels=32), [arguments.backend])
    model.run(noise(1, 3, 48, 520))
    before, entries = holdings(), cache.info().entries
    inputs = (noise(1, 3, 48, width) for width in range(16, 516))
    worst = max(seconds(functools.partial(model.run, x)) for x in inputs)
    print(f"the worst run took {worst * 1e3:.2f} ms; {before} -> {holdings()}")
    assert_flat(before, holdings())
    assert worst < 0.05 and cache.info().entries == entries


def scaling(arguments):
    """Cold loads of 500 and 5,000 dense layers, and of batch 1 and 10."""
    code = """
        import sys, time, weldnn
        from runtime.models import layer_chain
        from runtime.process import megabytes
        data = layer_chain(int(sys.argv[2]), int(sys.argv[3]))
        weldnn.load(layer_chain(2), [sys.argv[1]])
        start, memory = time.process_time(), megabytes()
        weldnn.load(data, [sys.argv[1]])
        print(time.process_time() - start, megabytes("VmHWM") - memory)
    """
    costs = []
    for layers, batch in ((500, 1), (5000, 1), (500, 10)):
        costs.append(
            np.array(in_new_process(code, arguments.backend, layers, batch, WELDNN_CACHE_MB=0).split(), float)
        )
        print(
            f"{layers} layers, batch {batch}: {costs[-1][0]:.1f} s of processor time, {costs[-1][1]:.0f} MB"
        )
    assert all((cost < 13 * costs[0]).all() for cost in costs)


def denormals(arguments):
    """The same model on ordinary inputs and on denormal ones."""
    model = weldnn.load(layer_chain(8, 4096), [arguments.backend])
    ordinary, tiny = (
        min(timeit.repeat(functools.partial(model.run, x), number=1, repeat=50))
        for x in (noise(4096, 16), noise(4096, 16) * np.float32(1e-39))
    )
    print(f"{ordinary * 1e6:.0f} us against {tiny * 1e6:.0f} us")
    assert tiny < 1.3 * ordinary


def overhead(arguments):
    """Whole calls of a model with next to no work."""
    model, x = weldnn.load(dense(noise(4, 4)), [arguments.backend], threads=1), noise(2, 4)
    names = {"model": model, "x": x, "out": model.run(x)}
    for call in ("model.run(x)", "model.run({'x': x})", "model.run(x, out=out)"):
        each = min(timeit.repeat(call, number=10_000, repeat=10, globals=names)) / 10_000
        print(f"{call}: {each * 1e6:.2f} us")
        assert each < 2e-6 or arguments.backend != "cpu"


def main():
    trials = {trial.__name__: trial for trial in (idle, loads, runs, shapes, scaling, denormals, overhead)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trials", nargs="*", help=", ".join(trials))
    parser.add_argument("--backend", default="cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["WELDNN_CACHE_DIR"]:
        for name in arguments.trials or trials:
            print(f"{name}: {trials[name].__doc__}", flush=True)
            trials[name](arguments)


if __name__ == "__main__":
    main()
