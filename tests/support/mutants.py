"""Files that are still well formed, but in which one or two values have become something hostile."""

import ast
import contextlib
import io
import json
import pickle
import pickletools
import re
import struct
import zipfile
import zlib

from ragbag.formats.blocks import checksum

PLAIN = [
    None,
    True,
    0,
    1,
    -1,
    2**31,
    2**63 - 1,
    2**64,
    0.5,
    "",
    "weight",
    "a." * 9000,
    [],
    {},
    [[]],
    [2**40] * 64,
]
SPARE_SLOT = struct.pack("<I", 2**31)


def opcodes(value):
    """Those that push `value`, and that leave the memo alone."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, 3)
    pickler.fast = True
    pickler.dump(value)
    return stream.getvalue()[2:-1]


def wrapped(kind, times, *, width=1):
    """Opcodes that put the value on top of the stack into `times` containers, `width` times into each."""
    keep, fetch = b"r" + SPARE_SLOT + b"0", b"j" + SPARE_SLOT
    named = b"".join(opcodes(f"k{at}") + fetch for at in range(width))
    level = {
        "tuple": b"(" + fetch * width + b"t",
        "list": b"(" + fetch * width + b"l",
        "set": b"(" + fetch * width + b"\x91",
        "dict": b"(" + named + b"d",
        "object": b"c__main__\nThing\n(" + fetch * width + b"tR",
        "parameter": b"ctorch._utils\n_rebuild_parameter\n(" + fetch * width + b"tR",
        "module": b"c__main__\nNet\n)R(" + opcodes("_modules") + b"(" + named + b"ddb",
    }[kind]
    return (keep + level) * times


KINDS = ("tuple", "list", "set", "dict", "object", "parameter", "module")


def _pickled_value(rng):
    """Opcodes that replace the value on top of the stack."""
    start = rng.choice([b"", b"0N"])
    return rng.choice(
        [
            b"0" + opcodes(rng.choice(PLAIN)),
            b"0" + opcodes(rng.choice([10**5000, b"", [2**62] * 20_000, (), float("nan")])),
            b"0h" + bytes([rng.randrange(40)]),  # an earlier value, which may hold this one
            b"0]2a",  # a list that holds itself
            start + wrapped(rng.choice(KINDS), rng.choice([2, 140, 4_000, 6_000])),
            start + wrapped(rng.choice(KINDS), rng.choice([3, 60]), width=2),
            start + wrapped(rng.choice(KINDS), 3, width=300),
        ]
    )


def _mutate_pickle(data, rng):
    stream, steps = io.BytesIO(data), []
    with contextlib.suppress(ValueError):  # several pickles may follow each other, and then raw bytes
        while True:
            steps += [(opcode, stream.tell()) for opcode, _, _ in pickletools.genops(stream)]
    ends = [end for opcode, end in steps if opcode.stack_after and opcode.name != "MARK"]
    edits = [(end - 9, end, b"") for opcode, end in steps if opcode.name == "FRAME"]
    edits += [(end, end, _pickled_value(rng)) for end in rng.sample(ends, min(len(ends), rng.randint(1, 2)))]
    for start, end, insert in sorted(edits, reverse=True):
        data = data[:start] + insert + data[end:]
    return data


def _slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _slots(value[key])


def _mutate_json(text, rng):
    document = json.loads(text)
    slots = list(_slots(document))
    if not slots:
        return text
    # Most of a graph is its nodes, so first choose a kind of field.
    field = rng.choice(sorted({key for _, key in slots}, key=str))
    holder, key = rng.choice([slot for slot in slots if slot[1] == field])
    other, other_key = rng.choice(slots)
    old = holder[key]
    if isinstance(old, str) and old.startswith(("{", "[")):
        new = json.dumps(_mutate_json(old, rng))
    else:
        many = old * (2000 // len(old) + 1) if isinstance(old, list) and old else [old] * 50
        depth = rng.choice([100, 100_000])
        values = [json.dumps(value) for value in (rng.choice(PLAIN), other[other_key], many)]
        new = rng.choice([*values, "[" * depth + "]" * depth, "9" * 5000])
    holder[key] = "<hole>"
    return json.dumps(document, separators=(",", ":")).replace('"<hole>"', new)


def with_header(data, change):
    """A safetensors file or a bundle with its header changed, and still a valid checksum."""
    end = 8 + int.from_bytes(data[:8], "little")
    field = re.compile(rb'(?<="ragbag\.checksum":")[0-9a-f]{16}')
    header = field.sub(b"0" * 16, change(data[8:end]))
    header = field.sub(checksum(header).encode(), header)
    return struct.pack("<Q", len(header)) + header + data[end:]


def _mutate_npy(data, rng):
    end = 10 + int.from_bytes(data[8:10], "little")
    fields = ast.literal_eval(data[10:end].decode()) | {rng.choice(["descr", "shape", "fortran_order"]): ...}
    depth = rng.choice([50, 4_000, 100_000])
    shapes = [(1,) * 3000, (2**62, 2**62), (0, 2**62), (-1, 2), ()]
    new = rng.choice(
        [repr(rng.choice(PLAIN)), repr(rng.choice(shapes)), "(" * depth + ")" * depth, "-" * depth + "1"]
    )
    header = repr(fields).replace("Ellipsis", new).encode()
    return b"\x93NUMPY\x02\x00" + struct.pack("<I", len(header)) + header + data[end:]


def _mutate_code(data, rng):
    spot, depth = (
        rng.choice(list(re.finditer(rb"\b(\d+|None|True|False|self|pass|class|def)\b", data))),
        rng.choice([90, 50_000]),
    )
    new = rng.choice(
        [repr(rng.choice(PLAIN)), "[" * depth + "]" * depth, "-" * depth + "1", "1" + "+1" * depth]
    )
    return data[: spot.start()] + new.encode() + data[spot.end() :]


def _mutate_zip(data, rng):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    name = rng.choice([name for name in records if name.endswith((".pkl", ".json", ".npy", ".py"))])
    records[name] = (_mutate_code if name.endswith(".py") else mutate)(records[name], rng)
    if rng.random() < 0.1:
        records[rng.choice(list(records))] = rng.choice([b"", data, *records.values()])
    method = rng.choice(
        [zipfile.ZIP_STORED] * 3 + [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
    )
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        for name, content in records.items():
            archive.writestr(name, content)
    return stream.getvalue()


def mutate(data, rng):
    if data[4:9] == b"\0\0\0\0{":
        return with_header(data, lambda header: _mutate_json(header, rng).encode())
    if data.startswith(b"PK"):
        return _mutate_zip(data, rng)
    if data.startswith(b"\x93NUMPY"):
        return _mutate_npy(data, rng)
    if data.startswith(b"\x78"):
        return zlib.compress(mutate(zlib.decompress(data), rng))
    return _mutate_json(data, rng).encode() if data.startswith(b"{") else _mutate_pickle(data, rng)
