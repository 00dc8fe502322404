"""From a gRPC target to the addresses behind it.

gRPC's own balancer cannot spread the calls on a stream, avoid a replica that holds another revision, or find
a new replica while the old ones are well. So each address gets channels of its own.
"""

import ipaddress
import re
import socket
import threading
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ragbag.client.proxy import is_localhost, proxy_variable

ChannelOptions: TypeAlias = Sequence[tuple[str, int | str]]

# Seconds between two lookups of a name, and between two while an address is failing.
LOOKUP_INTERVAL = 10.0
_URGENT_LOOKUP_INTERVAL = 0.1

_DIRECT = ("grpc.enable_http_proxy", 0)
_ROUND_ROBIN = ("grpc.lb_policy_name", "round_robin")
_LOCAL_SCHEMES = "unix:", "unix-abstract:", "vsock:"
_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:/\[\]]+))(?::(?P<port>[0-9]{1,5}))?")
_DEFAULT_PORT = 443


class Address(NamedTuple):
    """What one channel connects to."""

    target: str
    options: ChannelOptions
    # The environment variable that sends it through a proxy.
    proxy: str | None = None


class Target:
    """`addresses` is replaced, never changed. Names are looked up on a thread, which no call waits for."""

    def __init__(self, text: str, *, may_use_proxy: bool) -> None:
        self._may_use_proxy = may_use_proxy
        self._name: tuple[str, int] | None = None
        self._looked_up_at = -LOOKUP_INTERVAL
        self.is_looking_up = False
        # Why the last lookup found nothing.
        self.fault = ""
        self.addresses = self._parse(text)

    def refresh(self, now: float, *, urgent: bool = False) -> None:
        """Starts a lookup if one is due."""
        interval = _URGENT_LOOKUP_INTERVAL if urgent else LOOKUP_INTERVAL
        if self._name and not self.is_looking_up and now >= self._looked_up_at + interval:
            self._looked_up_at, self.is_looking_up = now, True
            threading.Thread(target=self.look_up, name="ragbag-lookup", daemon=True).start()

    def look_up(self) -> None:
        """A lookup that fails keeps the addresses of the last, since their servers may well be running."""
        assert self._name is not None
        host, port = self._name
        try:
            found = socket.getaddrinfo(
                "localhost" if is_localhost(host) else host, port, type=socket.SOCK_STREAM
            )
            # The certificate must be for the name, and a proxy such as Envoy routes by it.
            options = (_DIRECT, ("grpc.default_authority", self._authority))
            targets = dict.fromkeys(_socket_target(entry[4]) for entry in sorted(found))
            self.addresses = [Address(target, options) for target in targets]
        except (OSError, UnicodeError) as error:
            self.fault = str(getattr(error, "strerror", None) or error)
        finally:
            self.is_looking_up = False

    def _parse(self, text: str) -> list[Address]:
        if text.startswith(_LOCAL_SCHEMES):
            return [Address(text, (_DIRECT,))]
        if text.startswith(("ipv4:", "ipv6:")):
            parts = dict.fromkeys(filter(None, text[5:].lstrip("/").split(","))) or [""]
            return [self._through_grpc(text[:5] + part, _split(part)[0]) for part in parts]
        self._authority = re.sub(r"^dns:(///|/(?!/)|(?![0-9]+$|/))", "", text)
        host, port = _split(self._authority)
        if not host:  # a resolver of gRPC's own, or a chosen DNS server
            return [self._through_grpc(text, _split(text.rpartition("/")[2])[0], _ROUND_ROBIN)]
        if _is_number(host) or self._proxy_for(host):  # a proxy looks the name up itself
            return [self._through_grpc(text, host)]
        self._name = host, port
        return []

    def _through_grpc(self, target: str, host: str, *options: tuple[str, str]) -> Address:
        proxy = self._proxy_for(host)
        return Address(target, options if proxy else (*options, _DIRECT), proxy)

    def _proxy_for(self, host: str) -> str | None:
        return proxy_variable(host) if self._may_use_proxy else None


def _split(text: str) -> tuple[str, int]:
    """The host is empty if the text is not a host with an optional port."""
    match = _HOST_AND_PORT.fullmatch(text)
    if match is None or int(match["port"] or 0) > 65_535:
        return "", 0
    return match["ipv6"] or match["host"], int(match["port"] or _DEFAULT_PORT)


def _is_number(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _socket_target(address: Sequence[object]) -> str:
    if len(address) == 2:
        return f"ipv4:{address[0]}:{address[1]}"
    zone = f"%25{address[3]}" if address[3] else ""
    return f"ipv6:[{address[0]}{zone}]:{address[1]}"
