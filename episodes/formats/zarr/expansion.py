"""Measures a compressed chunk before the library, which sets no limit, expands it."""

import bz2
import gzip
import lzma
import zlib
from pathlib import Path
from typing import Any

import pyarrow as pa

_SIZE_AT = {"blosc": 4, "lz4": 0}  # where the header has the expanded size, in four bytes
_CHECKSUM_BYTES = 4


def expands_past(chunk: Path, metadata: dict[str, Any], limit: int) -> bool:
    """Judges by the codec that was applied last, and holds no more than `limit` bytes of its output."""
    if metadata["zarr_format"] == 2:
        codecs = [(each["id"], each) for each in (*(metadata.get("filters") or ()), metadata.get("compressor")) if each]
    else:
        codecs = [(each["name"].removeprefix("numcodecs."), each.get("configuration")) for each in metadata["codecs"]]
    data = memoryview(chunk.read_bytes())
    while codecs and codecs[-1][0] == "crc32c" and metadata["zarr_format"] == 3:
        data, codecs = data[:-_CHECKSUM_BYTES], codecs[:-1]
    return bool(codecs) and _expanded_size(data, codecs[-1][0], codecs[-1][1] or {}, limit + 1) > limit


def _expanded_size(data: memoryview, codec: str, settings: dict[str, Any], most: int) -> int:
    stream = pa.BufferReader(data)
    match codec:
        case "blosc" | "lz4":
            return int.from_bytes(data[_SIZE_AT[codec] :][:4], "little")
        case "zlib":
            return len(zlib.decompressobj().decompress(data, most))
        case "gzip":
            return len(gzip.GzipFile(fileobj=stream, mode="rb").read(most))
        case "bz2":
            return len(bz2.BZ2File(stream).read(most))
        case "lzma":
            raw: dict[str, Any] = {"format": lzma.FORMAT_RAW, "filters": settings.get("filters")}
            return len(lzma.LZMAFile(stream, **raw if settings.get("format") == lzma.FORMAT_RAW else {}).read(most))
        case "zstd":
            return len(pa.CompressedInputStream(stream, "zstd").read(most))
    return len(data)
