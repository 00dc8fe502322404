# The compiled module is private, and each wrapper in this package types its own part.
from typing import Any

def __getattr__(name: str) -> Any: ...
