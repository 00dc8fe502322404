"""TLS between the router and its shards, from the server's own settings.

Shards present the server's certificate, and the router trusts that file. Under mutual TLS the router presents
it too, and shards admit no other.
"""

import contextlib
import ssl
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ragbag.core.errors import InvalidRequest, quoted
from ragbag.server.settings import Settings

_END_OF_CERTIFICATE = b"-----END CERTIFICATE-----"
_HANDSHAKE_ROUNDS = 4


def link_options(settings: Settings) -> dict[str, Any]:
    """The TLS options of the router's clients."""
    settings.credentials()  # refuses bad files
    cert, key, mutual = settings.tls_cert, settings.tls_key, settings.tls_client_ca is not None
    if cert is None or key is None:
        return {}
    try:
        name = _name_in(_handshake(cert, key, mutual))
    except ssl.SSLError as error:
        cause = getattr(error, "verify_message", error)
        raise InvalidRequest(
            f"{quoted(cert)} cannot secure the links to the shards: {cause}. It must be valid now, "
            "and under mutual TLS must allow client authentication too."
        ) from None
    if name is None:
        raise InvalidRequest(f"{quoted(cert)} names no host, so the router cannot verify a shard by it.")
    return {"tls_ca": cert, "tls_name": name} | ({"tls_cert": cert, "tls_key": key} if mutual else {})


@contextlib.contextmanager
def admitting_only_the_router(settings: Settings) -> Iterator[Settings]:
    """A shard's settings, valid while its server starts."""
    settings.credentials()
    if settings.tls_cert is None or settings.tls_client_ca is None:
        yield settings
        return
    with tempfile.NamedTemporaryFile() as leaf:
        # Not the rest of the chain, whose authorities have signed other people's certificates too.
        leaf.write(b"".join(settings.tls_cert.read_bytes().partition(_END_OF_CERTIFICATE)[:2]) + b"\n")
        leaf.flush()
        yield replace(settings, tls_client_ca=Path(leaf.name))


def _handshake(cert: Path, key: Path, mutual: bool) -> Any:
    """Rehearses a link in memory, and returns the certificate as the router sees it."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = []
    for is_shard in (False, True):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_shard else ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED if mutual or not is_shard else ssl.CERT_NONE
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.load_cert_chain(cert, key)
        context.load_verify_locations(cert)
        ends.append(context.wrap_bio(there, back, True) if is_shard else context.wrap_bio(back, there))
    for end in ends * _HANDSHAKE_ROUNDS:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[0].getpeercert()


def _name_in(certificate: Any) -> str | None:
    """A shard's address is rarely in the certificate, so the router expects a name that is."""
    names = [name for kind, name in certificate.get("subjectAltName", ()) if kind == "DNS"]
    names += [name for kind, name in certificate.get("subjectAltName", ()) if kind == "IP Address"]
    names += [name for part in certificate["subject"] for kind, name in part if kind == "commonName"]
    return str(names[0]).replace("*", "shard") if names else None
