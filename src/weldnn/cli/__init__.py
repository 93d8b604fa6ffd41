"""The `weldnn` command."""

import sys


def main() -> None:
    # The processes that `bench` measures import this package too, and typer would add to their memory.
    try:
        from weldnn.cli.app import app
    except ModuleNotFoundError as error:
        sys.exit(f"error: the command line needs {error.name}; install weldnn with its dependencies")

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="weldnn")
