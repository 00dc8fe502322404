"""Reasons to think that a model does not compute with the weights that were loaded for it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ragbag.core.errors import listed
from ragbag.formats.components import Component, Components, PlainComponent
from ragbag.formats.extents import Damaged

DOUBTS = "doubts"


class Doubt(NamedTuple):
    # Such as "table". The part may have been left out.
    noun: str
    name: str
    # What follows the name: the cause, and then the remedy.
    text: str


def doubt_messages(doubts: Iterable[Doubt]) -> list[str]:
    """One for each cause, as a model may have hundreds of tables of one class."""
    names: dict[tuple[str, str], list[str]] = {}
    for doubt in doubts:
        names.setdefault((doubt.noun, doubt.text), []).append(doubt.name)
    return [
        f"{noun if len(alike) == 1 else f'each of the {noun}s'} {listed(alike)} {text}"
        for (noun, text), alike in names.items()
    ]


def doubt_components(doubts: Iterable[Doubt]) -> Components:
    """A bundle keeps them, since whoever serves it may never have seen `convert` warn."""
    stored = {str(at): PlainComponent({}, doubt._asdict()) for at, doubt in enumerate(doubts)}
    return {DOUBTS: stored} if stored else {}


def stored_doubts(stored: Mapping[str, Component]) -> list[Doubt]:
    doubts = [Doubt(**component.settings) for component in stored.values()]
    if not all(isinstance(field, str) for doubt in doubts for field in doubt):
        raise Damaged("one of its warnings is not text")
    return doubts
