"""The suite's own guards: which skips CI accepts, and where Ray may start."""

import os
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


@pytest.mark.parametrize(
    ("interfaces", "reason"),
    [
        (["lo", "eth0"], "nothing but loopback"),
        (["eth0"], "nothing but loopback"),
        (["lo"], "could not import 'ray'"),
    ],
)
def test_ray_is_not_even_imported_beside_a_network(monkeypatch, interfaces, reason):
    monkeypatch.setattr(socket, "if_nameindex", lambda: list(enumerate(interfaces, 1)))
    monkeypatch.setattr(os, "environ", os.environ.copy())
    # Whatever the guard decides, Ray cannot be imported here.
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(pytest.skip.Exception, match=reason):
        runpy.run_path(str(TESTS / "test_ray.py"))


@pytest.mark.parametrize(
    ("options", "status", "summary"),
    [([], 0, "4 skipped"), (["--expected-skips=expected.txt"], 1, "1 failed, 1 skipped, 2 errors")],
)
def test_a_skip_that_is_not_listed_fails_on_request(tmp_path, options, status, summary):
    for name in ("conftest.py", "support.py"):
        shutil.copy(TESTS / name, tmp_path)
    (tmp_path / "expected.txt").write_text("# A comment\n\nno GPU\n")
    (tmp_path / "test_file.py").write_text("import pytest\npytest.importorskip('no_such_package')\n")
    (tmp_path / "test_functions.py").write_text(
        "import pytest\n"
        "def test_listed(): pytest.skip('no GPU was found')\n"
        "def test_unlisted(): pytest.skip('no reason')\n"
        "@pytest.mark.skip(reason='marked')\n"
        "def test_marked(): ...\n"
    )
    command = [sys.executable, "-m", "pytest", "--continue-on-collection-errors", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status and summary in done.stdout, done.stdout
