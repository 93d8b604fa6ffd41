import os
import signal
import socket

import numpy as np
import pytest
from onnx_format.sketch import Sketch
from support import assert_close

import weldnn

# Ray looks for clouds' metadata services as it starts, so it must have no way out of this machine.
if [name for _, name in socket.if_nameindex()] != ["lo"]:
    pytest.skip(
        "Ray runs only in a network namespace with nothing but loopback; see .ci/run", allow_module_level=True
    )

# Despite its name, this keeps Ray on loopback on every system. Ray reads it when it is imported.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
ray = pytest.importorskip("ray")
from pyarrow import parquet  # noqa: E402

from weldnn.ray import Predictor  # noqa: E402


def doubling(*shape):
    sketch = Sketch(free=True)
    given = sketch.input(*shape)
    taken = sketch.Add(given, given)
    return sketch.output(taken).data(), given, taken


@pytest.mark.parametrize("batch", [1, 3, "1"])
def test_any_count_of_rows_fits_the_model(batch):
    data, given, taken = doubling(batch, 2)
    rows = np.arange(10.0).reshape(5, 2)
    result = Predictor(data, columns={given: "row"})({"row": rows, "id": np.arange(5)})
    assert list(result) == ["id", taken]
    assert_close(result[taken], rows * 2)


def test_a_network_in_place_of_a_path():
    net = weldnn.Network()
    net.output("y", net.input("x", ("batch", 2)) * 2)
    assert Predictor(net)({"x": np.float32([[1, 2]])})["y"].tolist() == [[2, 4]]


def test_rows_of_different_shapes():
    data, given, taken = doubling("1", "2")
    rows = np.array([np.float32([1, 2]), np.float32([3, 4, 5])], object)
    assert [row.tolist() for row in Predictor(data)({given: rows})[taken]] == [[2, 4], [6, 8, 10]]
    with pytest.raises(weldnn.InputError, match="no column"):
        Predictor(data)({"other": rows})


@pytest.fixture
def local_ray(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Ray's workers would otherwise give way to the other tests, and starve.
    monkeypatch.setenv("RAY_worker_niceness", "0")
    # Even with statistics off, Ray asks the clouds' metadata services where it is, unless this file tells it.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    monkeypatch.setenv("HOME", str(tmp_path))
    ray.init(
        "local",
        num_cpus=3,
        include_dashboard=False,
        object_store_memory=100 << 20,
        _node_ip_address="127.0.0.1",
    )
    yield
    ray.shutdown()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_no_row_is_lost_or_doubled_when_a_worker_is_killed(local_ray, tmp_path):
    data, given, taken = doubling("1", 2)

    class Doomed(Predictor):
        def __init__(self):
            super().__init__(data, columns={given: "row"})
            (tmp_path / f"load-{os.getpid()}").write_text(str(self.threads))

        def __call__(self, batch):
            if 37 in batch["id"] and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch)

    rows = ray.data.from_items(
        [{"id": n, "row": np.float32([n, -n])} for n in range(80)], override_num_blocks=8
    )
    pool = ray.data.ActorPoolStrategy(size=1)
    rows.map_batches(Doomed, batch_size=4, num_cpus=1, compute=pool).write_parquet(str(tmp_path / "out"))

    stored = parquet.read_table(tmp_path / "out").to_pylist()
    assert sorted((row["id"], list(row[taken])) for row in stored) == [
        (n, [2 * n, -2 * n]) for n in range(80)
    ]
    assert [path.read_text() for path in tmp_path.glob("load-*")] == ["1", "1"]
