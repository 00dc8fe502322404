"""Unpickling that imports and runs nothing: every class, function and object is a Placeholder."""

import io
import pickle
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ragbag.formats.extents import Damaged, Extent, Stream
from ragbag.formats.limits import MAX_DEPTH, MAX_KEY_LENGTH, PastLimit, allowance, too_deep

_STEPS_BETWEEN_CHARGES = 10_000
_MAKES_OBJECT = frozenset(
    getattr(pickle, name)[0]
    for name in (
        *("EMPTY_DICT", "DICT", "EMPTY_LIST", "LIST", "EMPTY_SET", "FROZENSET", "READONLY_BUFFER"),
        *("TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "REDUCE", "NEWOBJ", "NEWOBJ_EX", "INST", "OBJ"),
        *("GLOBAL", "STACK_GLOBAL", "EXT1", "EXT2", "EXT4", "PERSID", "BINPERSID"),
    )
)


class Placeholder:
    """What a pickle asked for. `args` is None for a class or function that was only named."""

    __slots__ = ("_elements", "_entries", "args", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...] | None = None) -> None:
        self.name = name
        self.args = args
        self.state: Any = None
        # Few have these, and a pickle may hold millions of objects.
        self._entries: dict[Any, Any] | None = None
        self._elements: list[Any] | None = None

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def entries(self) -> dict[Any, Any]:
        return self._entries or {}

    @property
    def elements(self) -> list[Any]:
        return self._elements or []

    @property
    def attributes(self) -> dict[Any, Any]:
        """The object's __dict__ and slots, as the default pickling stores them. Do not change them."""
        if isinstance(self.state, tuple) and len(self.state) == 2:
            own, slots = map(as_dict, self.state)
            allowance().visit(len(own) + len(slots))
            return own | slots
        return as_dict(self.state)

    def __call__(self, *args: Any) -> "Placeholder":
        if self.name in ("copyreg._reconstructor", "copy_reg._reconstructor"):
            return Placeholder(args[0].name, args[2:])
        return Placeholder(self.name, args)

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._entries is None:
            self._entries = {}
        self._entries[key] = value

    def append(self, element: Any) -> None:
        self.extend((element,))

    def extend(self, elements: Iterable[Any]) -> None:
        if self._elements is None:
            self._elements = []
        self._elements.extend(elements)


class OpaqueKey:
    """A dict key that is not hashed. A tuple's hash recurses without a limit, and long integers collide."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def _as_key(key: Any) -> Any:
    if isinstance(key, str | bytes):
        is_cheap = len(key) <= MAX_KEY_LENGTH
    else:
        is_cheap = key.bit_length() <= 64 if isinstance(key, int) else not isinstance(key, tuple | list)
    return key if is_cheap else OpaqueKey(key)


def as_dict(value: Any) -> dict[Any, Any]:
    """The items of a dict or of any pickled subclass of one; otherwise none."""
    if not isinstance(value, Placeholder):
        return value if isinstance(value, dict) else {}
    if value.args and isinstance(pairs := value.args[0], list) and value.short_name == "OrderedDict":
        allowance().visit(len(pairs) + len(value.entries))
        return {_as_key(key): item for key, item in pairs} | value.entries  # as Python 2 wrote it
    return value.entries


def as_text(value: Any) -> str:
    """A name from a pickle. Any other value could take without end to hash or to print."""
    if (type(value) is int and value.bit_length() <= 64) or (
        isinstance(value, str) and len(value) <= MAX_KEY_LENGTH
    ):
        return str(value)
    raise Damaged("something else stands where a name should")


def as_extent(value: Any) -> Extent:
    """Pickled bytes, which are not copied, since many arrays may share them."""
    if isinstance(value, Placeholder):  # protocol 2 writes bytes as a call that encodes text
        value = value.args[0] if value.args else b""
    return Extent.of(value)


class _Memo:
    """Picklers number their objects in order, so a list can hold them in a tenth of a dict's memory."""

    def __init__(self) -> None:
        self._in_order: list[Any] = []
        self._others: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self._in_order) + len(self._others)

    def __setitem__(self, index: int, value: Any) -> None:
        if index == len(self._in_order):
            self._in_order.append(value)
        elif index == 1 and not self._in_order:  # Python 2 counts from one
            self._in_order += [None, value]
        elif index < len(self._in_order):
            self._in_order[index] = value
        elif index < 2**32:
            allowance().parse(0, 1)
            self._others[index] = value

    def __getitem__(self, index: int) -> Any:
        return self._in_order[index] if 0 <= index < len(self._in_order) else self._others[index]


