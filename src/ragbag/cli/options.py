"""The flags of `ragbag.load`, declared once for every command that takes a SOURCE.

@with_load_options()
def serve(source: Source, options: LoadOptions, port: int = 8001) -> None: ...
"""

import functools
import inspect
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import progress as bars
from rich.console import Console

from ragbag.core.description import POOLINGS, Feature
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.formats.blocks import Progress
from ragbag.formats.names import EVERY
from ragbag.kernels.cost import parse_cost_overrides
from ragbag.loading.options import LoadOptions

Source = Annotated[
    Path,
    typer.Argument(metavar="SOURCE", help="A checkpoint's file or folder, or a bundle.", show_default=False),
]

# The flags that only matter to a running model.
RUN_FLAGS = ("mmap", "reduce_range", "backend", "costs")

_FEATURE = re.compile(rf"([^=]+)=(.+?)(?::({'|'.join(POOLINGS)}|)(?::(-?[0-9]{{1,19}}))?)?", re.DOTALL)


def _flag(
    name: str, kind: Any, help_text: str, *spellings: str, metavar: str | None = None
) -> inspect.Parameter:
    option = typer.Option(
        *spellings,
        help=help_text,
        metavar=metavar,
        envvar=f"RAGBAG_{name.upper()}",
        show_default=False,
        rich_help_panel="Loading",
    )
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_FLAGS = (
    _flag(
        "dtype",
        list[str],
        "fp32, fp16, int8 or int4, for all or as GLOB=DTYPE. Default: as it was quantized, else int8, "
        "or fp32 at width 1.",
        metavar="DTYPE",
    ),
    _flag(
        "dense",
        list[str],
        "fp32 or int8, for all the graph's dense layers or as GLOB=FORMAT. Default: as bundled, else fp32.",
        "--dense",
        metavar="FORMAT",
    ),
    _flag(
        "tables", list[str], "The matrices to load as tables, by name or glob.", "--tables", metavar="NAMES"
    ),
    _flag(
        "features",
        list[str],
        "Another feature, as NAME=TABLE, NAME=TABLE:POOLING or NAME=TABLE:POOLING:PADDING_ID.",
        "--features",
        metavar="FEATURE",
    ),
    _flag(
        "pooling",
        list[str],
        "sum, mean, max or none, for all or as GLOB=POOLING.",
        "--pooling",
        metavar="MODE",
    ),
    _flag(
        "padding_id",
        list[str],
        "The id that counts for nothing, for all or as GLOB=ID; or none.",
        metavar="ID",
    ),
    _flag(
        "keys",
        list[str],
        "A table's keys: JSON, .npy, one a line, or CSV with rows. TABLE=none takes them away.",
        "--keys",
        metavar="TABLE=FILE",
    ),
    _flag(
        "unknown_id",
        list[str],
        "The row that an unknown key reads, for all or as GLOB=ROW; or none.",
        metavar="ROW",
    ),
    _flag("root", str, "The dotted key of the part to load, in a file of several models.", metavar="KEY"),
    _flag(
        "layout",
        list[str],
        "What a quantized checkpoint does not record, as in item=int8:16.",
        metavar="SPEC",
    ),
    _flag("threads", int, "The most threads to use. Default: the available cores.", metavar="N"),
    _flag(
        "mmap",
        bool,
        "Serve tables from disk. Default: only if they do not fit in memory.",
        "--mmap/--no-mmap",
    ),
    _flag(
        "reduce_range",
        bool,
        "Give int8 layers 7-bit activations. The default follows the CPU.",
        "--reduce-range/--no-reduce-range",
    ),
    _flag("backend", list[str], "native, fbgemm or reference, for all or as lookup=fbgemm.", metavar="NAME"),
    _flag(
        "costs",
        list[str],
        "A cost override, as OPERATOR.flops=N or OPERATOR.bytes_accessed=N.",
        "--costs",
        metavar="COST",
    ),
)


