import dataclasses
import inspect

import pytest
import typer
from typer.testing import CliRunner

import ragbag
from ragbag import Feature, InvalidRequest
from ragbag.cli.options import Source, progress_bar, with_load_options
from ragbag.loading.options import LoadOptions


def parse(line, **environment):
    parsed = []
    app = typer.Typer()

    @app.command()
    @with_load_options()
    def command(source: Source, options: LoadOptions) -> None:
        parsed.append(options)

    result = CliRunner().invoke(app, ["model.pt", *line.split()], env=environment, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return parsed[0]


CASES = [
    ("dtype", "int4", "int4"),
    ("dtype", "fp16,item*=int4", {"*": "fp16", "item*": "int4"}),
    ("dense", "int8,top.0=fp32", {"*": "int8", "top.0": "fp32"}),
    ("tables", "user,item", ["user", "item"]),
    (
        "features",
        "a=item,b=t:1:mean:0",
        {"a": Feature("item"), "b": Feature("t:1", pooling="mean", padding_id=0)},
    ),
    ("features", "a=item::3", {"a": Feature("item", padding_id=3)}),
    ("pooling", "a=b=mean", {"a=b": "mean"}),
    ("padding_id", "0", 0),
    ("padding_id", "none", {"*": None}),
    ("keys", "item=a.json,user=day=3/b.csv,out=none", {"item": "a.json", "user": "day=3/b.csv", "out": None}),
    ("keys", "items.txt", "items.txt"),
    ("unknown_id", "0,item=none", {"*": 0, "item": None}),
    ("root", "ema", "ema"),
    ("layout", "item=int8:16,rnn=bidirectional", {"item": "int8:16", "rnn": "bidirectional"}),
    ("threads", "3", 3),
    ("backend", "reference,encode=native", {"lookup": "reference", "encode": "native", "top_k": "reference"}),
    ("costs", "lstm.flops=1e6", {"lstm": {"flops": 1e6}}),
]


@pytest.mark.parametrize(("name", "text", "value"), CASES)
def test_a_flag_and_its_variable_give_the_option(name, text, value):
    flag, expected = f"--{name.replace('_', '-')}", LoadOptions(**{name: value})
    assert parse(f"{flag} {text}") == expected
    assert parse(" ".join(f"{flag} {item}" for item in text.split(","))) == expected
    assert parse("", **{f"RAGBAG_{name.upper()}": text}) == expected


def test_switches_have_three_states():
    assert parse("") == LoadOptions()
    assert parse("--mmap --no-reduce-range") == LoadOptions(mmap=True, reduce_range=False)
    assert parse("--no-mmap", RAGBAG_MMAP="1", RAGBAG_REDUCE_RANGE="1") == LoadOptions(
        mmap=False, reduce_range=True
    )


def test_every_option_of_load_has_a_flag():
    options = set(inspect.signature(ragbag.load).parameters) - {"source"}
    assert options == {field.name for field in dataclasses.fields(LoadOptions)}
    # A command has no live module to export.
    assert options - {"example", "method"} == {name for name, _, _ in CASES} | {"mmap", "reduce_range"}


@pytest.mark.parametrize(
    "line",
    [
        "--dtype int2",
        "--dtype int8 --dtype int4",
        "--padding-id first",
        "--unknown-id first",
        "--keys item=",
        "--keys item=a --keys item=b",
        "--keys a --keys item=b",
        "--features item",
        "--features a=x,a=y",
        "--dtype ,",
    ],
)
def test_a_malformed_flag_is_refused(line):
    with pytest.raises(InvalidRequest):
        parse(line)


def test_the_progress_bar_shows_only_on_a_terminal(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    with progress_bar("converting") as progress:
        assert progress is None
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar("converting") as progress:
        progress(500_000_000, 2_000_000_000)
    output = capsys.readouterr()
    assert ("0.5/2.0 GB" in output.err, output.out) == (True, "")
