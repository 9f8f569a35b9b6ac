"""Serves a file with single byte ranges, without which a browser cannot seek in a video."""

import re
from collections.abc import Iterator
from pathlib import Path

from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse

_RANGE = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})")
_BLOCK_BYTES = 64 * 1024


def serve_file(request: HttpRequest, path: Path, content_type: str) -> HttpResponseBase:
    if not path.is_file():
        raise Http404("This file is not in storage.")
    stat = path.stat()
    size, etag = stat.st_size, f'"{stat.st_mtime_ns:x}-{stat.st_size:x}"'
    headers = {"Accept-Ranges": "bytes", "ETag": etag, "Cache-Control": "private, no-cache"}
    if request.headers.get("If-None-Match") == etag:
        return HttpResponse(status=304, headers=headers)
    wanted = _wanted(request.headers.get("Range", ""), size) if request.headers.get("If-Range", etag) == etag else None
    if wanted is not None and not wanted:
        return HttpResponse(status=416, headers={**headers, "Content-Range": f"bytes */{size}"})
    if wanted is not None:
        headers["Content-Range"] = f"bytes {wanted.start}-{wanted.stop - 1}/{size}"
    span = range(size) if wanted is None else wanted
    headers["Content-Length"] = str(len(span))
    return StreamingHttpResponse(
        _read(path, span), status=200 if wanted is None else 206, content_type=content_type, headers=headers
    )


def _wanted(header: str, size: int) -> range | None:
    """None for a header to ignore, and an empty range for one that cannot be met."""
    match = _RANGE.fullmatch(header.strip())
    if match is None or not any(match.groups()):
        return None
    first, last = match.groups()
    if not first:
        return range(max(0, size - int(last)), size)
    if last and int(last) < int(first):
        return None
    return range(int(first), min(int(last) + 1, size) if last else size)


def _read(path: Path, span: range) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(span.start)
        for start in range(span.start, span.stop, _BLOCK_BYTES):
            yield file.read(min(_BLOCK_BYTES, span.stop - start))
