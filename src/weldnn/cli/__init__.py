"""The `weldnn` command."""

import sys


def main() -> None:
    # The processes that `bench` measures import this package too, and typer would add to their memory.
    from weldnn.cli.app import app

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="weldnn")
