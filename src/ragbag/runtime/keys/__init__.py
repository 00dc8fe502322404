"""The one stage that turns a request's keys into rows, before validation, and a search's rows into keys."""

from ragbag.runtime.keys.stage import KeyedEngine, MappedJob

__all__ = ["KeyedEngine", "MappedJob"]