def with_load_options(
    *, without: Collection[str] = ()
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replaces a command's `options` parameter with the load flags, less those named in `without`."""
    flags = [flag for flag in _FLAGS if flag.name not in without]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(command, eval_str=True).parameters
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in own.values() if p.name != "options"] + flags

        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {flag.name: arguments.pop(flag.name) for flag in flags}
            command(options=parse_load_options(**given), **arguments)

        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def parse_load_options(**given: Any) -> LoadOptions:
    parsers: dict[str, Callable[[list[str]], Any]] = {
        "dtype": lambda texts: parse_per_name("--dtype", texts),
        "dense": lambda texts: parse_per_name("--dense", texts),
        "tables": _items,
        "features": _features,
        "pooling": lambda texts: parse_per_name("--pooling", texts),
        "padding_id": lambda texts: parse_per_name("--padding-id", texts, _padding_id),
        "keys": _keys,
        "unknown_id": lambda texts: parse_per_name("--unknown-id", texts, _unknown_id),
        "layout": lambda texts: parse_per_name("--layout", texts),
        "backend": _backend,
        "costs": lambda texts: parse_cost_overrides(_items(texts)),
    }
    stated = {name: value for name, value in given.items() if value not in (None, [])}
    options = LoadOptions(
        **{name: parsers[name](value) if name in parsers else value for name, value in stated.items()}
    )
    options.choices  # noqa: B018 (refuses bad values before a command starts its work)
    return options


def _items(texts: list[str]) -> list[str]:
    """A flag may be repeated, or hold a list with commas."""
    items = [item.strip() for text in texts for item in text.split(",") if item.strip()]
    if not items:
        raise InvalidRequest("a flag has an empty value. Give it one, or leave the flag out.")
    return items


def parse_per_name(flag: str, texts: list[str], parse: Callable[[str], Any] = str) -> Any:
    values: dict[str, Any] = {}
    for item in _items(texts):
        pattern, equals, text = item.rpartition("=")
        pattern, value = pattern.strip() if equals else EVERY, parse(text.strip())
        if values.setdefault(pattern, value) != value:
            raise InvalidRequest(f"{flag} gives {quoted(pattern)} two values. Keep one.")
    return values[EVERY] if list(values) == [EVERY] and values[EVERY] is not None else values


def _padding_id(text: str) -> int | None:
    if text.lower() != "none" and not re.fullmatch(r"-?[0-9]{1,19}", text):
        raise InvalidRequest(f"--padding-id is {quoted(text)}, but must be an id, or none.")
    return None if text.lower() == "none" else int(text)


def _unknown_id(text: str) -> int | None:
    if text.lower() != "none" and not re.fullmatch(r"-?[0-9]{1,19}", text):
        raise InvalidRequest(f"--unknown-id is {quoted(text)}, but must be a row's number, or none.")
    return None if text.lower() == "none" else int(text)


def _keys(texts: list[str]) -> Any:
    """A path may hold commas and equals signs, so a value is cut only where it names no file."""
    files: dict[str, str | None] = {}
    for text in texts:
        is_one = os.path.isfile(text) or os.path.isfile(text.partition("=")[2])
        for item in [text] if is_one else re.split(r",(?=[^,=/]+=)", text):
            pattern, _, path = (
                item.partition("=") if "=" in item and not os.path.isfile(item) else ("", "", item)
            )
            if not path:
                raise InvalidRequest(
                    f"--keys is {quoted(item)}, but must name a file, as in item=items.json."
                )
            value = None if path.lower() == "none" else path
            if files.setdefault(pattern.strip(), value) != value:
                raise InvalidRequest(f"--keys gives {quoted(pattern or EVERY)} two files. Keep one.")
    if "" not in files:
        return files
    if len(files) > 1:
        raise InvalidRequest("one --keys does not name its table. Write each as in item=items.json.")
    return files[""] or {EVERY: None}


def _backend(texts: list[str]) -> Any:
    chosen = parse_per_name("--backend", texts)
    if isinstance(chosen, dict) and EVERY in chosen:
        chosen = dict.fromkeys(("lookup", "encode", "top_k"), chosen.pop(EVERY)) | chosen
    return chosen


def _features(texts: list[str]) -> dict[str, Feature]:
    features: dict[str, Feature] = {}
    for item in _items(texts):
        match = _FEATURE.fullmatch(item)
        if not match:
            raise InvalidRequest(
                f"--features is {quoted(item)}, but must be like clicked=item or clicked=item:mean:0."
            )
        feature = Feature(match[2], pooling=match[3] or None, padding_id=int(match[4]) if match[4] else None)
        if features.setdefault(match[1], feature) != feature:
            raise InvalidRequest(f"--features defines {quoted(match[1])} twice. Keep one.")
    return features


@contextmanager
def progress_bar(label: str) -> Iterator[Progress | None]:
    """A bar on standard error, if that is a terminal."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield None
        return
    columns = (bars.TextColumn(label), bars.BarColumn(), bars.DownloadColumn(), bars.TimeRemainingColumn())
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