# The C unpickler sizes its memo and buffers by numbers in the file, so one altered byte can exhaust memory.
class _Unpickler(pickle._Unpickler):
    dispatch: dict[int, Callable[[Any], None]] = pickle._Unpickler.dispatch.copy()  # type: ignore[misc]
    stack: list[Any]
    metastack: list[list[Any]]
    pop_mark: Callable[[], list[Any]]

    def __init__(
        self,
        stream: Stream | io.BytesIO,
        readers: Mapping[str, Callable[[Any], Any]],
        finish: Callable[[Placeholder], Any] | None,
    ) -> None:
        super().__init__(stream, encoding="latin1")
        self.memo = _Memo()
        self._stream, self._readers, self._finish = stream, readers, finish
        self._allowance = allowance()
        # By id, each tuple that holds a tuple, with its depth. Holding it keeps the id from being reused.
        self._nested: dict[int, tuple[tuple[Any, ...], int]] = {}

    def load(self) -> Any:
        """As in pickle, but it counts its steps."""
        self._unframer = frames = pickle._Unframer(self._stream.read, self._stream.readline)  # type: ignore[attr-defined]
        self.read, self.readline = frames.read, frames.readline
        self.metastack, self.stack, self.proto = [], [], 0
        self.append = self.stack.append
        read, dispatch = self.read, self.dispatch
        while True:
            objects = 0
            for step in range(_STEPS_BETWEEN_CHARGES):
                if not (opcode := read(1)):
                    raise EOFError
                if opcode == pickle.STOP:
                    self._allowance.parse(step, objects)
                    return self.stack.pop()
                objects += opcode[0] in _MAKES_OBJECT
                dispatch[opcode[0]](self)
            self._allowance.parse(_STEPS_BETWEEN_CHARGES, objects)

    def find_class(self, module: str, name: str) -> Any:
        if len(module) + len(name) > MAX_KEY_LENGTH:
            raise PastLimit(f"names a class of over {MAX_KEY_LENGTH:,} characters")
        self._allowance.parse((len(module) + len(name)) // 8)
        return self._readers.get(f"{module}.{name}") or Placeholder(f"{module}.{name}")

    def get_extension(self, code: int) -> None:
        self.stack.append(Placeholder(f"copyreg.extension_{code}"))

    def _instantiate(self, cls: Placeholder, args: Any) -> None:
        self._allowance.parse(len(args))  # a call copies its arguments, which many calls may share
        self.stack.append(cls(*args))

    def _call(self) -> None:
        args = self.stack.pop()
        self._instantiate(self.stack.pop(), args)

    def _call_with_keywords(self) -> None:
        self.stack.pop()
        self._call()

    def _build(self) -> None:
        state = self.stack.pop()
        if isinstance(built := self.stack[-1], Placeholder):
            built.state = state
            if self._finish:
                self.stack[-1] = self._finish(built)

    def _bytearray(self) -> None:
        self.stack.append(self.read(struct.unpack("<Q", self.read(8))[0]))

    def _mark(self) -> None:
        if len(self.metastack) > MAX_DEPTH:
            raise too_deep()
        super().load_mark()  # type: ignore[misc]

    def _push_tuple(self, items: list[Any]) -> None:
        made = tuple(items)
        if inner := [self._nested.get(id(item), (item, 1))[1] for item in made if type(item) is tuple]:
            if max(inner) >= MAX_DEPTH:
                raise too_deep()
            self._nested[id(made)] = made, max(inner) + 1
        self.stack.append(made)

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _set_items(self, items: list[Any]) -> None:
        target = self.stack[-1]
        for at in range(0, len(items), 2):
            target[_as_key(items[at])] = items[at + 1]

    def _dict(self) -> None:
        items = self.pop_mark()
        self.stack.append({})
        self._set_items(items)

    dispatch[pickle.REDUCE[0]] = dispatch[pickle.NEWOBJ[0]] = _call
    dispatch[pickle.NEWOBJ_EX[0]] = _call_with_keywords
    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray
    dispatch[pickle.MARK[0]] = _mark
    dispatch[pickle.TUPLE[0]] = lambda self: self._push_tuple(self.pop_mark())
    dispatch[pickle.TUPLE1[0]] = lambda self: self._push_tuple(self._pop(1))
    dispatch[pickle.TUPLE2[0]] = lambda self: self._push_tuple(self._pop(2))
    dispatch[pickle.TUPLE3[0]] = lambda self: self._push_tuple(self._pop(3))
    dispatch[pickle.SETITEM[0]] = lambda self: self._set_items(self._pop(2))
    dispatch[pickle.SETITEMS[0]] = lambda self: self._set_items(self.pop_mark())
    dispatch[pickle.DICT[0]] = _dict
    # A set becomes a list, so that its members are never hashed.
    dispatch[pickle.EMPTY_SET[0]] = dispatch[pickle.EMPTY_LIST[0]]
    dispatch[pickle.ADDITEMS[0]] = dispatch[pickle.APPENDS[0]]
    dispatch[pickle.FROZENSET[0]] = dispatch[pickle.LIST[0]]


def unpickle(
    stream: Stream | io.BytesIO,
    persistent_load: Callable[[Any], Any] | None = None,
    *,
    readers: Mapping[str, Callable[[Any], Any]] | None = None,
    finish: Callable[[Placeholder], Any] | None = None,
) -> Any:
    """`readers` are ragbag's own stand-ins for functions that the pickle names.

    `finish` gets each object once it has its state, and returns what takes its place.
    """
    unpickler = _Unpickler(stream, readers or {}, finish)
    if persistent_load:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign,assignment]
    try:
        return unpickler.load()
    except (EOFError, struct.error):
        raise Damaged("its pickle ends too soon") from None
