"""The `weldnn` command."""

import sys


def main() -> None:
    # The processes that `bench` measures import this package too, and must not carry typer.
    from weldnn.cli.app import app

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="weldnn")
