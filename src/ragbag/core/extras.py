"""The optional packages."""

import re
from importlib.util import find_spec

INSTALL_TORCH = "Install torch, or ragbag with its [torch] extra."


def has_torch() -> bool:
    return find_spec("torch") is not None


def fbgemm_remedy() -> str:
    """FBGEMM 1.N loads only beside torch 2.(N+5), and does not declare that."""
    torch, fbgemm = _minor_version("torch", 2), _minor_version("fbgemm-gpu-cpu", 1)
    if torch is None or torch < 5:
        return "Install ragbag with its [fbgemm] extra, which brings FBGEMM and the torch that it needs."
    install = f"pip install 'fbgemm-gpu-cpu==1.{torch - 5}.*'"
    if fbgemm is None:
        return f"Install the [fbgemm] extra, or to keep your torch 2.{torch}, run: {install}"
    if fbgemm + 5 == torch:
        return (
            f"Its version suits your torch, so it may be damaged. Run: {install} --force-reinstall --no-deps"
        )
    return f"fbgemm-gpu-cpu 1.{fbgemm} needs torch 2.{fbgemm + 5}, but yours is 2.{torch}. Run: {install}"


def _minor_version(package: str, major: int) -> int | None:
    from importlib import metadata  # slow to import

    try:
        match = re.match(rf"{major}\.([0-9]+)", metadata.version(package))
    except metadata.PackageNotFoundError:
        return None
    return int(match[1]) if match else None
