"""The `weldnn` command."""


def main() -> None:
    # The processes that `bench` measures import this package too, and must not carry typer.
    from weldnn.cli.app import app

    app(prog_name="weldnn")
