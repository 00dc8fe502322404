"""The `ragbag` command."""

import io
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from ragbag import __version__
from ragbag.core.errors import RagbagError

# Each is a function of that name in the module of that name.
COMMANDS = ("serve", "inspect", "convert", "check", "lookup", "bench", "cpu")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"ragbag {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Quantize a recommender's embedding tables and LSTMs, serve them, and check them against fp32."""


def _run() -> None:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    # Importing only the command that was asked for keeps grpc out of the others' start-up.
    for name in [name for name in COMMANDS if sys.argv[1:2] == [name]] or COMMANDS:
        app.command(name)(getattr(import_module(f"ragbag.cli.{name}"), name))
    try:
        app(prog_name="ragbag")
    finally:
        sys.stdout.flush()  # so that a failure to write is ours to report


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may not fit the terminal's encoding
    try:
        _run()
    except KeyboardInterrupt:
        sys.exit(130)
    except (RagbagError, OSError) as error:
        if isinstance(error, OSError):
            # Python would try again at exit to write what is left.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
