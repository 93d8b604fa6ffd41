"""The builder's manual pages and its example work as they are written."""

import inspect
import re
import runpy
import sys
from pathlib import Path

import pytest

import weldnn

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["builder.md", "adding-an-operator.md"])
def test_the_code_on_a_page_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    (tmp_path / "page.py").write_text("\n".join(blocks))
    runpy.run_path(str(tmp_path / "page.py"))


def test_the_page_lists_every_layer():
    table = (ROOT / "docs" / "builder.md").read_text().partition("| family | methods |")[2]
    methods = {name for name, _ in inspect.getmembers(weldnn.Network, callable) if not name.startswith("_")}
    assert set(re.findall(r"`(\w+)`", table)) == methods - {"compile", "validate", "scope"}


def test_the_example_sees_a_cat(monkeypatch, capsys):
    errors = pytest.importorskip("huggingface_hub.errors")
    monkeypatch.setattr(sys, "argv", ["classify.py"])
    try:
        runpy.run_path(str(ROOT / "examples" / "classify.py"), run_name="__main__")
    except errors.LocalEntryNotFoundError:
        pytest.skip("huggingface.co cannot be reached")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 5
    assert all(" cat" in line for line in lines[:3])
