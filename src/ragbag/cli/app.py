"""Parses the command line, and runs the command that it names."""

import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from ragbag import __version__

# Each is a function of that name in the module of that name.
COMMANDS = ("serve", "inspect", "convert", "check", "score", "lookup", "bench", "cpu")


def _with_bare_switches(parameters: list[Any]) -> list[Any]:
    """Some releases of typer show <bool> after a switch, as if it took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_switches(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_switches(super().get_params(ctx))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"ragbag {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Quantize a recommender, serve its scores, tables, LSTMs and GRUs, and check it against fp32."""


def run() -> None:
    app = typer.Typer(cls=_Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    # Importing only the command that was asked for keeps grpc out of the others' start-up.
    for name in [name for name in COMMANDS if sys.argv[1:2] == [name]] or COMMANDS:
        app.command(name, cls=_Command)(getattr(import_module(f"ragbag.cli.{name}"), name))
    try:
        app(prog_name="ragbag")
    finally:
        sys.stdout.flush()  # so that a failure to write is ours to report
