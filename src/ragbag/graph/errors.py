"""Why a graph cannot be used. Callers turn these into the errors that users see."""

from collections.abc import Iterator
from contextlib import contextmanager

from ragbag.core.errors import CheckpointError


class InvalidGraph(Exception):
    """The graph contradicts itself, or is past a limit. The text is a clause, such as "it has no axis"."""


class UnsupportedGraph(Exception):
    """The graph is sound, but ragbag cannot run it. The text is whole sentences, and ends with the remedy."""


def damaged(fault: str) -> CheckpointError:
    return CheckpointError(f"the model's graph is damaged: {fault}. Export or convert the model again.")


@contextmanager
def refusing_invalid() -> Iterator[None]:
    """For work at load, where a graph whose nodes are each sound may still contradict itself."""
    try:
        yield
    except InvalidGraph as error:
        raise damaged(str(error)) from None
