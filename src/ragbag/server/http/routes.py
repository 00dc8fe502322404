"""Which path does what. `openapi.py` describes the same routes."""

import math
import re
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, TypeAlias
from urllib.parse import unquote

import orjson
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from ragbag.core.errors import InvalidRequest, NotFound, RagbagError, listed, one_of, quoted
from ragbag.runtime.batcher import as_ragbag_error
from ragbag.server.catalog import Catalog
from ragbag.server.http import open_inference, operators
from ragbag.server.http.calls import Calls, Translation, error_response, json_response
from ragbag.server.http.errors import WrongMethod
from ragbag.server.http.openapi import openapi_description
from ragbag.server.open_inference import SERVICE as OPEN_INFERENCE
from ragbag.server.open_inference.metadata import VERSION
from ragbag.wire.generated import open_inference_pb2 as pb
from ragbag.wire.methods import SERVICE
from ragbag.wire.operators import METHODS

_Answer: TypeAlias = Callable[..., Awaitable[web.StreamResponse]]

_LONGEST_TIMEOUT = 86_400
_INFER = Translation(
    f"/{OPEN_INFERENCE}/ModelInfer".encode(), "unknown", open_inference.to_message, open_inference.to_reply
)


class Routes:
    def __init__(self, calls: Calls, catalog: Catalog, scrape: Callable[[], Awaitable[bytes]]) -> None:
        self._calls, self._catalog, self._scrape = calls, catalog, scrape
        self.table: dict[str, tuple[str, _Answer]] = {}
        for method in METHODS:
            path = f"/{SERVICE}/{method.rpc}".encode()
            translation = Translation(path, method.field, operators.to_message, operators.to_reply)
            self.table[f"/v1/models/{{model}}/{method.field}"] = "POST", partial(self._operate, translation)
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
            self.table |= {
                f"{model}/infer": ("POST", self._infer),
                f"{model}/ready": ("GET", self._model_ready),
                f"{model}/config": ("GET", partial(self._ask, "ModelConfig", open_inference.model_config)),
                model: ("GET", partial(self._ask, "ModelMetadata", open_inference.model_metadata)),
            }
        pages: dict[str, _Answer] = {
            "/v1/models/{model}": self._describe,
            "/v1/models": self._list,
            "/v2": partial(self._ask, "ServerMetadata", open_inference.server_metadata),
            "/v2/health/live": self._live,
            "/v2/health/ready": self._ready,
            "/healthz": self._live,
            "/readyz": self._ready,
            "/metrics": self._metrics,
            "/openapi.json": self._openapi,
        }
        self.table |= {path: ("GET", answer) for path, answer in pages.items()}
        self._patterns = [
            (re.compile(re.sub(r"\\{\w+\\}", "([^/]+)", re.escape(path)) + "/?").fullmatch, *route)
            for path, route in self.table.items()
        ]

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            response = await self._dispatch(request)
        except ConnectionError:  # the caller has gone, which aiohttp expects to see
            raise
        except Exception as error:
            if request.writer.output_size:
                raise
            response = error_response(as_ragbag_error(error))
        if self._catalog.is_stopping:  # so that the caller's next request goes to another replica
            response.force_close()
        return response

    async def _dispatch(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.rel_url.raw_path
        for matches, method, answer in self._patterns:
            if found := matches(path):
                if request.method == method or (request.method, method) == ("HEAD", "GET"):
                    return await answer(request, *map(unquote, found.groups()))
                response = error_response(
                    WrongMethod(f"{quoted(path)} takes {method}, not {request.method}.")
                )
                response.headers["Allow"] = "GET, HEAD" if method == "GET" else method
                return response
        raise NotFound(f"there is no path {quoted(path)}. GET /openapi.json lists them.")

    async def _operate(
        self, translation: Translation, request: web.BaseRequest, name: str
    ) -> web.StreamResponse:
        label = translation.label
        try:
            query = _query(request, "revision", "timeout", *["ids"] * (label == "top_k"))
            revision, timeout = query.get("revision", ""), _timeout(query.get("timeout"))
            as_text = "ids" in query and one_of("ids", query["ids"], ("text", "plain")) == "text"
            model = self._catalog.find(name).describe(revision)
        except RagbagError as error:
            return self._calls.refuse(label, as_ragbag_error(error), name)
        context = operators.Context(label, model, name, revision, as_text)
        return await self._calls.run(request, translation, context, timeout)

    async def _infer(self, request: web.BaseRequest, name: str, version: str = "") -> web.StreamResponse:
        size = request.headers.get(open_inference.HEADER_SIZE)
        try:
            self._catalog.find(name)
            if size is not None and not re.fullmatch("[0-9]{1,18}", size):
                raise InvalidRequest(f"{open_inference.HEADER_SIZE} is {quoted(size)}, but must be a size.")
        except RagbagError as error:
            return self._calls.refuse(_INFER.label, as_ragbag_error(error), name)
        context = open_inference.Context(name, version)
        return await self._calls.run(request, _INFER, context, text_size=None if size is None else int(size))

    async def _ask(
        self, rpc: str, render: Callable[[bytes], bytes], request: web.BaseRequest, *model: str
    ) -> web.Response:
        message = getattr(pb, f"{rpc}Request")(**dict(zip(("name", "version"), model, strict=False)))
        return await self._calls.ask(request, f"/{OPEN_INFERENCE}/{rpc}".encode(), message, render)

    async def _model_ready(self, request: web.BaseRequest, name: str, version: str = "") -> web.Response:
        service = self._catalog.find(name)
        if version not in ("", VERSION):
            raise NotFound(f'there is no version {quoted(version)}. The only one is "{VERSION}".')
        return _readiness(service.is_loaded and not self._catalog.is_stopping, name=name)

    async def _describe(self, request: web.BaseRequest, name: str) -> web.Response:
        service = self._catalog.find(name)
        model = service.describe(_query(request, "revision").get("revision", ""))
        return json_response(orjson.dumps(operators.described(model, name, service.limits)))

    async def _list(self, _: web.BaseRequest) -> web.Response:
        models = []
        for name, service in self._catalog.services.items():
            try:
                revision = service.describe().revision
            except RagbagError:
                revision = None
            ready = revision is not None and not self._catalog.is_stopping
            models.append({"name": name, "revision": revision, "ready": ready})
        return json_response(orjson.dumps({"models": models}))

    async def _live(self, _: web.BaseRequest) -> web.Response:
        return json_response(b'{"live":true}')

    async def _ready(self, _: web.BaseRequest) -> web.Response:
        return _readiness(self._catalog.ready)

    async def _metrics(self, _: web.BaseRequest) -> web.Response:
        return web.Response(body=await self._scrape(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _openapi(self, _: web.BaseRequest) -> web.Response:
        return json_response(orjson.dumps(openapi_description(), option=orjson.OPT_INDENT_2))


def _readiness(ready: bool, **more: Any) -> web.Response:
    return json_response(orjson.dumps({**more, "ready": ready}), 200 if ready else 503)


def _query(request: web.BaseRequest, *known: str) -> Mapping[str, str]:
    if not request.rel_url.raw_query_string:
        return {}
    query = request.query
    for name in query:
        if name not in known:
            raise InvalidRequest(
                f"the URL has no parameter {quoted(name)}. It takes {listed(known)}, and the body the rest."
            )
        if len(query.getall(name)) > 1:
            raise InvalidRequest(f"{quoted(name)} appears twice in the URL. Keep one.")
    return query


def _timeout(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _LONGEST_TIMEOUT:
        raise InvalidRequest(f"timeout is {quoted(text)}, but must be seconds, up to {_LONGEST_TIMEOUT}.")
    return seconds
