"""TLS between the router and its shards, from the server's own settings.

Shards present the server's certificate, and the router trusts that file. Under mutual TLS the router presents
it too, and shards admit no other. So a renewed certificate must reach both ends of a link together.
"""

import contextlib
import logging
import ssl
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ragbag.cluster.links import ShardLink
from ragbag.core.errors import InvalidRequest, RagbagError, quoted
from ragbag.server.server import Server
from ragbag.server.settings import Settings

log = logging.getLogger(__name__)

_END_OF_CERTIFICATE = b"-----END CERTIFICATE-----"
_HANDSHAKE_ROUNDS = 4


def link_options(settings: Settings) -> dict[str, Any]:
    """The TLS options of the router's clients."""
    settings.identity()  # refuses bad files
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
    settings.identity()
    if settings.tls_cert is None or settings.tls_client_ca is None:
        yield settings
        return
    with tempfile.NamedTemporaryFile() as leaf:
        # Not the rest of the chain, whose authorities have signed other people's certificates too.
        leaf.write(b"".join(settings.tls_cert.read_bytes().partition(_END_OF_CERTIFICATE)[:2]) + b"\n")
        leaf.flush()
        yield replace(settings, tls_client_ca=Path(leaf.name))


def renew_shard(server: Server, settings: Settings, chain: bytes) -> RagbagError | None:
    """Takes the files on the shard's node, or says why not. `chain` is what the router is about to trust."""
    try:
        with admitting_only_the_router(settings) as own:
            identity = own.identity()
    except RagbagError as error:
        return error
    if identity is None or identity.chain != chain:
        return InvalidRequest(f"{quoted(settings.tls_cert)} differs on its node. Copy the new files there.")
    server.renew(identity)
    return None


class LinkRenewal:
    """Moves one replica's link to the newest certificate, before the one that it began with expires.

    Make it before the replica starts. `ask_shard` calls `renew_shard` there.
    """

    def __init__(
        self, settings: Settings, link: ShardLink, slot: int, ask_shard: Callable[[bytes], RagbagError | None]
    ) -> None:
        self._settings, self._link, self._slot, self._ask_shard = settings, link, slot, ask_shard
        self._linked, self._complaint = self._chain(), ""

    def poll(self, address: str) -> None:
        if (chain := self._chain()) is None or chain == self._linked:
            return
        try:
            options = link_options(self._settings)
            if refusal := self._ask_shard(chain):
                raise refusal
            self._linked = None  # the shard has moved, so even the old files would be news
            self._link.tls = options
            self._link.connect(self._slot, address)
        except (RagbagError, OSError) as error:
            if str(error) != self._complaint:
                log.warning("the link to %s keeps its old certificate: %s", self._link.name, error)
            self._complaint = str(error)
        else:
            self._linked, self._complaint = chain, ""
            log.info("the link to %s uses the new certificate", self._link.name)

    def _chain(self) -> bytes | None:
        """None unless the files are a valid pair. The front server logs what is wrong with them."""
        with contextlib.suppress(RagbagError, OSError):
            if identity := self._settings.identity():
                return identity.chain
        return None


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
