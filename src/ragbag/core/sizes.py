"""Byte counts as people read and write them."""

import re

from ragbag.core.errors import InvalidRequest, quoted

_PREFIXES = "kmgt"


def format_size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if abs(nbytes) < 999.95:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"


def format_binary_size(nbytes: int) -> str:
    """For limits that are powers of two. It rounds up, so that a size past a limit never reads as equal."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(_PREFIXES))
    tenths = -(-10 * nbytes // 1024**power)
    unit = f"{_PREFIXES[power - 1].upper()}iB" if power else "B"
    return f"{tenths // 10}.{tenths % 10}".removesuffix(".0") + f" {unit}"


def parse_size(text: str, what: str) -> int:
    """Reads 4096, 2GB (powers of 1000) or 64MiB (powers of 1024)."""
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise InvalidRequest(f"{what} is {quoted(text)}, but must be a size such as 500MB, 2GB or 64MiB.")
    whole, _, fraction = match[1].partition(".")
    unit: int = (1024 if match[3] else 1000) ** (_PREFIXES.index(match[2]) + 1) if match[2] else 1
    return int(int(whole + fraction) * unit // 10 ** len(fraction))
