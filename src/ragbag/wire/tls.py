"""TLS credentials for both ends, from PEM files.

gRPC reports a bad file only as a failed bind or handshake, so each is first read with `ssl`, which says why.
"""

import os
import ssl
from pathlib import Path
from typing import TypeAlias

import grpc

from ragbag.core.errors import InvalidRequest, quoted

File: TypeAlias = str | os.PathLike[str]


def server_credentials(
    cert: File | None, key: File | None, client_ca: File | None
) -> grpc.ServerCredentials | None:
    identity = _identity(cert, key)
    if identity is None:
        if client_ca is not None:
            raise InvalidRequest(
                "mutual TLS needs the server's own certificate. Add --tls-cert and --tls-key."
            )
        return None
    return grpc.ssl_server_credentials([identity], _authorities(client_ca), client_ca is not None)


def channel_credentials(ca: File | None, cert: File | None, key: File | None) -> grpc.ChannelCredentials:
    private_key, chain = _identity(cert, key) or (None, None)
    return grpc.ssl_channel_credentials(_authorities(ca), private_key, chain)


def _identity(cert: File | None, key: File | None) -> tuple[bytes, bytes] | None:
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise InvalidRequest("a TLS certificate and its key go together. Give both.")
    pair = _read(key, "TLS key"), _read(cert, "TLS certificate")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except ssl.SSLError as error:
        raise InvalidRequest(
            f"{quoted(cert)} and {quoted(key)} are not a PEM certificate and its unencrypted key ({error})."
        ) from None
    return pair


def _authorities(ca: File | None) -> bytes | None:
    if ca is None:
        return None
    content = _read(ca, "TLS certificate authority")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(ca)
    except ssl.SSLError as error:
        raise InvalidRequest(f"{quoted(ca)} holds no PEM certificate ({error}).") from None
    return content


def _read(path: File, what: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InvalidRequest(f"cannot read the {what} {quoted(path)}: {error.strerror}.") from None
