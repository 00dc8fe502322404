"""Tries the port before gRPC does, since gRPC would share a taken one, or fail without a cause."""

import socket

from ragbag.core.errors import InvalidRequest, quoted
from ragbag.server.settings import Settings, address_of


def reserve_port(host: str, port: int) -> socket.socket:
    """A socket that holds the port without listening. Only sockets that ask to share it can bind it too."""
    holder = None
    try:
        # One address, IPv4 first: given a name with several, gRPC is content if any one of them is free.
        family, kind, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        holder = socket.socket(family, kind)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # an earlier server's connections linger
        holder.bind(address)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    except (OSError, UnicodeError) as error:
        if holder:
            holder.close()
        raise cannot_listen(host, port, error, "--port") from None
    return holder


def free_host(settings: Settings) -> str:
    """The address to bind, once the port is known to be free there."""
    with reserve_port(settings.host, settings.port) as probe:
        return str(probe.getsockname()[0])


def cannot_listen(host: str, port: int, error: Exception, flag: str) -> InvalidRequest:
    cause = getattr(error, "strerror", None) or error
    return InvalidRequest(
        f"cannot listen on {quoted(address_of(host, port))}: {cause}. Change --host or {flag}."
    )
