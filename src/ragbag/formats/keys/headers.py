"""What the name of a column says about it."""

import re

_ROW = re.compile(r"(.* )?(row|index|idx|position|pos)( (id|number|num|no|index|idx))?")
_KEY = re.compile(r"(.* )?(key|id|code|sku|asin|isbn|uuid|token|name|label|item|user|class)(e?s)?")
_JOINED_ID = re.compile(r"(user|item|movie|product|customer|article)ids?")


def names_rows(name: str) -> bool:
    return bool(_ROW.fullmatch(_words(name)))


def names_keys(name: str) -> bool:
    """Only a hint: in `token,id` the ids are the rows."""
    words = _words(name)
    return bool(_KEY.fullmatch(words) or _JOINED_ID.fullmatch(words)) and not names_rows(name)


def is_named(name: str, word: str) -> bool:
    return _words(name) in (word, f"{word}s")


def is_unnamed(name: str) -> bool:
    """As pandas writes its index, and as it reads that back."""
    return name in ("", "Unnamed: 0")


def _words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:100])
    return " ".join(re.split(r"[\s_.-]+", spaced.removeprefix("#").lower())).strip()
