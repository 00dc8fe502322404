"""Unpickling that imports and runs nothing: every class, function and object is a Placeholder."""

import io
import pickle
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ragbag.runtime.extents import Damaged, Stream


class Placeholder:
    """What a pickle asked for. `args` is None for a class or function that was only named."""

    __slots__ = ("args", "elements", "entries", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...] | None = None) -> None:
        self.name = name
        self.args = args
        self.state: Any = None
        self.entries: dict[Any, Any] = {}
        self.elements: list[Any] = []

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def attributes(self) -> dict[Any, Any]:
        """The object's __dict__ and slots, as the default pickling stores them."""
        parts = self.state if isinstance(self.state, tuple) and len(self.state) == 2 else (self.state,)
        return {key: value for part in parts for key, value in as_dict(part).items()}

    def __call__(self, *args: Any) -> "Placeholder":
        if self.name in ("copyreg._reconstructor", "copy_reg._reconstructor"):
            return Placeholder(args[0].name, args[2:])
        return Placeholder(self.name, args)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, element: Any) -> None:
        self.elements.append(element)

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)


def as_dict(value: Any) -> dict[Any, Any]:
    """The items of a dict or of any pickled subclass of one; otherwise none."""
    if not isinstance(value, Placeholder):
        return value if isinstance(value, dict) else {}
    if value.short_name == "OrderedDict" and value.args and isinstance(value.args[0], list):
        return dict(value.args[0]) | value.entries  # as Python 2 wrote it
    return value.entries


def as_bytes(value: Any) -> bytes:
    if isinstance(value, Placeholder):  # protocol 2 writes bytes as a call that encodes text
        value = value.args[0] if value.args else b""
    return value.encode("latin1") if isinstance(value, str) else bytes(memoryview(value))


# The C unpickler sizes its memo and buffers by numbers in the file, so one altered byte can exhaust memory.
class _Unpickler(pickle._Unpickler):
    dispatch = pickle._Unpickler.dispatch.copy()
    stack: list[Any]
    read: Callable[[int], bytes]
    readers: Mapping[str, Callable[[Any], Any]]

    def find_class(self, module: str, name: str) -> Any:
        return self.readers.get(f"{module}.{name}") or Placeholder(f"{module}.{name}")

    def get_extension(self, code: int) -> None:
        self.stack.append(Placeholder(f"copyreg.extension_{code}"))

    def _instantiate(self, cls: Placeholder, args: list[Any]) -> None:
        self.stack.append(cls(*args))

    def _new_object(self) -> None:
        args = self.stack.pop()
        self._instantiate(self.stack.pop(), args)

    def _new_object_with_keywords(self) -> None:
        self.stack.pop()
        self._new_object()

    def _build(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], Placeholder):
            self.stack[-1].state = state

    def _bytearray(self) -> None:
        self.stack.append(self.read(struct.unpack("<Q", self.read(8))[0]))

    dispatch[pickle.NEWOBJ[0]] = _new_object  # type: ignore[assignment]
    dispatch[pickle.NEWOBJ_EX[0]] = _new_object_with_keywords  # type: ignore[assignment]
    dispatch[pickle.BUILD[0]] = _build  # type: ignore[assignment]
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray  # type: ignore[assignment]


def unpickle(
    stream: Stream | io.BytesIO,
    persistent_load: Callable[[Any], Any] | None = None,
    *,
    readers: Mapping[str, Callable[[Any], Any]] | None = None,
) -> Any:
    """`readers` are ragbag's own stand-ins for functions that the pickle names."""
    unpickler = _Unpickler(stream, encoding="latin1")
    unpickler.readers = readers or {}
    if persistent_load:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign,assignment]
    try:
        return unpickler.load()
    except (EOFError, struct.error):
        raise Damaged("its pickle ends too soon") from None
