"""Takes in a request's body, under the limit on its size."""

import asyncio
import zlib
from collections.abc import Callable, Iterator

from aiohttp import HttpVersion11, web

from ragbag.core.errors import InvalidRequest, quoted
from ragbag.server.http.errors import SLOW_UPLOAD, SlowUpload, TooLarge, UnknownEncoding

# Uploads are accounted for, and must show progress, in steps of this size.
STEP = 1 << 18
_PATIENCE = 60.0
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def is_compressed(request: web.BaseRequest) -> bool:
    encoding = request.headers.get("Content-Encoding", "").lower() or "identity"
    if encoding not in ("identity", "gzip", "x-gzip", "deflate"):
        raise UnknownEncoding(f"Content-Encoding is {quoted(encoding)}. Use gzip, deflate or none.")
    return encoding != "identity"


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"the body has more than {limit} bytes. Split it, or raise --max-message-size.")


async def read_small(request: web.BaseRequest) -> bytes:
    if request.content.is_eof():
        return request.content.read_nowait()
    await _invite(request)
    try:
        async with asyncio.timeout(_PATIENCE):
            return await request.content.read()
    except TimeoutError:
        raise SlowUpload(SLOW_UPLOAD) from None


async def read_large(request: web.BaseRequest, limit: int, report: Callable[[int], None]) -> list[bytes]:
    """The limit holds before and after decompression. `report` gets the size so far."""
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if is_compressed(request) else None
    pieces: list[bytes] = []
    sent = size = reported = 0
    report(0)
    await _invite(request)
    try:
        async for chunk in request.content.iter_any():
            check_size(sent := sent + len(chunk), limit)
            for piece in _inflated(chunk, inflater) if inflater else (chunk,):
                check_size(size := size + len(piece), limit)
                # A body that trickles in would take forty bytes for each of its own.
                pieces.append(pieces.pop() + piece if pieces and len(pieces[-1]) < 4096 else piece)
                if size - reported >= STEP:
                    report(reported := size)
                    await asyncio.sleep(0)
    except web.RequestPayloadError:
        raise InvalidRequest("the body's chunks are malformed.") from None
    if inflater and not inflater.eof:
        raise InvalidRequest("the compressed body is cut short.")
    report(size)
    return pieces


async def _invite(request: web.BaseRequest) -> None:
    """curl waits for this before it sends a large body."""
    if request.version == HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0  # the reply itself has not begun


def _inflated(chunk: bytes, inflater: "zlib._Decompress") -> Iterator[bytes]:
    try:
        while piece := inflater.decompress(chunk, STEP):
            yield piece
            chunk = inflater.unconsumed_tail
    except zlib.error as error:
        raise InvalidRequest(f"the body is not compressed as Content-Encoding says ({error}).") from None
    if inflater.unused_data:
        raise InvalidRequest("bytes follow the compressed body. Compress it in one piece.")
