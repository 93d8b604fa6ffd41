"""Every schedule of both families gives the reference's result, with whichever candidate the tuner picks."""

import dataclasses
import functools

import pytest
from support import seeds

from gpu.cases import CASES, DEVICES, any_candidate, make_trial, require
from weldnn.backends.gpu import opencl
from weldnn.backends.gpu.schedules import base
from weldnn.backends.gpu.target import Target
from weldnn.writer.wide import WideWriter

_trial = functools.lru_cache(maxsize=16)(make_trial)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize(
    ("case", "dtype"), [(case, "float32") for case in CASES] + [("products", "uint8"), ("bottleneck", "int8")]
)
def test_any_candidate_is_right(case, dtype, seed, device):
    require(device)
    with any_candidate(seed):
        _trial(case, dtype, seed).check(backends=[device])


def _is_matrix(choice):
    return getattr(getattr(choice.parameters, "tile", choice.parameters), "matrix", False)


def _emulate_matrix_unit(writer, text, results, args, updates):
    """mma.sync, from the layout of its fragments in NVIDIA's PTX manual, through local memory."""
    if not hasattr(writer, "fragments"):
        writer.fragments = "fragments"
        writer._lines.insert(0, f"local int fragments[{writer.threads * 6}];")
    stores = " ".join(f"fragments[get_local_id(0) * 6 + {at}] = {arg.text};" for at, arg in enumerate(args))
    writer.line(f"barrier(CLK_LOCAL_MEM_FENCE); {stores} barrier(CLK_LOCAL_MEM_FENCE);")
    for place, result in enumerate(results):
        writer.line(
            f"{result.text} += fragment_{'bytes' if '.s8' in text else 'halves'}(fragments, {place});"
        )


_FRAGMENT = """
__attribute__((noinline)) {0} fragment_{1}(local int *all, int place) {{
  int lane = get_local_id(0) % 32, column = lane % 4 * 2 + place % 2;
  local int *warp = all + (get_local_id(0) - lane) * 6;
  {0} total = 0;
  for (int quarter = 0; quarter < 4; quarter++) for (int high = 0; high < 2; high++) {{
    int a = warp[(lane / 4 * 4 + quarter) * 6 + high * 2 + place / 2], b = warp[(column * 4 + quarter) * 6 + 4 + high];
    total += {2};
  }}
  return total;
}}
"""
_FRAGMENTS = _FRAGMENT.format("int", "bytes", "dot_bytes(as_char4(a), as_char4(b))") + _FRAGMENT.format(
    "float", "halves", "widen_half(a) * widen_half(b) + widen_half(a >> 16) * widen_half(b >> 16)"
)


@pytest.mark.parametrize("device", ["opencl:desktop", "cuda:desktop"])
@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize(
    ("case", "dtype"), [("products", "uint8"), ("bottleneck", "int8"), ("attention", "float16")]
)
def test_matrix_units(case, dtype, seed, device, monkeypatch):
    require(device)
    if device.startswith("opencl") and not opencl.open_driver(0).target.architecture:
        dialect = base.dialect_for(opencl.open_driver(0).target).extended(_FRAGMENTS)
        monkeypatch.setattr("weldnn.backends.gpu.compiler.dialect_for", lambda target: dialect)
        monkeypatch.setattr(Target, "has_matrix_units", True)
        monkeypatch.setattr(WideWriter, "assemble", _emulate_matrix_unit)
    with any_candidate(
        seed, lambda choice: _is_matrix(choice) and choice.numbers[-6] * choice.numbers[-5] <= 4
    ) as made:
        _trial(case, dtype, seed).check(backends=[device])
    assert any(map(_is_matrix, made))


def test_weights_in_images(monkeypatch, tmp_path):
    """Adreno reads weights faster from images. Any device with images can check that path."""
    require("opencl")
    driver = opencl.open_driver(0)
    monkeypatch.setattr(driver, "target", dataclasses.replace(driver.target, image_pixels=65536))
    monkeypatch.setenv("WELDNN_DUMP", str(tmp_path))
    _trial("products", "float32", 0).check(backends=["opencl:mobile"])
    assert any("read_imageui" in path.read_text() for path in tmp_path.glob("*.cl"))
