"""What gRPC leaves undone with sockets, as it takes a port and as it gives it up."""

import fcntl
import os
import socket
import stat
import termios
import time
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

from ragbag.core.errors import InvalidRequest, quoted
from ragbag.server.settings import Settings, address_of

_LONGEST_FLUSH = 1.0


def reserve_port(host: str, port: int, flag: str = "--port") -> socket.socket:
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
        raise cannot_listen(host, port, error, flag) from None
    return holder


def http_socket(settings: Settings) -> socket.socket:
    """A bound socket, which shares its port only if that was reserved for the workers."""
    host, port = settings.host, settings.http_port or 0
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(
            address[:2],
            family=family,
            reuse_port=settings.http_port_is_reserved,
            dualstack_ipv6=family == socket.AF_INET6,
        )
    except (OSError, UnicodeError) as error:
        raise cannot_listen(host, port, error, "--http-port") from None


def free_host(settings: Settings) -> str:
    """The address to bind, once the port is known to be free there. gRPC would share a taken one."""
    with reserve_port(settings.host, settings.port) as probe:
        return str(probe.getsockname()[0])


def cannot_listen(host: str, port: int, error: Exception, flag: str) -> InvalidRequest:
    cause = getattr(error, "strerror", None) or error
    return InvalidRequest(
        f"cannot listen on {quoted(address_of(host, port))}: {cause}. Change --host or {flag}."
    )


def hang_up(host: str, port: int) -> None:
    """Stops listening there, and ends the connections that this process accepted, once their bytes have left.

    A call that is on its way as gRPC shuts down comes back CANCELLED, which no client retries. On a
    connection that has ended, it comes back UNAVAILABLE.
    """
    for descriptor, each in _sockets_on(host, port):
        with suppress(OSError):
            if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                _retire_listener(descriptor)
    deadline = time.monotonic() + _LONGEST_FLUSH
    for _, connection in _sockets_on(host, port):
        with suppress(OSError):
            connection.getpeername()  # raises for a socket that only holds the port
            _flush(connection, deadline)
            connection.shutdown(socket.SHUT_WR)


def _retire_listener(descriptor: int) -> None:
    """Closes it under gRPC, which owns the descriptor and logs an error if that cannot accept."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as idle:
        idle.bind("")  # Linux picks a name that no file has
        idle.listen(0)
        os.dup2(idle.fileno(), descriptor, inheritable=False)


def _sockets_on(host: str, port: int) -> Iterator[tuple[int, socket.socket]]:
    """This process's descriptors that are bound there, each with a copy that lasts until the next."""
    with suppress(OSError):
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    with socket.socket(fileno=os.dup(descriptor)) as copy:
                        if _is_bound_to(copy, host, port):
                            yield descriptor, copy


def _is_bound_to(each: socket.socket, host: str, port: int) -> bool:
    if each.family not in (socket.AF_INET, socket.AF_INET6):
        return False
    own_host, own_port = each.getsockname()[:2]
    return own_port == port and (_plain(host).is_unspecified or _plain(host) == _plain(own_host))


def _plain(host: str) -> IPv4Address | IPv6Address:
    address = ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address


def _flush(connection: socket.socket, deadline: float) -> None:
    with suppress(OSError):  # only Linux tells
        while any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4))) and time.monotonic() < deadline:
            time.sleep(0.001)
