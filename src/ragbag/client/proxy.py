"""Which calls go through an HTTP proxy. gRPC would send even those to loopback there."""

import ipaddress
import os
from contextlib import suppress

# In the order in which gRPC reads them. The first that is set decides, even if it is empty.
_PROXY_VARIABLES = "grpc_proxy", "https_proxy", "http_proxy"
_EXEMPTION_VARIABLES = "no_grpc_proxy", "no_proxy"


def proxy_variable(host: str) -> str | None:
    """The environment variable that sends connections to `host` through a proxy, if one does."""
    variable = next((name for name in _PROXY_VARIABLES if name in os.environ), None)
    if variable is None or not os.environ[variable].startswith("http://") or _is_local(host):
        return None
    exemptions = os.environ.get(_exemption_variable(), "").split(",")
    return None if any(_exempts(entry.strip().lower(), host.lower()) for entry in exemptions) else variable


def proxy_remark(variable: str) -> str:
    """Leaves out the variable's value, which may hold a password."""
    return (
        f"The call went through the proxy that the variable {variable} names. "
        f"To connect directly, add the host to {_exemption_variable()}."
    )


def is_localhost(host: str) -> bool:
    return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"


def _exemption_variable() -> str:
    return next((name for name in _EXEMPTION_VARIABLES if name in os.environ), "no_proxy")


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return is_localhost(host)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _exempts(entry: str, host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    return entry == "*" or (bool(entry) and host.endswith(entry))
