"""The arguments of `ragbag serve`: one SOURCE, or several models as NAME=SOURCE."""

import os
from dataclasses import dataclass
from pathlib import Path

from ragbag.core.errors import CheckpointError, InvalidRequest, quoted
from ragbag.loading.narrowing import narrowed, require_all_used
from ragbag.loading.options import LoadOptions
from ragbag.server.logs import about_model
from ragbag.server.settings import Settings

_LONGEST_NAME = 255


@dataclass(frozen=True)
class NamedSources:
    paths: dict[str, Path]
    # False for a lone SOURCE, whose name then labels no metric and no log line.
    is_labelled: bool

    def options(self, given: LoadOptions) -> dict[str, LoadOptions]:
        """Each model's share of the load flags."""
        if len(self.paths) == 1:
            return dict.fromkeys(self.paths, given)
        shares = {}
        for name, path in self.paths.items():
            with about_model(name):
                if not path.exists():  # said now, and not after the loads before it
                    raise CheckpointError(f"{quoted(path)} does not exist. Check the path.")
                shares[name] = narrowed(given, path)
        require_all_used(given, shares.values())
        return shares


def parse_sources(arguments: list[str], name_flag: str | None) -> NamedSources:
    given = [_split(argument) for argument in arguments]
    if len(given) == 1 and given[0][0] is None:
        path = given[0][1]
        return NamedSources({_stem(path) if name_flag is None else _valid("--name", name_flag): path}, False)
    if name_flag is not None:
        raise InvalidRequest(
            "--name is for a lone SOURCE. Leave it out, and write each model as NAME=SOURCE."
        )
    paths: dict[str, Path] = {}
    for stated, path in given:
        name = _stem(path) if stated is None else _valid("a model's name", stated)
        if name in paths:
            raise InvalidRequest(
                f"{quoted(paths[name])} and {quoted(path)} are both named {quoted(name)}. "
                "Give each a name of its own, as NAME=SOURCE."
            )
        paths[name] = path
    return NamedSources(paths, True)


def _split(argument: str) -> tuple[str | None, Path]:
    """A path may hold an equals sign, as in `lr=0.1.pt`, so one that exists is never cut."""
    name, equals, path = argument.partition("=")
    if not equals or os.sep in name or os.path.lexists(os.path.expanduser(argument)):
        return None, Path(argument).expanduser()
    if not path or len(name) > _LONGEST_NAME:
        raise InvalidRequest(
            f"{quoted(argument)} is neither a file nor NAME=SOURCE. A name has 1 to {_LONGEST_NAME} "
            "characters, as in ranker=model.pt2."
        )
    return name, Path(path).expanduser()


def _stem(path: Path) -> str:
    stem = path.absolute().stem.encode(errors="replace").decode()
    return "".join(c if c.isprintable() else "_" for c in stem) or Settings.name


def _valid(subject: str, name: str) -> str:
    if not name or not name.isprintable():
        raise InvalidRequest(f"{subject} is {quoted(name)}, but must be printable text.")
    return name
