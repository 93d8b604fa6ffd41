"""Several backends in one model, backends from other packages, the automatic choice, and checking kernels."""

from pathlib import Path

import pytest

import weldnn
from weldnn.runtime import auto

from . import plugin
from .models import agrees_with_onnx_runtime, dense, noise, onnx_bytes, two_convolutions


@pytest.fixture(autouse=True)
def _installed_plugin(tmp_path, monkeypatch):
    metadata = tmp_path / "weldnn_plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: weldnn-plugin\nVersion: 1.0\n")
    lines = [
        f"{name.lower()} = {plugin.__name__}:{name}"
        for name in ("Picky", "Remote", "Absent", "Wrong", "Slow")
    ]
    (metadata / "entry_points.txt").write_text("\n".join(["[weldnn.backends]", *lines]))
    monkeypatch.syspath_prepend(tmp_path)


def sandwich(size):
    """A product of this size, then two small pieces of work, with a tanh after the first and the second."""
    text = f"""g (float[{size}, {size}] x) => (float[{size}, {size}] y) {{
        [first] a = MatMul(x, w) [squash] b = Tanh(a) [second] c = Neg(b)
        [again] d = Tanh(c) [last] y = Abs(d) }}"""
    return onnx_bytes(text, w=noise(size, size) / size)


def owners(model):
    return {node: kernel.backend for kernel in model.plan for node in kernel.nodes}


def test_each_node_goes_to_the_first_backend_that_takes_it():
    model = weldnn.load(sandwich(4), ["picky", "cpu"])
    agrees_with_onnx_runtime(model, sandwich(4), {"x": noise(4, 4)})
    assert (owners(model)["first"], owners(model)["squash"]) == ("picky", "cpu")
    refusal = model.plan.refusals[0]
    assert (refusal.backend, refusal.operator, refusal.reason) == ("picky", "tanh", "it has no tanh")
    assert "picky did not take tanh (squash" in str(model.plan)


def test_the_backend_in_the_manual_works_cold_and_from_the_cache(cache_folder, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "adding-a-backend.md").read_text()
    example = {}
    exec(manual.split("```python")[1].split("```")[0], example)
    monkeypatch.setattr(plugin, "Picky", example["NegationBackend"])
    for _ in range(2):
        model = weldnn.load(sandwich(4), ["picky", "cpu"])
        agrees_with_onnx_runtime(model, sandwich(4), {"x": noise(4, 4)})
        assert [node for node, backend in owners(model).items() if backend == "picky"] == ["second"]


def test_nothing_falls_back_to_a_backend_that_is_not_listed():
    with pytest.raises(
        weldnn.UnsupportedModelError, match=r"no listed backend takes tanh \(picky: it has no tanh\)"
    ):
        weldnn.load(sandwich(4), ["picky"])


def test_only_islands_that_pay_for_their_copies_stay():
    model = weldnn.load(sandwich(256), ["remote", "cpu"])
    agrees_with_onnx_runtime(model, sandwich(256), {"x": noise(256, 256)})
    assert [node for node, backend in owners(model).items() if backend == "remote"] == ["first"]
    assert "pay for the copies" in str(model.plan)
    assert set(owners(weldnn.load(sandwich(4), ["remote", "cpu"])).values()) == {"cpu"}
    assert set(owners(weldnn.load(dense(noise(4, 4)), ["remote", "cpu"])).values()) == {"remote"}


def test_branches_side_by_side_share_their_borders():
    lines = [f"a{n} = Mul(x, w{n}) b{n} = Tanh(a{n})" for n in range(4)]
    text = f"g (float[3] x) => (float[3] y) {{ {' '.join(lines)} y = Sum(b0, b1, b2, b3) }}"
    data = onnx_bytes(text, **{f"w{n}": noise(3, seed=n) for n in range(4)})
    model = weldnn.load(data, ["picky", "reference"])
    agrees_with_onnx_runtime(model, data, {"x": noise(3)})
    kernels = model.plan.kernels
    assert len({kernel.segment for kernel in kernels}) == 3
    assert all(kernels[k.sources[0]].operators == ("multiply",) for k in kernels if k.operators == ("tanh",))


def test_a_missing_device_is_passed_over_only_for_another_listed_one():
    model = weldnn.load(sandwich(4), ["absent", "reference"])
    assert model.plan.unavailable == {"absent": "no card is plugged in"}
    with pytest.raises(weldnn.DeviceError, match="no card is plugged in"):
        weldnn.load(sandwich(4), ["absent"])


@pytest.mark.parametrize(("rival", "winner"), [("slow", "cpu"), ("picky", "picky")])
def test_auto_keeps_the_fastest_and_remembers_it(cache_folder, monkeypatch, rival, winner):
    measure = auto.typical_seconds
    monkeypatch.setattr(auto, "accelerators", lambda: [rival])
    monkeypatch.setattr(
        auto, "typical_seconds", lambda model: measure(model) + 0.01 * (list(model.devices) == ["cpu"])
    )
    monkeypatch.setattr(auto, "_TIMING_SECONDS", 0.02)
    for _ in range(2):
        assert next(iter(weldnn.load(dense(noise(4, 4), "batch"), ["auto"]).devices)) == winner
        monkeypatch.setattr(auto, "typical_seconds", None)


def test_check_names_the_first_wrong_kernel():
    report = weldnn.check(sandwich(4), noise(4, 4), backends=["wrong"])
    assert report.first_difference.kernel.nodes == ("squash",)
    assert not report.agrees and "squash" in str(report)


def test_check_leaves_fusion_as_it_is(backend):
    report = weldnn.check(two_convolutions(), noise(1, 3, 8, 9), backends=[backend])
    plan = weldnn.load(two_convolutions(), [backend]).plan
    assert report.agrees
    assert [(c.kernel.schedule, c.kernel.nodes) for c in report.kernels] == [
        (k.schedule, k.nodes) for k in plan
    ]
