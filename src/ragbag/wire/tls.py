"""TLS credentials for both ends, from PEM files.

gRPC reports a bad file only as a failed bind or handshake, so each is first read with `ssl`, which says why.
"""

import os
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import grpc

from ragbag.core.errors import InvalidRequest, quoted

File: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class Identity:
    """What a server's files held at one moment."""

    chain: bytes
    key: bytes = field(repr=False)
    client_ca: bytes | None


class ServerTls:
    """Credentials for both of a server's ports. After `renew`, new connections get the new identity."""

    def __init__(self, identity: Identity) -> None:
        self.context = _RenewableContext(ssl.PROTOCOL_TLS_SERVER)
        self.renew(identity)
        self._taken = self._newest
        self.credentials = grpc.dynamic_ssl_server_credentials(
            self._newest, self._take_news, identity.client_ca is not None
        )

    def renew(self, identity: Identity) -> None:
        context = _server_context(identity.chain, identity.key)
        if identity.client_ca is not None:
            _trust(context, identity.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as gRPC does
        self.context.current = context
        self._newest = grpc.ssl_server_certificate_configuration(
            [(identity.key, identity.chain)], identity.client_ca
        )

    def _take_news(self) -> Any:
        """gRPC asks before each handshake. None means that nothing has changed."""
        taken, self._taken = self._taken, self._newest
        return None if taken is self._taken else self._taken


class _RenewableContext(ssl.SSLContext):
    """A whole new context also ends the old sessions, which would outlive an authority that was removed."""

    current: ssl.SSLContext

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self.current.wrap_bio(*arguments, **options)


def read_identity(cert: File | None, key: File | None, client_ca: File | None) -> Identity | None:
    """None without TLS. Refuses bad files."""
    pair = _read_pair(cert, key)
    if pair is None:
        if client_ca is not None:
            raise InvalidRequest(
                "mutual TLS needs the server's own certificate. Add --tls-cert and --tls-key."
            )
        return None
    return Identity(*pair, _read_authorities(client_ca))


def channel_credentials(ca: File | None, cert: File | None, key: File | None) -> grpc.ChannelCredentials:
    chain, private_key = _read_pair(cert, key) or (None, None)
    return grpc.ssl_channel_credentials(_read_authorities(ca), private_key, chain)


def _read_pair(cert: File | None, key: File | None) -> tuple[bytes, bytes] | None:
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise InvalidRequest("a TLS certificate and its key go together. Give both.")
    private_key, chain = _read(key, "TLS key"), _read(cert, "TLS certificate")
    try:
        _server_context(chain, private_key)
    except ssl.SSLError as error:
        raise InvalidRequest(
            f"{quoted(cert)} and {quoted(key)} are not a PEM certificate and its unencrypted key ({error})."
        ) from None
    return chain, private_key


def _read_authorities(ca: File | None) -> bytes | None:
    if ca is None:
        return None
    content = _read(ca, "TLS certificate authority")
    try:
        _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), content)
    except ssl.SSLError as error:
        raise InvalidRequest(f"{quoted(ca)} holds no PEM certificate, or is cut short ({error}).") from None
    return content


def _server_context(chain: bytes, key: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with _as_file(chain) as chain_file, _as_file(key) as key_file:
        context.load_cert_chain(chain_file, key_file, password="")
    return context


def _trust(context: ssl.SSLContext, authorities: bytes) -> None:
    with _as_file(authorities) as file:
        context.load_verify_locations(file)


@contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` reads only files, and the user's may have changed by now. On Linux this touches no disk."""
    in_memory = hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")
    with open(os.memfd_create("ragbag-tls"), "wb") if in_memory else tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}" if in_memory else file.name


def _read(path: File, what: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InvalidRequest(f"cannot read the {what} {quoted(path)}: {error.strerror}.") from None
