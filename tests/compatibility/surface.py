"""A public surface as text, and what one surface breaks of another.

A surface maps each subject to its members, and each member to its traits. A line holds one subject, and
long lines continue indented:

    ragbag.load(): source #0 required; dtype =None

`#0` is a position, `=None` a default, and `$NAME` a variable. A later release may add subjects, members and
traits. The exception is `required`, which it may only drop.
"""

import re

REQUIRED = "required"
_WIDTH = 110


def as_text(surface):
    lines = []
    for subject, members in surface.items():
        lines.append(f"{subject}:")
        for name, traits in members.items():
            entry = " ".join(["", name, *traits]) + ";"
            if len(lines[-1] + entry) > _WIDTH:
                lines.append("   ")
            lines[-1] += entry
        lines[-1] = lines[-1].removesuffix(";")
    return "\n".join(lines) + "\n"


def from_text(text):
    surface = {}
    for line in re.sub(r"\n +", " ", text).splitlines():
        subject, _, members = line.partition(":")
        surface[subject] = {
            name: traits for name, *traits in filter(None, map(str.split, members.split(";")))
        }
    return surface


def breaks(released, current):
    """A sentence for each thing that a program written against `released` would miss."""
    found = []
    for subject, members in released.items():
        if subject not in current:
            found.append(f"{subject} is gone")
            continue
        for name, traits in members.items():
            if (now := current[subject].get(name)) is None:
                found.append(f"{subject}: {name} is gone")
            elif set(traits) - set(now) - {REQUIRED}:
                found.append(f"{subject}: {name} was [{' '.join(traits)}] and is now [{' '.join(now)}]")
        for name, traits in current[subject].items():
            if REQUIRED in traits and REQUIRED not in members.get(name, ()):
                found.append(f"{subject}: {name} is now required")
    return found


def default(value):
    """The trait of a default: one word, and the same in every process."""
    return "=" + re.sub(r"<.*>", "<unset>", repr(value)).replace(" ", "")
