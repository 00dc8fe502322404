"""Observes the commands: their flags, variables, exit codes and JSON fields."""

import contextlib
import io
import json
import os
import runpy
import socket
import subprocess
import sys
from unittest import mock

import typer
from compatibility.surface import REQUIRED, default

# The names in the observed model. They are keys of the JSON, but no part of its form.
_NAMES = ("item", "tied", "rnn")
_JSON_TYPES = {bool: "bool", int: "number", float: "number", str: "text", list: "list", dict: "object"}


def run(*words):
    """The exit code and output of `ragbag`. It runs in this process, which has already imported torch."""
    output = io.StringIO()
    with mock.patch.object(sys, "argv", ["ragbag", *map(str, words)]), contextlib.redirect_stdout(output):
        try:
            runpy.run_module("ragbag", run_name="__main__")
        except SystemExit as ending:
            return ending.code or 0, output.getvalue()
    return 0, output.getvalue()


def flags():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as started:
        run()
    root = typer.main.get_command(started.call_args.args[0])
    for label, command in {"ragbag": root, **{f"ragbag {n}": c for n, c in root.commands.items()}}.items():
        members = {}
        for position, argument in enumerate(p for p in command.params if p.param_type_name == "argument"):
            members[f"#{position}"] = _traits(argument)
        for option in (p for p in command.params if p.param_type_name == "option"):
            members |= {flag: _traits(option) for flag in option.opts}
            members |= {flag: ["switch"] for flag in option.secondary_opts}
        yield f"command {label}", members


def _traits(parameter):
    variables = [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar or []
    return [
        *["switch"] * getattr(parameter, "is_flag", False),
        *["repeats"] * (parameter.multiple or parameter.nargs == -1),
        REQUIRED if parameter.required else default(parameter.default),
        *(f"${name}" for name in variables),
    ]


def json_fields(source, address):
    bundle = source.with_name("converted.ragbag")
    for words in (
        ["cpu"],
        ["inspect", source, "--shards", 2],
        ["convert", source, "-o", bundle, "--max-error", 0.5],
        ["inspect", bundle],
        ["check", source, "--max-error", 0.5],
        ["lookup", address, "item=1,2"],
        ["bench", address, "--duration", 0.3, "--warmup", 0, "--concurrency", 1],
    ):
        code, output = run(*words, "--json")
        assert code == 0, f"ragbag {words} exited with {code}"
        objects = {}
        _collect(json.loads(output), "", objects)
        label = words[0] + " BUNDLE" * (words[1:] == [bundle])
        for path, members in objects.items():
            yield f"{label} --json {path}".strip(), members


def _collect(value, path, objects):
    if isinstance(value, list):
        for item in value:
            _collect(item, f"{path}[]", objects)
    elif isinstance(value, dict):
        for key, item in value.items():
            name = "*" if key in _NAMES else key
            traits = objects.setdefault(path, {}).setdefault(name, [])
            if item is not None and _JSON_TYPES[type(item)] not in traits:
                traits.append(_JSON_TYPES[type(item)])
            _collect(item, f"{path}.{name}", objects)


def exit_codes(source):
    with socket.socket() as deaf, contextlib.redirect_stderr(io.StringIO()):
        deaf.bind(("127.0.0.1", 0))
        cases = {
            "past-max-error": ["check", source, "--max-error", 1e-9],
            "impossible-budget": ["convert", source, "-o", source.with_name("no.ragbag"), "--max-size", 9],
            "missing-file": ["inspect", source.with_name("missing.pt")],
            "unknown-flag": ["cpu", "--misspelt"],
            "no-server": ["lookup", f"127.0.0.1:{deaf.getsockname()[1]}", "item=1", "--timeout", 0.2],
        }
        codes = {case: run(*words)[0] for case, words in cases.items()}
    codes["misspelt-RAGBAG_ISA"] = subprocess.run(
        [sys.executable, "-m", "ragbag", "cpu"],
        env={**os.environ, "RAGBAG_ISA": "misspelt"},
        capture_output=True,
    ).returncode
    yield "exit codes", {case: [str(code)] for case, code in codes.items()}
