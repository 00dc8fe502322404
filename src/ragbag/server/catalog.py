"""The models of a worker, by name. Each has its own queue, compute thread and counters."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ragbag.core.errors import InvalidRequest, NotFound, Overloaded, RagbagError, listed, quoted
from ragbag.server import counters
from ragbag.server.service import Call, Service
from ragbag.server.settings import Settings
from ragbag.server.traffic import Traffic
from ragbag.wire.framing import peek_string
from ragbag.wire.methods import Decoded

log = logging.getLogger(__name__)

# The attribute of an error that names the model which refused.
_REFUSED_BY = "_refused_by"


class Catalog:
    def __init__(self, settings: Settings, counts: Any, traffic: Traffic) -> None:
        self.settings = settings
        self.limits = settings.limits
        names, blocks = settings.model_names, counters.blocks_of(counts)
        shares = traffic.divide(len(names)) if len(names) > 1 else [traffic]
        own = replace(
            settings, max_queue=max(settings.max_queue // len(names), 1), max_queue_size=traffic.max_bytes
        )
        self.services = {
            name: Service(name, own, block, share)
            for name, block, share in zip(names, blocks, shares, strict=False)
        }
        self._only = self.services[names[0]] if len(names) == 1 else None
        self._unclaimed_counts = blocks[-1]
        self._listed = listed(names)
        # Set as a stop begins, while requests may still be answered.
        self.is_stopping = False

    @property
    def ready(self) -> bool:
        return not self.is_stopping and all(service.is_loaded for service in self.services.values())

    def find(self, model: str) -> Service:
        """An empty name means the only model. Any thread may ask."""
        service = self.services.get(model) if model else self._only
        if service is not None:
            return service
        if model:
            raise NotFound(f"there is no model {quoted(model)}. This server has {self._listed}.")
        raise InvalidRequest(
            f"the request names no model, and this server has several: {self._listed}. "
            "Name one, as with Client(model=...) or --model."
        )

    def check(self, decoded: Decoded, deadline: float, max_reply: int = 0) -> Call:
        """As `Service.check`."""
        request, model, revision = decoded
        service = self.find(model)
        if service is self._only:
            return service.check(request, service.engine(revision), deadline, max_reply)
        try:
            _shed(service)
            return service.check(request, service.engine(revision), deadline, max_reply)
        except RagbagError as error:
            setattr(error, _REFUSED_BY, service.name)
            raise

    @contextmanager
    def checking(self, service: Service) -> Iterator[None]:
        """For a handler that checks without `check`: the block's refusals count for this model."""
        try:
            if service is not self._only:
                _shed(service)
            yield
        except RagbagError as error:
            setattr(error, _REFUSED_BY, service.name)
            raise

    def named_in(self, data: bytes, field: int) -> Service | None:
        """The model that a message seems to name, without parsing it."""
        return self._only or self.services.get(peek_string(data, field))

    def overload(self) -> Overloaded | None:
        """The refusal, if the request need not be read. Among several models, its own is not known yet."""
        return self._only.overload() if self._only else None

    def count_refusal(self, method: str, error: RagbagError) -> None:
        """For a request that did not get as far as a `Call`."""
        if service := self._only or self.services.get(getattr(error, _REFUSED_BY, "")):
            service.count_refusal(method, error)
        else:
            self._unclaimed_counts[counters.REQUESTS[method][error.status]] += 1
            log.debug("refused a %s request: %s", method, error)


def _shed(service: Service) -> None:
    """Spares the other models the time that a check takes. Off the loop the answer may be stale."""
    if refusal := service.overload():
        raise Overloaded(*refusal.args)
