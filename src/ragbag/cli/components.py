"""How `inspect` and `convert` show each kind of component."""

from typing import Any, Protocol

from ragbag.cli import rnns


class View(Protocol):
    def describe_source(self, source: Any, dtype: str, /) -> dict[str, Any]:
        """Its entry in `inspect --json`, given the dtype that it would load as."""

    def print_sources(self, entries: dict[str, Any], /) -> None: ...

    def describe_stored(self, component: Any, /) -> dict[str, Any]:
        """Its entry in `convert --json`, which includes `dtype` and `nbytes`."""

    def format_shape(self, entry: dict[str, Any], /) -> str: ...


VIEWS: dict[str, View] = {"lstms": rnns, "grus": rnns}
